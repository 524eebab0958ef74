#include "client/vote/net/links.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/protocol.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

// Anyone who can reach the port can connect, so what such a stranger can make a rank hold is small.
constexpr std::size_t kMaxStrangers = 128;
constexpr std::size_t kMaxGreetingBytes = 256;
// A route that drops packets is given up after the first time, and all routes after the second.
constexpr std::chrono::seconds kRouteTimeout{2};
constexpr std::chrono::seconds kDialTimeout{60};
// A route that fails outright is tried this often, because a flood may have displaced the child.
constexpr std::size_t kLeastRounds = 3;

}  // namespace

absl::StatusOr<std::unique_ptr<Links>> Links::Open(std::uint32_t rank, std::uint32_t world_size,
                                                   bool one_node) {
  GRADSYNC_ASSIGN_OR_RETURN(Listeners listeners, Listen(one_node));
  std::unique_ptr<Links> links(new Links(rank, world_size, std::move(listeners)));
  std::vector<int> descriptors = {links->wake_.get()};
  for (const auto& socket : links->listeners_.sockets) descriptors.push_back(socket->descriptor());
  for (const int descriptor : descriptors) {
    epoll_event event = {.events = EPOLLIN, .data = {.fd = descriptor}};
    if (epoll_ctl(links->epoll_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      return absl::ErrnoToStatus(errno, "cannot wait for the job's other ranks");
    }
  }
  return links;
}

Links::Links(std::uint32_t rank, std::uint32_t world_size, Listeners listeners)
    : rank_(rank),
      world_size_(world_size),
      listeners_(std::move(listeners)),
      epoll_(epoll_create1(EPOLL_CLOEXEC)),
      wake_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {}

void Links::Send(Neighbour to, std::string_view frames) {
  const auto [entry, is_new] = links_.try_emplace(to);
  Link& link = entry->second;
  if (is_new && to.is_parent) wanted_.insert(to.rank);
  if (link.connection != nullptr && !link.dialling) {
    link.connection->Write(frames);
  } else if (!link.loss) {
    link.waiting.append(frames);
  }
}

void Links::SendToAll(std::string_view frames) {
  for (const auto& [neighbour, link] : links_) Send(neighbour, frames);
}

void Links::Close() {
  listeners_.sockets.clear();
  strangers_.clear();
  for (auto& [neighbour, link] : links_) link = {.loss = Loss{v1::REFUSAL_REASON_MEMBER_FINISHED}};
  Wake();
}

const Loss* Links::loss(Neighbour neighbour) const {
  const auto found = links_.find(neighbour);
  if (found == links_.end()) return nullptr;
  const std::optional<Loss>& loss = found->second.loss;
  return loss ? &*loss : nullptr;
}

bool Links::has_unsent() const {
  return std::ranges::any_of(links_, [](const auto& entry) {
    return entry.second.connection != nullptr && entry.second.connection->has_unsent();
  });
}

std::string Links::GreetingWith(const std::string& key) const {
  v1::Frame frame;
  frame.mutable_greeting()->set_protocol_version(kProtocolVersion);
  frame.mutable_greeting()->set_rank(rank_);
  frame.mutable_greeting()->set_key(key);
  return EncodeFrame(frame);
}

void Links::Connect(std::uint32_t parent, const std::string& address,
                    std::vector<LinkEvent>& events) {
  if (wanted_.erase(parent) == 0) return;
  const Neighbour neighbour{parent, true};
  v1::VoteAddress parsed;
  if (!parsed.ParseFromString(address)) {
    return Lose(neighbour, {v1::REFUSAL_REASON_PROTOCOL_ERROR, "its address does not parse"},
                events);
  }
  Link& link = links_[neighbour];
  link.dialling = Dialling{.address = parsed, .routes = RoutesTo(parsed)};
  TryNextRoute(neighbour, link, "", events);
}

void Links::TryNextRoute(Neighbour parent, Link& link, std::string problem,
                         std::vector<LinkEvent>& events) {
  if (!link.dialling) return;
  Dialling& dialling = *link.dialling;
  const std::size_t routes = dialling.routes.size();
  link.connection.reset();
  while (link.connection == nullptr) {
    if (!problem.empty()) {
      const std::string& failed = dialling.routes[(dialling.tries - 1) % routes];
      absl::StrAppend(&dialling.problems, "\n", failed.empty() ? "on this host" : Printable(failed),
                      ": ", problem);
    }
    if (dialling.tries % routes == 0) {
      const bool is_patient =
          dialling.any_timed_out && Clock::now() - dialling.began < kDialTimeout;
      if (dialling.tries >= kLeastRounds * routes && !is_patient) {
        return Lose(parent,
                    {v1::REFUSAL_REASON_MEMBER_UNREACHABLE,
                     absl::StrCat("rank ", rank_, " cannot connect to it", dialling.problems)},
                    events);
      }
      dialling.any_timed_out = false;
      dialling.problems.clear();
    }
    dialling.tried = Clock::now();
    auto socket = Dial(dialling.address, dialling.routes[dialling.tries++ % routes]);
    problem = std::string(socket.status().message());
    if (socket.ok())
      link.connection = std::make_unique<Connection>(*std::move(socket), epoll_.get());
  }
  link.connection->Write(GreetingWith(dialling.address.child_key()));
}

std::vector<int> Links::Wait(std::chrono::milliseconds timeout) const {
  constexpr int kEventsAtOnce = 64;
  std::array<epoll_event, kEventsAtOnce> events;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  const int count =
      epoll_wait(epoll_.get(), events.data(), kEventsAtOnce, static_cast<int>(timeout.count()));
  std::vector<int> ready;
  ready.reserve(std::max(count, 0));
  for (int i = 0; i < count; ++i) ready.push_back(events[i].data.fd);
  return ready;
}

void Links::Wake() const { eventfd_write(wake_.get(), 1); }

void Links::Serve(const std::vector<int>& ready, std::vector<LinkEvent>& events) {
  for (const int descriptor : ready) ServeDescriptor(descriptor, events);
  // A greeting stays unsent for as long as its socket is connecting. Once the socket has connected,
  // the parent may take any time to answer: it may be frozen, which is not for the vote to judge.
  for (auto& [neighbour, link] : links_) {
    if (!link.dialling || Clock::now() - link.dialling->tried < kRouteTimeout) continue;
    link.connection->Write({});
    if (!link.connection->has_unsent()) continue;
    link.dialling->any_timed_out = true;
    TryNextRoute(neighbour, link, "no answer", events);
  }
}

void Links::ServeDescriptor(int descriptor, std::vector<LinkEvent>& events) {
  for (auto& [neighbour, link] : links_) {
    if (link.connection == nullptr || link.connection->descriptor() != descriptor) continue;
    link.connection->Transfer();
    if (link.dialling) ServeParentGreeting(neighbour, link, events);
    if (!link.dialling) ReadFrames(neighbour, link, events);
    return;
  }
  if (eventfd_t count = 0; descriptor == wake_.get()) eventfd_read(descriptor, &count);
  for (const auto& listener : listeners_.sockets) {
    if (listener->descriptor() == descriptor) AcceptAll(*listener, events);
  }
  const auto stranger = std::ranges::find(strangers_, descriptor, &Connection::descriptor);
  if (stranger != strangers_.end() && !ServeStranger(*stranger, events)) strangers_.erase(stranger);
}

void Links::AcceptAll(const Socket& listener, std::vector<LinkEvent>& events) {
  for (std::size_t count = 0; count < kMaxStrangers; ++count) {
    std::unique_ptr<Socket> socket = Accept(listener);
    if (socket == nullptr) return;
    auto stranger = std::make_unique<Connection>(std::move(socket), epoll_.get());
    if (ServeStranger(stranger, events)) strangers_.push_back(std::move(stranger));
    if (strangers_.size() > kMaxStrangers) strangers_.pop_front();
  }
}

bool Links::ServeStranger(std::unique_ptr<Connection>& stranger, std::vector<LinkEvent>& events) {
  stranger->Transfer();
  const absl::StatusOr<std::optional<v1::Frame>> read = stranger->Read(kMaxGreetingBytes);
  if (!read.ok()) return false;
  const std::optional<v1::Frame>& frame = *read;
  if (!frame) return true;
  const v1::Greeting& greeting = frame->greeting();
  if (!SecretsMatch(greeting.key(), listeners_.address.child_key()) ||
      greeting.rank() >= world_size_) {
    return false;
  }
  Link& link = links_[{greeting.rank(), false}];
  if (link.connection != nullptr || link.loss) return false;
  // A child of another version gets the greeting too, and then says what is wrong.
  stranger->Write(GreetingWith(listeners_.address.parent_key()));
  if (greeting.protocol_version() != kProtocolVersion) return false;
  link.connection = std::move(stranger);
  link.connection->Write(std::exchange(link.waiting, {}));
  ReadFrames({greeting.rank(), false}, link, events);
  return false;
}

void Links::ServeParentGreeting(Neighbour parent, Link& link, std::vector<LinkEvent>& events) {
  const absl::StatusOr<std::optional<v1::Frame>> read = link.connection->Read(kMaxGreetingBytes);
  if (!read.ok()) return TryNextRoute(parent, link, std::string(read.status().message()), events);
  const std::optional<v1::Frame>& frame = *read;
  if (!frame || !link.dialling) return;
  const v1::Greeting& greeting = frame->greeting();
  if (!SecretsMatch(greeting.key(), link.dialling->address.parent_key())) {
    return TryNextRoute(parent, link, "another program answers", events);
  }
  if (greeting.protocol_version() != kProtocolVersion) {
    return Lose(parent,
                {v1::REFUSAL_REASON_PROTOCOL_ERROR,
                 absl::StrCat("it speaks protocol version ", greeting.protocol_version(),
                              ", and rank ", rank_, " version ", kProtocolVersion)},
                events);
  }
  link.dialling.reset();
  link.connection->Write(std::exchange(link.waiting, {}));
}

void Links::ReadFrames(Neighbour from, Link& link, std::vector<LinkEvent>& events) {
  while (link.connection != nullptr) {
    absl::StatusOr<std::optional<v1::Frame>> read = link.connection->Read(kMaxMessageBytes);
    if (!read.ok()) {
      const bool has_ended = absl::IsUnavailable(read.status());
      return Lose(
          from,
          {has_ended ? v1::REFUSAL_REASON_MEMBER_DIED : v1::REFUSAL_REASON_PROTOCOL_ERROR,
           absl::StrCat("its connection to rank ", rank_, " failed: ", read.status().message())},
          events);
    }
    std::optional<v1::Frame>& frame = *read;
    if (!frame) return;
    if (!frame->has_farewell()) {
      events.push_back({from, *std::move(frame)});
    } else if (frame->farewell().finished()) {
      Lose(from, {v1::REFUSAL_REASON_MEMBER_FINISHED}, events);
    } else {
      Lose(from, {v1::REFUSAL_REASON_MEMBER_RAISED}, events);
    }
  }
}

// The rank is gone in its other role too. If it has a connection in that role, its last frames
// there may be unread, and the end of that connection will show by itself.
void Links::Lose(Neighbour neighbour, const Loss& loss, std::vector<LinkEvent>& events) {
  for (const bool is_parent : {neighbour.is_parent, !neighbour.is_parent}) {
    Link& link = links_[{neighbour.rank, is_parent}];
    if (link.loss || (is_parent != neighbour.is_parent && link.connection != nullptr)) continue;
    link = {.loss = loss};
    if (is_parent) wanted_.erase(neighbour.rank);
    events.push_back({{neighbour.rank, is_parent}, loss});
  }
}

}  // namespace gradsync::internal
