// The coordinator as a state machine: events and the time in, effects out.
#ifndef GRADSYNC_SERVER_CORE_COORDINATOR_H_
#define GRADSYNC_SERVER_CORE_COORDINATOR_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/effects.h"
#include "server/core/base/limits.h"

namespace gradsync::server {

class Job;

// How often OnTick() is to be called.
inline constexpr Duration kTickInterval = std::chrono::milliseconds(50);
inline constexpr std::size_t kEndedJobsKept = 16;

// Has no threads, clock or I/O, and is not thread-safe. `now` never goes back. Events about a
// stream that the coordinator has closed are ignored, so they may race with the closing.
class Coordinator {
 public:
  // `pid_space` is this process's, or empty if it cannot check on any other.
  explicit Coordinator(std::string pid_space, const Limits& limits = {});
  ~Coordinator();

  // The date, for people. Nothing is timed by it.
  void SetDate(std::int64_t unix_ms) { unix_ms_ = unix_ms; }
  // A job that was live when an earlier coordinator ended. If it comes back, it keeps its id.
  void Expect(Record interrupted);

  Effects OnStreamOpened(StreamId stream, Time now);
  Effects OnMessage(StreamId stream, v1::AttachRequest message, Time now);
  // The stream sent bytes that are no message.
  Effects OnUnparsable(StreamId stream, Time now);
  // The other side ended the stream, or the connection was lost.
  Effects OnStreamBroken(StreamId stream, Time now);
  Effects OnProcessGone(const ProcessProbe& probe, Time now);
  Effects OnTick(Time now);

  // Whether any rank or launcher is attached.
  bool has_workers() const { return !jobs_by_stream_.empty(); }

  // These serve operators, as of the last event. `job` is a public id or a name, or empty for all.
  v1::GetStatusResponse Status(const std::string& job) const;
  std::vector<v1::JobSummary> Summaries(const std::string& job) const;

  // So do these, for the job with this public id. NOT_FOUND if it is not in memory.
  absl::StatusOr<v1::GetJobResponse> Detail(const std::string& id) const;
  // A record with the detail.
  absl::StatusOr<Record> Snapshot(const std::string& id) const;
  // Adds to `status.findings`.
  void DescribeFindings(const std::string& id, v1::JobStatus& status) const;
  absl::StatusOr<v1::JobSummary> Abort(const std::string& id, const std::string& reason,
                                       Effects& effects);
  absl::Status RequestStacks(const std::string& id, Effects& effects);
  bool AwaitsStacks(const std::string& id) const;
  absl::StatusOr<v1::GetStacksResponse> Stacks(const std::string& id) const;

 private:
  // Moves `clock_` on.
  void AdvanceClock(Time now);
  absl::Status OnFirstMessage(StreamId stream, const v1::AttachRequest& message, Effects& effects);
  // The job that a valid hello belongs to, which may be new.
  template <typename Hello>
  absl::StatusOr<Job*> JobFor(const Hello& hello, Effects& effects);
  // Whether there is room for a new job, whose name must be free unless it has had it before.
  absl::Status Admit(const v1::JobKey& key, bool returning) const;
  Job& StartJob(const v1::JobKey& key, bool returning);
  absl::StatusOr<Job*> Find(const std::string& id) const;
  Record SnapshotOf(const Job& job) const;
  void Refuse(StreamId stream, const absl::Status& reason, Effects& effects);
  // To be called after each event in a job that had streams. May destroy other, ended jobs.
  void AfterJobEvent(Job& job, Effects& effects);

  std::string pid_space_;
  Limits limits_;
  std::int64_t unix_ms_ = 0;
  std::optional<Time> last_event_;
  Time clock_;  // The time that jobs see. It leaves out what the coordinator slept through.

  std::map<StreamId, Time> awaiting_hello_;
  std::unordered_map<StreamId, Job*> jobs_by_stream_;
  std::map<std::uint64_t, std::unique_ptr<Job>> jobs_;  // By id, which grows.
  std::map<std::string, Job*> latest_by_launch_;  // By a digest of name, launch id and secret.
  std::map<std::string, Record> interrupted_;     // By fingerprint.
  std::deque<std::uint64_t> ended_;               // The jobs without streams, the oldest first.
  std::uint64_t last_job_id_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_COORDINATOR_H_
