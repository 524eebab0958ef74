// Runs the core for many threads: its lock, its clock, and the carrying out of its effects.
#ifndef GRADSYNC_SERVER_SERVICE_DISPATCHER_H_
#define GRADSYNC_SERVER_SERVICE_DISPATCHER_H_

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/effects.h"
#include "server/core/coordinator.h"

namespace gradsync::server {

// An encoded AttachResponse: its own bytes, followed by any that it shares with others.
struct Encoded {
  std::string own;
  std::shared_ptr<const std::string> shared;
};

// The sending side of a stream. Thread-safe.
class Outbox {
 public:
  virtual ~Outbox() = default;

  // These are called under the dispatcher's lock, which fixes their order. They only take note.
  virtual void Enqueue(Encoded message) = 0;
  virtual void EnqueueClose(absl::Status status) = 0;

  // Starts on what has been noted. Called outside that lock.
  virtual void Flush() = 0;
};

// Thread-safe. The events of one stream must come one at a time.
class Dispatcher {
 public:
  using Log = std::function<void(const std::string& entry)>;

  // Called under the lock, before anything is sent or shown.
  using Keep = std::function<void(std::vector<Record> records)>;

  explicit Dispatcher(Log log, const Limits& limits = {}, Keep keep = {});

  void Expect(Record interrupted);

  // `outbox` is held until it has been told to close, which it is exactly once.
  StreamId Open(std::shared_ptr<Outbox> outbox);
  void OnMessage(StreamId stream, v1::AttachRequest message);
  void OnUnparsable(StreamId stream);
  void OnBroken(StreamId stream);
  // To be called every kTickInterval.
  void Tick();

  // Closes all streams, also those opened later, with UNAVAILABLE.
  void ShutDown();

  // Has each live job's detail kept.
  void Snapshot();

  // Returns what `read` makes of the core, under the lock.
  template <typename Read>
  auto Inspect(Read read) {
    const std::scoped_lock lock(mutex_);
    return read(std::as_const(core_));
  }

  absl::StatusOr<v1::JobSummary> Abort(const std::string& id, const std::string& reason);
  absl::Status RequestStacks(const std::string& id);

 private:
  // Calls `event` with the time under the lock, then carries out the effects that it returns.
  template <typename Event>
  void Apply(Event event);
  void Probe(const ProcessProbe& probe);

  const Log log_;
  const Keep keep_;
  std::mutex mutex_;  // Guards all below.
  Coordinator core_;
  std::unordered_map<StreamId, std::shared_ptr<Outbox>> outboxes_;
  StreamId last_stream_ = 0;
  bool shut_down_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_DISPATCHER_H_
