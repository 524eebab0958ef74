// One generation of a job: its ranks, launchers, groups and findings.
#ifndef GRADSYNC_SERVER_CORE_JOB_JOB_H_
#define GRADSYNC_SERVER_CORE_JOB_JOB_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/clock_types.h"
#include "server/core/base/effects.h"
#include "server/core/detectors/detectors.h"
#include "server/core/findings/finding_log.h"
#include "server/core/job/groups.h"
#include "server/core/state/rank.h"

namespace gradsync::server {

// Hellos have been validated, and name this job. Streams have been attached and not closed.
class Job {
 public:
  // `origin` has the job's public id, its start, and whatever an earlier coordinator knew.
  // `unix_ms` is the date, which the caller keeps current.
  Job(std::uint64_t id, v1::JobKey key, Record origin, const std::int64_t& unix_ms);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  std::uint64_t id() const { return id_; }
  const v1::JobKey& key() const { return key_; }
  bool has_streams() const { return !ranks_by_stream_.empty() || !launchers_.empty(); }

  // Whether the job has yet to see the process that sends this hello, or knows it and takes it
  // back.
  bool Expects(const v1::Hello& hello) const;
  bool Expects(const v1::LauncherHello& hello) const;

  // ALREADY_EXISTS, and nothing changes, unless the job expects the hello. `local` says that the
  // coordinator can see the rank's pid.
  absl::Status Attach(StreamId stream, const v1::Hello& hello, bool local, Time now,
                      Effects& effects);
  absl::Status Attach(StreamId stream, const v1::LauncherHello& hello, Time now, Effects& effects);

  void OnMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects);
  void OnMalformed(StreamId stream, const absl::Status& problem, Time now, Effects& effects);
  void OnStreamBroken(StreamId stream, Time now, Effects& effects);
  void OnProcessGone(std::uint32_t rank, Time now, Effects& effects);
  void OnTick(Time now, Effects& effects);

  // Closes every stream, because generation `successor` has begun.
  void Supersede(std::uint32_t successor, Effects& effects);

  // Stops a running job for an operator.
  absl::Status Abort(const std::string& reason, Time now, Effects& effects);
  void RequestStacks(Effects& effects);
  // Whether a rank that could answer RequestStacks() has yet to.
  bool AwaitsStacks(Time now) const;
  v1::GetStacksResponse Stacks(Time now) const;

  const std::string& public_id() const { return origin_.job.id(); }
  const FindingLog& finding_log() const { return finding_log_; }
  v1::JobState state() const;
  v1::JobSummary Summary(Time now) const;
  v1::JobStatus Status(Time now) const;
  v1::GetJobResponse Detail(Time now) const;
  // With neither a finding nor the detail.
  Record NewRecord(Time now) const { return {Summary(now), origin_.fingerprint}; }

 private:
  struct Launcher {
    std::vector<std::uint32_t> ranks;
    Time last_heard;
  };
  // An exit status that overtook the rank's own last messages.
  struct EarlyExit {
    Exit exit;
    Time since;
  };

  absl::Status OnRankMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                             Effects& effects);
  // A message that only a running job has a use for.
  absl::Status OnTrainingMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                                 EventOutcome& outcome);
  // Passes what a rank has seen by itself to the detectors. Refuses any other kind of message.
  absl::Status OnObservation(std::uint32_t rank, const v1::AttachRequest& message, Time now,
                             EventOutcome& outcome);
  void OnGoodbye(std::uint32_t rank, const v1::Goodbye& goodbye, Time now, Effects& effects);
  absl::Status OnLauncherMessage(StreamId stream, const v1::AttachRequest& message, Time now,
                                 Effects& effects);
  void Welcome(StreamId stream, Effects& effects);
  // Forgets a stream, and closes it if there is a `status`.
  void Detach(StreamId stream, std::optional<absl::Status> status, Effects& effects);
  // Draws the consequences of a rank's goodbye, or of the end of its stream without one.
  void OnRankDetached(std::uint32_t rank, Time now, Effects& effects);
  void OnRankExit(std::uint32_t rank, Exit exit, Time now, Effects& effects);
  void ApplyExit(std::uint32_t rank, Exit exit, Time now, Effects& effects);
  // Closes the streams of the finished ranks whose replay nobody can need.
  void CloseFinishedStreams(Time now, Effects& effects);
  void DropSilentStreams(Time now, Effects& effects);
  void NoteSignal(std::uint32_t signal);

  // Sends the answers and findings of the groups, then looks for a reason to stop.
  void Deliver(EventOutcome outcome, Time now, Effects& effects);
  void Publish(FindingDraft draft, Time now, Effects& effects);
  // Without waiting for more ranks to tell of it.
  void FlushFindings(Time now, Effects& effects);
  void Stop(v1::Finding finding, Time now, Effects& effects);
  bool stopped() const { return finding_log_.stopped(); }
  std::optional<StreamId> ChoosePrinter(Time now) const;

  std::uint64_t id_;
  v1::JobKey key_;
  Record origin_;
  const std::int64_t& unix_ms_;
  std::int64_t last_detached_unix_ms_ = 0;
  Roster roster_;
  std::map<StreamId, std::uint32_t> ranks_by_stream_;
  std::map<StreamId, Launcher> launchers_;
  std::map<std::uint32_t, EarlyExit> early_exits_;  // By rank.
  std::map<std::uint32_t, Time> finishing_;         // Ranks that await the answer to a goodbye.
  v1::Settings settings_;
  bool has_settings_ = false;
  Detectors detectors_;
  Groups groups_;
  FindingLog finding_log_;
  bool stop_printed_ = false;
  bool superseded_ = false;
  bool restarting_ = false;   // A launcher ends its ranks on purpose, so their deaths are no news.
  std::uint32_t signal_ = 0;  // The one that ended the job before any finding stopped it.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_JOB_H_
