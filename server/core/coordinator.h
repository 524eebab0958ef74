// The entry point of the core. The coordinator is a state machine: each event comes in with the
// time, and the effects to carry out are returned. CMakeLists.txt in this folder describes the
// layers below.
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
// How many jobs without streams stay in memory.
inline constexpr std::size_t kEndedJobsKept = 16;

// Routes each stream's events to its job, and creates jobs as their first hellos arrive.
//
// Has no threads, clock or I/O, and is not thread-safe. `now` must never go back. Events about a
// stream that the coordinator has closed are ignored, so the caller may let them race with the
// closing.
class Coordinator {
 public:
  // `pid_space` is this process's value of `Hello.pid_space`. Ranks with the same value can be
  // probed by pid. If it is empty, no rank is probed.
  explicit Coordinator(std::string pid_space, const Limits& limits = {});
  ~Coordinator();

  // Sets the wall-clock time that findings and summaries are stamped with. No timeout depends on
  // it.
  void SetDate(std::int64_t unix_ms) { unix_ms_ = unix_ms; }
  // Remembers a job that was live when a previous coordinator ended. If the job's ranks reconnect,
  // the job keeps its public id.
  void Expect(HistoryRecord interrupted);

  Effects OnStreamOpened(StreamId stream, Time now);
  Effects OnMessage(StreamId stream, v1::AttachRequest message, Time now);
  // The stream sent bytes that do not parse as a message.
  Effects OnUnparsable(StreamId stream, Time now);
  // The other side ended the stream, or the connection was lost.
  Effects OnStreamBroken(StreamId stream, Time now);
  // A probe from `Effects::probes` found that its process no longer exists.
  Effects OnProcessGone(const ProcessProbe& probe, Time now);
  Effects OnTick(Time now);

  // Whether any rank or launcher is attached.
  bool has_workers() const { return !jobs_by_stream_.empty(); }

  // Queries for operators, as of the last event. `job` is a public id or a name, or empty for all
  // jobs.
  v1::GetStatusResponse Status(const std::string& job) const;
  std::vector<v1::JobSummary> Summaries(const std::string& job) const;

  // The remaining methods take a job's public id. Those that return a status return NOT_FOUND if
  // the job is not in memory.
  absl::StatusOr<v1::GetJobResponse> Detail(const std::string& id) const;
  // An entry for the history, with `detail` filled in.
  absl::StatusOr<HistoryRecord> Snapshot(const std::string& id) const;
  // Appends the job's findings to `status.findings`.
  void DescribeFindings(const std::string& id, v1::JobStatus& status) const;
  // Stops the job. FAILED_PRECONDITION if the job is not running.
  absl::StatusOr<v1::JobSummary> Abort(const std::string& id, const std::string& reason,
                                       Effects& effects);
  // To get the ranks' stacks, call RequestStacks(), let events come in until AwaitsStacks() is
  // false or for long enough, and then call Stacks().
  absl::Status RequestStacks(const std::string& id, Effects& effects);
  bool AwaitsStacks(const std::string& id) const;
  absl::StatusOr<v1::GetStacksResponse> Stacks(const std::string& id) const;

 private:
  // Moves `clock_` on by the time since the last event. Every event begins with this.
  void AdvanceClock(Time now);
  absl::Status OnFirstMessage(StreamId stream, const v1::AttachRequest& message, Effects& effects);
  // Finds or creates the job that a validated hello belongs to. A hello of a higher generation
  // supersedes the job of the lower.
  template <typename Hello>
  absl::StatusOr<Job*> JobFor(const Hello& hello, Effects& effects);
  // Checks the limits for a new job, and that its name is free. A `returning` job, which has
  // reconnected or restarted, is exempt from the check of its name.
  absl::Status Admit(const v1::JobKey& key, bool returning) const;
  Job& StartJob(const v1::JobKey& key, bool returning);
  absl::StatusOr<Job*> Find(const std::string& id) const;
  HistoryRecord SnapshotOf(const Job& job) const;
  void Refuse(StreamId stream, const absl::Status& reason, Effects& effects);
  // Forgets the streams that an event closed, and records the job's end if none is left. To be
  // called after each event in a job that had streams. May destroy another job that ended earlier.
  void AfterJobEvent(Job& job, Effects& effects);

  std::string pid_space_;
  Limits limits_;
  std::int64_t unix_ms_ = 0;
  std::optional<Time> last_event_;
  // The time that jobs see. It leaves out periods in which the coordinator was not running.
  Time clock_;

  std::map<StreamId, Time> awaiting_hello_;  // When each such stream was opened.
  std::unordered_map<StreamId, Job*> jobs_by_stream_;
  std::map<std::uint64_t, std::unique_ptr<Job>> jobs_;  // By Job::id().
  // The newest generation of each launch, by a digest of its name, launch id and secret.
  std::map<std::string, Job*> latest_by_launch_;
  std::map<std::string, HistoryRecord> interrupted_;  // From Expect(), by key digest.
  std::deque<std::uint64_t> ended_;  // The ids of the jobs without streams, the oldest first.
  std::uint64_t last_job_id_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_COORDINATOR_H_
