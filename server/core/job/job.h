// One generation of a job: its ranks, launchers, groups, detectors and findings.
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

// Handles the events of the job's streams, and adds what must be done to `effects`. The caller
// passes only validated hellos that name this job, and only streams that are attached to this job.
class Job {
 public:
  // `id` is the coordinator's own number for the job. `origin` has the job's public id, its start
  // time, and whatever a previous coordinator knew. `unix_ms` is the wall-clock time, which the
  // caller keeps current and which must outlive the job.
  Job(std::uint64_t id, v1::JobKey key, HistoryRecord origin, const std::int64_t& unix_ms);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  std::uint64_t id() const { return id_; }
  const v1::JobKey& key() const { return key_; }
  bool has_streams() const { return !ranks_by_stream_.empty() || !launchers_.empty(); }

  // Whether the sender of the hello may attach: its ranks are not taken, or the sender is the
  // process that took them, reconnecting.
  bool Expects(const v1::Hello& hello) const;
  bool Expects(const v1::LauncherHello& hello) const;

  // Adds the stream to the job. Returns ALREADY_EXISTS, and changes nothing, unless Expects(hello).
  // `local` says that the coordinator can see the rank's pid.
  absl::Status Attach(StreamId stream, const v1::Hello& hello, bool local, Time now,
                      Effects& effects);
  absl::Status Attach(StreamId stream, const v1::LauncherHello& hello, Time now, Effects& effects);

  void OnMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects);
  // Closes the stream with `problem`. If the stream is a rank's, also stops the job.
  void OnMalformed(StreamId stream, const absl::Status& problem, Time now, Effects& effects);
  void OnStreamBroken(StreamId stream, Time now, Effects& effects);
  void OnProcessGone(std::uint32_t rank, Time now, Effects& effects);
  void OnTick(Time now, Effects& effects);

  // Closes every stream, because generation `successor` has begun.
  void Supersede(std::uint32_t successor, Effects& effects);

  // Stops the job at an operator's request. FAILED_PRECONDITION if the job is not running.
  absl::Status Abort(const std::string& reason, Time now, Effects& effects);
  void RequestStacks(Effects& effects);
  // Whether a running rank has yet to answer RequestStacks().
  bool AwaitsStacks(Time now) const;
  v1::GetStacksResponse Stacks(Time now) const;

  const std::string& public_id() const { return origin_.job.id(); }
  const FindingLog& finding_log() const { return finding_log_; }
  v1::JobState state() const;
  v1::JobSummary Summary(Time now) const;
  v1::JobStatus Status(Time now) const;
  v1::GetJobResponse Detail(Time now) const;
  // An entry for the history, with only the job's summary.
  HistoryRecord NewRecord(Time now) const { return {Summary(now), origin_.key_digest}; }

 private:
  struct Launcher {
    std::vector<std::uint32_t> ranks;
    Time last_heard;
  };
  // An exit status that a launcher reported while the rank's own stream was still open. The rank's
  // goodbye may still be on its way.
  struct EarlyExit {
    Exit exit;
    Time since;
  };

  void OnBatch(StreamId stream, v1::Batch& batch, Time now, Effects& effects);
  void OnSingleMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects);
  absl::Status OnHeartbeat(std::uint32_t rank, const v1::Heartbeat& heartbeat, Time now,
                           Effects& effects);
  absl::Status OnRankMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                             Effects& effects);
  // Handles the messages that matter only while the job is not stopped.
  absl::Status OnTrainingMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                                 EventOutcome& outcome);
  // Passes what a rank has seen by itself to the detectors. Refuses any other kind of message.
  absl::Status OnObservation(std::uint32_t rank, const v1::AttachRequest& message, Time now,
                             EventOutcome& outcome);
  void OnGoodbye(std::uint32_t rank, const v1::Goodbye& goodbye, Time now, Effects& effects);
  absl::Status OnLauncherMessage(StreamId stream, const v1::AttachRequest& message, Time now,
                                 Effects& effects);
  // Accepts a hello. If the job is already stopped, also sends the finding that stopped it.
  void Welcome(StreamId stream, Effects& effects);
  // Removes a stream from the job. With a `status`, also closes the stream.
  void Detach(StreamId stream, std::optional<absl::Status> status, Effects& effects);
  // Tells the detectors and the groups that a rank has said goodbye, or that its stream has ended
  // without a goodbye.
  void OnRankDetached(std::uint32_t rank, Time now, Effects& effects);
  // A launcher reported an exit. Calls ApplyExit(), unless the exit has to wait as an EarlyExit.
  void OnRankExit(std::uint32_t rank, Exit exit, Time now, Effects& effects);
  void ApplyExit(std::uint32_t rank, Exit exit, Time now, Effects& effects);
  // Closes the streams of ranks that have finished, once their last operations have been compared,
  // or after a few seconds.
  void CloseFinishedStreams(Time now, Effects& effects);
  // Closes the streams of a job whose processes have all gone silent, and the silent streams of a
  // stopped job.
  void DropSilentStreams(Time now, Effects& effects);
  // Records that `signal` ended the job, unless the job had already ended in another way.
  void NoteSignal(std::uint32_t signal);
  void OnRecovery(const v1::RecoveryReport& report, Time now, Effects& effects);

  // Sends the address of `owner` to the ranks that have asked for it, if it is known.
  void SendAddress(std::uint32_t owner, Effects& effects);
  // A rank has ended in a way that may need a finding. Asks the others for the messages that they
  // hold for a batch, and puts that finding off until those have come.
  void PromptRanks(Time now, Effects& effects);
  // Notes that the rank owes no answer to PromptRanks() any more.
  void StopPrompting(Rank& rank);
  // Sends the findings and requests for stacks in `outcome`. Then stops the job if
  // `outcome` or FirstCause has a reason to.
  void Deliver(EventOutcome outcome, Time now, Effects& effects);
  // Logs a finding, and unless the log drops it, sends it to the history and to every stream.
  void Publish(FindingDraft draft, Time now, Effects& effects);
  // Publishes what the detectors were keeping back until more ranks had been heard.
  void FlushFindings(Time now, Effects& effects);
  void Stop(v1::Finding finding, Time now, Effects& effects);
  bool stopped() const { return finding_log_.stopped(); }
  // The finding for a rank that has died or left, if it is time for one.
  std::optional<v1::Finding> FindFirstCause(Time now);
  // The one stream whose process is to print a finding: the first responsive launcher, or else the
  // first responsive rank.
  std::optional<StreamId> ChoosePrinter(Time now) const;

  std::uint64_t id_;
  v1::JobKey key_;
  HistoryRecord origin_;
  const std::int64_t& unix_ms_;
  std::int64_t last_detached_unix_ms_ = 0;
  Roster roster_;
  std::map<StreamId, std::uint32_t> ranks_by_stream_;
  std::map<StreamId, Launcher> launchers_;
  std::map<std::uint32_t, EarlyExit> early_exits_;  // By rank.
  // The ranks that have finished but whose streams are still open, with the time of each goodbye.
  std::map<std::uint32_t, Time> finishing_;
  // Present from PromptRanks() until the ranks have answered, or this deadline has passed.
  std::optional<Time> prompted_until_;
  std::uint32_t unanswered_prompts_ = 0;
  v1::Settings settings_;
  bool has_settings_ = false;
  Detectors detectors_;
  Groups groups_;
  FindingLog finding_log_;
  // Some stream has been asked to print the finding that stopped the job.
  bool stop_printed_ = false;
  bool superseded_ = false;
  // A launcher is ending its ranks in order to restart them, so their deaths are not reported.
  bool restarting_ = false;
  // The signal that ended the job before any finding had stopped it, or zero.
  std::uint32_t signal_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_JOB_JOB_H_
