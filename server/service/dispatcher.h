// Connects the core, which is a single-threaded state machine, to the threads of the servers. The
// dispatcher holds the lock on the core, gives it the time with each event, and carries out the
// effects that it returns.
#ifndef GRADSYNC_SERVER_SERVICE_DISPATCHER_H_
#define GRADSYNC_SERVER_SERVICE_DISPATCHER_H_

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/mutex.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/effects.h"
#include "server/core/coordinator.h"
#include "server/service/outboxes.h"

namespace gradsync::server {

// Thread-safe, but the events of any one stream must not be reported concurrently.
class Dispatcher {
 public:
  // Receives the records for the history, under the dispatcher's lock, and must not block. It may
  // return a function that waits until they and all earlier ones are stored. That runs outside
  // the lock, and no finding is sent until it has returned.
  using RecordSink = std::function<std::function<void()>(std::vector<HistoryRecord> records)>;

  explicit Dispatcher(const Limits& limits = {}, RecordSink record_sink = {});

  // Tells the core of a job that was live when the previous coordinator ended. If that job
  // reconnects, it keeps its id.
  void Expect(HistoryRecord interrupted);

  // Adds a stream. The dispatcher keeps `outbox` until it calls EnqueueClose(), which it does
  // exactly once.
  StreamId Open(std::shared_ptr<Outbox> outbox);
  void OnMessage(StreamId stream, v1::AttachRequest message);
  // The stream sent bytes that do not parse as a message.
  void OnUnparsable(StreamId stream);
  // The other side ended the stream, or the connection was lost.
  void OnBroken(StreamId stream);
  // Lets the core check its timeouts. Call this every kTickInterval.
  void Tick();

  // Closes every stream with UNAVAILABLE, including any that is opened later.
  void ShutDown();

  // Passes a record with each live job's full status and step times to the RecordSink.
  void Snapshot();

  // Calls `read` with the core, under the lock, and returns its result. The result must not refer
  // to the core's memory.
  template <typename Read>
  auto Inspect(Read read) {
    const MutexLock lock(mutex_);
    return read(std::as_const(core_));
  }

  // Stops the job with this id on an operator's request.
  absl::StatusOr<v1::JobSummary> Abort(const std::string& id, const std::string& reason);
  // Asks the ranks of the job with this id for their stacks. Does not wait for them.
  absl::Status RequestStacks(const std::string& id);

 private:
  // Calls `event` under the lock, with the core and the time, and carries out the Effects that it
  // returns.
  template <typename Event>
  void Apply(Event event) ABSL_LOCKS_EXCLUDED(mutex_);
  void SendHeldFindings(Outboxes::Ticket ticket) ABSL_LOCKS_EXCLUDED(mutex_);
  // Tells the core if the process that it asked about has ended.
  void Probe(const ProcessProbe& probe);

  const RecordSink record_sink_;
  Mutex mutex_;
  Coordinator core_ ABSL_GUARDED_BY(mutex_);
  Outboxes outboxes_ ABSL_GUARDED_BY(mutex_);
  StreamId last_stream_ ABSL_GUARDED_BY(mutex_) = 0;
  bool shut_down_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_SERVICE_DISPATCHER_H_
