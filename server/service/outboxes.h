// The sending sides of a coordinator's streams, and the messages that must not reach them yet.
#ifndef GRADSYNC_SERVER_SERVICE_OUTBOXES_H_
#define GRADSYNC_SERVER_SERVICE_OUTBOXES_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "server/core/base/effects.h"

namespace gradsync::server {

// An encoded AttachResponse, whose bytes are `own` followed by `shared`. `shared` is the part that
// many streams are sent alike, and may be null.
struct EncodedResponse {
  std::string own;
  std::shared_ptr<const std::string> shared;
};

// The sending side of a stream to a rank or launcher. Implementations must be thread-safe.
class Outbox {
 public:
  virtual ~Outbox() = default;

  // The dispatcher calls these under its lock, so that messages are queued in the order in which
  // the core produced them. They must only queue, and neither block nor call the dispatcher. What
  // they have queued may be sent at any time. EnqueueClose() ends the stream with `status` after
  // the queued messages.
  virtual void Enqueue(EncodedResponse message) = 0;
  virtual void EnqueueClose(absl::Status status) = 0;

  // Starts sending what has been queued. The dispatcher calls this outside its lock.
  virtual void Flush() = 0;
};

// Passes the core's messages to the outbox of each stream. It can hold findings back, so that none
// is seen before it is stored. A stream's later messages then wait too, and keep their order.
// Not thread-safe.
class Outboxes {
 public:
  using Ticket = std::uint64_t;
  // The outboxes that have been given something, and that the caller must flush.
  using Touched = std::vector<std::shared_ptr<Outbox>>;

  void Add(StreamId stream, std::shared_ptr<Outbox> outbox);
  // The streams that have been added and not closed.
  std::vector<StreamId> streams() const;

  // Carries out the sends and then the closes of `effects`. Ignores those of unknown streams.
  Touched Deliver(const Effects& effects);

  // Holds the findings that are delivered from now on, until Release() gets the returned ticket or
  // a later one.
  Ticket HoldFindings() { return ++latest_; }
  Touched Release(Ticket ticket);

 private:
  struct Item {
    std::variant<EncodedResponse, absl::Status> content;  // A message, or the stream's end.
    Ticket awaited = 0;
  };

  void Pass(const std::shared_ptr<Outbox>& outbox, Item item, Touched& touched);

  std::unordered_map<StreamId, std::shared_ptr<Outbox>> open_;
  // No queue here is empty.
  std::unordered_map<std::shared_ptr<Outbox>, std::deque<Item>> held_;
  Ticket latest_ = 0;
  Ticket released_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_OUTBOXES_H_
