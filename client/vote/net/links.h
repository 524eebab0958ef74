// A rank's connections to its parents and children in the trees of all its groups.
#ifndef GRADSYNC_CLIENT_VOTE_NET_LINKS_H_
#define GRADSYNC_CLIENT_VOTE_NET_LINKS_H_

#include <chrono>
#include <compare>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "client/vote/net/connection.h"
#include "gradsync/v1/vote.pb.h"

namespace gradsync::internal {

// Another rank, in one of its two roles. Each role has its own connection.
struct Neighbour {
  std::uint32_t rank;
  bool is_parent;

  auto operator<=>(const Neighbour&) const = default;
};

// Nothing more will come from a neighbour.
struct Loss {
  v1::RefusalReason reason;
  std::string detail = {};  // For people.
};

struct LinkEvent {
  Neighbour from;
  std::variant<v1::Frame, Loss> what;
};

// Connects to parents, admits children that know this rank's key, and carries frames in order. No
// method but Wait() blocks. Only Wait() and Wake() may be called concurrently with the others.
class Links {
 public:
  static absl::StatusOr<std::unique_ptr<Links>> Open(std::uint32_t rank, std::uint32_t world_size,
                                                     bool one_node);

  // This rank's encoded `VoteAddress`.
  [[nodiscard]] std::string address() const { return listeners_.address.SerializeAsString(); }

  // Sends encoded frames, or keeps them until there is a connection. A new parent joins wanted().
  void Send(Neighbour to, std::string_view frames);
  void SendToAll(std::string_view frames);

  // The parents whose addresses are needed.
  [[nodiscard]] const std::set<std::uint32_t>& wanted() const { return wanted_; }
  // Connects to a rank in wanted(), given its address(). Does nothing for any other rank.
  void Connect(std::uint32_t parent, const std::string& address, std::vector<LinkEvent>& events);

  // Closes all sockets, and wakes Wait(). Later frames are dropped.
  void Close();

  // Null unless the neighbour has been lost.
  [[nodiscard]] const Loss* loss(Neighbour neighbour) const;
  // Whether a connection has bytes that it has yet to write.
  [[nodiscard]] bool has_unsent() const;

  // Returns the descriptors that need Serve(), as soon as there is one, Wake() is called or
  // `timeout` has passed.
  [[nodiscard]] std::vector<int> Wait(std::chrono::milliseconds timeout) const;
  void Wake() const;
  void Serve(const std::vector<int>& ready, std::vector<LinkEvent>& events);

 private:
  using Clock = std::chrono::steady_clock;

  // The attempt to connect to a parent, which tries its routes in turn.
  struct Dialling {
    v1::VoteAddress address;
    std::vector<std::string> routes;
    std::size_t tries = 0;
    Clock::time_point began = Clock::now();
    Clock::time_point tried = began;  // When the latest try began.
    bool any_timed_out = false;       // In this round of the routes.
    std::string problems = {};        // Likewise.
  };

  struct Link {
    std::unique_ptr<Connection> connection;
    std::optional<Dialling> dialling;  // Present until the parent's greeting has come.
    std::string waiting;               // The frames for a connection that is not ready yet.
    std::optional<Loss> loss;
  };

  Links(std::uint32_t rank, std::uint32_t world_size, Listeners listeners);

  void ServeDescriptor(int descriptor, std::vector<LinkEvent>& events);
  void AcceptAll(const Socket& listener, std::vector<LinkEvent>& events);
  // Reads from a connection that has yet to greet. Returns false once it is no stranger any more.
  bool ServeStranger(std::unique_ptr<Connection>& stranger, std::vector<LinkEvent>& events);
  void ServeParentGreeting(Neighbour parent, Link& link, std::vector<LinkEvent>& events);
  void ReadFrames(Neighbour from, Link& link, std::vector<LinkEvent>& events);
  // Gives up the current route for `problem`, unless that is empty, and tries the next.
  void TryNextRoute(Neighbour parent, Link& link, std::string problem,
                    std::vector<LinkEvent>& events);
  void Lose(Neighbour neighbour, const Loss& loss, std::vector<LinkEvent>& events);
  [[nodiscard]] std::string GreetingWith(const std::string& key) const;

  std::uint32_t rank_;
  std::uint32_t world_size_;
  Listeners listeners_;
  Descriptor epoll_;
  Descriptor wake_;
  std::set<std::uint32_t> wanted_;
  std::map<Neighbour, Link> links_;
  std::list<std::unique_ptr<Connection>> strangers_;  // Oldest first.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_NET_LINKS_H_
