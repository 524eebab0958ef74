#include "server/core/job.h"

#include <algorithm>
#include <chrono>
#include <cstddef>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/text.h"
#include "server/core/detectors/protocol_error.h"
#include "server/core/status.h"
#include "server/core/validation.h"

namespace gradsync::server {
namespace {

constexpr Duration kDefaultTimeout = std::chrono::minutes(30);
// How long an exit code waits for the end of the rank's own stream, which may hold a goodbye.
constexpr Duration kLastWordsGrace = std::chrono::milliseconds(500);
constexpr std::size_t kMaxErrorBytes = 4096;
constexpr std::size_t kFindingsKept = 64;

void SendPong(StreamId stream, Effects& effects) {
  effects.sends.emplace_back(Send{.stream = stream}).message.mutable_pong();
}

void SendNotice(StreamId stream, const v1::Finding& finding, bool print, Effects& effects) {
  v1::Notice& notice = *effects.sends.emplace_back(Send{.stream = stream}).message.mutable_notice();
  *notice.mutable_finding() = finding;
  notice.set_print(print);
}

absl::Status Unexpected(const v1::AttachRequest& message, const char* sender) {
  const auto* field = v1::AttachRequest::descriptor()->FindFieldByNumber(message.kind_case());
  if (field == nullptr) return Malformed("the message has no known kind");
  return Malformed("`", field->name(), "` is not expected from an attached ", sender);
}

}  // namespace

Job::Job(std::uint64_t id, v1::JobKey key)
    : id_(id), key_(std::move(key)), roster_(key_.world_size()), groups_(roster_) {
  for (std::uint32_t rank = 0; rank < roster_.size(); ++rank) roster_[rank].process.set_rank(rank);
}

bool Job::Expects(const v1::Hello& hello) const {
  const Rank& rank = roster_[hello.process().rank()];
  return !rank.connected && (stopped_ || !rank.exit);
}

bool Job::Expects(const v1::LauncherHello& hello) const {
  return std::ranges::none_of(hello.processes(), [&](const v1::Process& process) {
    return roster_[process.rank()].supervised;
  });
}

absl::Status Job::Attach(StreamId stream, const v1::Hello& hello, bool local, Time now,
                         Effects& effects) {
  Rank& rank = roster_[hello.process().rank()];
  if (!Expects(hello)) {
    return absl::AlreadyExistsError(absl::StrCat(
        "rank ", rank.process.rank(), " of job ", Quote(key_.name()), " is already taken, by pid ",
        rank.process.pid(), " on ", Quote(rank.process.host())));
  }
  rank.process = hello.process();
  rank.connected = true;
  rank.stream = stream;
  rank.local = local && hello.process().pid() != 0;
  rank.timeout = DurationOf(hello.timeout_ms(), kDefaultTimeout);
  rank.last_heard = now;
  ranks_by_stream_[stream] = hello.process().rank();
  Welcome(stream, effects);
  return absl::OkStatus();
}

absl::Status Job::Attach(StreamId stream, const v1::LauncherHello& hello, Time now,
                         Effects& effects) {
  if (!Expects(hello)) {
    return absl::AlreadyExistsError(
        absl::StrCat("some of these ranks of job ", Quote(key_.name()), " have another launcher"));
  }
  Launcher& launcher = launchers_[stream];
  launcher.last_heard = now;
  for (const v1::Process& process : hello.processes()) {
    Rank& rank = roster_[process.rank()];
    if (!rank.connected) rank.process = process;
    rank.supervised = true;
    rank.launcher = stream;
    launcher.ranks.push_back(process.rank());
  }
  Welcome(stream, effects);
  return absl::OkStatus();
}

void Job::Welcome(StreamId stream, Effects& effects) {
  effects.sends.emplace_back(Send{.stream = stream}).message.mutable_welcome();
  if (stopped_) SendNotice(stream, findings_.back(), !std::exchange(stop_printed_, true), effects);
}

void Job::OnMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects) {
  const auto rank = ranks_by_stream_.find(stream);
  const absl::Status status = rank == ranks_by_stream_.end()
                                  ? OnLauncherMessage(stream, message, now, effects)
                                  : OnRankMessage(rank->second, std::move(message), now, effects);
  if (!status.ok()) OnMalformed(stream, status, now, effects);
}

absl::Status Job::OnRankMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                                Effects& effects) {
  Rank& sender = roster_[rank];
  const StreamId stream = sender.stream.value_or(0);
  sender.last_heard = now;
  Progress progress;
  absl::Status status;
  switch (message.kind_case()) {
    case v1::AttachRequest::kHeartbeat:
      if (!v1::Phase_IsValid(message.heartbeat().phase())) {
        return Malformed("phase ", message.heartbeat().phase(), " is unknown");
      }
      sender.phase = message.heartbeat().phase();
      sender.buckets_launched = message.heartbeat().buckets_launched();
      SendPong(stream, effects);
      return status;
    case v1::AttachRequest::kGoodbye:
      sender.goodbye = Clip(message.goodbye().error(), kMaxErrorBytes);
      Detach(stream, absl::OkStatus(), effects);
      OnRankDetached(rank, now, effects);
      return status;
    case v1::AttachRequest::kTransportFailure:
      if (sender.transport_error) return status;
      sender.transport_error = Clip(message.transport_failure().error(), kMaxErrorBytes);
      first_cause_.OnTransportFailure(rank, now);
      break;
    case v1::AttachRequest::kOpenGroup:
      if (!stopped_) status = groups_.Open(rank, message.open_group());
      break;
    case v1::AttachRequest::kOperation:
      if (stopped_) break;
      status = groups_.Submit(rank, std::move(*message.mutable_operation()), now, progress);
      break;
    case v1::AttachRequest::kReleaseSet:
      if (!stopped_) status = groups_.Release(rank, message.release_set());
      break;
    case v1::AttachRequest::kPeerTransfer:
      if (!stopped_) status = groups_.Transfer(rank, message.peer_transfer(), now, progress);
      break;
    default:
      return Unexpected(message, "rank");
  }
  if (status.ok()) Deliver(std::move(progress), now, effects);
  return status;
}

absl::Status Job::OnLauncherMessage(StreamId stream, const v1::AttachRequest& message, Time now,
                                    Effects& effects) {
  launchers_.at(stream).last_heard = now;
  if (message.has_heartbeat()) {
    SendPong(stream, effects);
  } else if (message.has_goodbye()) {
    Detach(stream, absl::OkStatus(), effects);
    Deliver({}, now, effects);
  } else if (message.has_rank_exit()) {
    const v1::RankExit& exit = message.rank_exit();
    if (exit.rank() >= roster_.size() || roster_[exit.rank()].launcher != stream) {
      return Malformed("rank ", exit.rank(), " is not one of this launcher's processes");
    }
    if (roster_[exit.rank()].exit || early_exits_.contains(exit.rank())) {
      return Malformed("the exit of rank ", exit.rank(), " has already been reported");
    }
    OnRankExit(exit.rank(), {exit.signal() == 0 ? exit.exit_code() : 0, exit.signal()}, now,
               effects);
  } else {
    return Unexpected(message, "launcher");
  }
  return absl::OkStatus();
}

void Job::OnMalformed(StreamId stream, const absl::Status& problem, Time now, Effects& effects) {
  const auto found = ranks_by_stream_.find(stream);
  if (found == ranks_by_stream_.end()) {
    Detach(stream, problem, effects);
    return;
  }
  const std::uint32_t rank = found->second;
  Detach(stream, problem, effects);
  Publish(MalformedMessage(rank, std::string(problem.message()), roster_), now, effects);
  OnRankDetached(rank, now, effects);
}

void Job::OnStreamBroken(StreamId stream, Time now, Effects& effects) {
  const auto found = ranks_by_stream_.find(stream);
  if (found == ranks_by_stream_.end()) {
    Detach(stream, std::nullopt, effects);
    return;
  }
  const std::uint32_t rank = found->second;
  Detach(stream, std::nullopt, effects);
  OnRankDetached(rank, now, effects);
  if (roster_[rank].local && !roster_[rank].ended()) {
    effects.probes.push_back({id_, rank, roster_[rank].process.pid()});
  }
}

void Job::Detach(StreamId stream, std::optional<absl::Status> status, Effects& effects) {
  if (const auto rank = ranks_by_stream_.extract(stream)) {
    roster_[rank.mapped()].stream.reset();
  } else if (const auto launcher = launchers_.extract(stream)) {
    for (const std::uint32_t index : launcher.mapped().ranks) roster_[index].launcher.reset();
  }
  if (status) effects.closes.push_back({stream, *std::move(status)});
}

void Job::OnRankDetached(std::uint32_t rank, Time now, Effects& effects) {
  first_cause_.OnDeparture(rank, roster_, now);
  Progress progress;
  if (roster_[rank].goodbye && !stopped_) groups_.OnLeft(rank, now, progress);
  Deliver(std::move(progress), now, effects);
  if (const auto early = early_exits_.extract(rank)) {
    SettleExit(rank, early.mapped().exit, now, effects);
  }
}

void Job::OnRankExit(std::uint32_t rank, Exit exit, Time now, Effects& effects) {
  first_cause_.OnDeparture(rank, roster_, now);
  if (roster_[rank].stream && exit.signal == 0) {
    early_exits_[rank] = {exit, now};
  } else {
    SettleExit(rank, exit, now, effects);
  }
}

void Job::SettleExit(std::uint32_t rank, Exit exit, Time now, Effects& effects) {
  Rank& exited = roster_[rank];
  if (exited.stream) {
    // A forked child can hold the connection open.
    Detach(*exited.stream, absl::FailedPreconditionError("the launcher saw this rank exit"),
           effects);
  }
  exited.exit = exit;
  first_cause_.OnExit(rank, roster_, now);
  Progress progress;
  if (exit.clean() && !exited.goodbye && !stopped_) groups_.OnLeft(rank, now, progress);
  Deliver(std::move(progress), now, effects);
}

void Job::OnProcessGone(std::uint32_t rank, Time now, Effects& effects) {
  Rank& gone = roster_[rank];
  if (gone.ended()) return;
  if (gone.stream) {
    Detach(*gone.stream, absl::FailedPreconditionError("this rank's process is gone"), effects);
  }
  gone.process_gone = true;
  first_cause_.OnProcessGone(rank, roster_, now);
  OnRankDetached(rank, now, effects);
}

void Job::OnTick(Time now, Effects& effects) {
  for (auto early = early_exits_.begin(); early != early_exits_.end();) {
    const auto [rank, overtaking] = *early;
    if (now - overtaking.since < kLastWordsGrace) {
      ++early;
      continue;
    }
    early = early_exits_.erase(early);
    SettleExit(rank, overtaking.exit, now, effects);
  }
  Deliver({}, now, effects);  // A death comes before the silence and the stall that it causes.
  if (!stopped_) {
    if (auto finding = silence_.Check(roster_, now)) Publish(*std::move(finding), now, effects);
  }
  if (!stopped_) {
    Progress progress;
    groups_.OnTick(now, progress);
    Deliver(std::move(progress), now, effects);
  }
  DropSilentStreams(now, effects);
  for (const Rank& rank : roster_) {
    if (rank.local && !rank.ended() && (rank.broken() || rank.QuietFor(kMissedHeartbeats, now))) {
      effects.probes.push_back({id_, rank.process.rank(), rank.process.pid()});
    }
  }
}

// A frozen process or a vanished host never ends its stream, and would hold the job's name.
void Job::DropSilentStreams(Time now, Effects& effects) {
  const absl::Status silent = absl::UnavailableError("no heartbeat came, and the job has ended");
  for (const Rank& rank : roster_) {
    if (stopped_ && rank.stream && now - rank.last_heard >= kMissedHeartbeats) {
      Detach(*rank.stream, silent, effects);
    }
  }
  if (!stopped_ && !ranks_by_stream_.empty()) return;
  for (auto next = launchers_.begin(); next != launchers_.end();) {
    const auto& [stream, launcher] = *next++;
    if (now - launcher.last_heard >= (stopped_ ? kSilenceWarning : kSilenceLimit)) {
      Detach(stream, silent, effects);
    }
  }
}

void Job::Supersede(std::uint32_t successor, Effects& effects) {
  superseded_ = has_streams();
  const absl::Status status = absl::FailedPreconditionError(
      absl::StrCat("generation ", key_.generation(), " of job ", Quote(key_.name()),
                   " has been superseded by generation ", successor));
  while (!ranks_by_stream_.empty()) Detach(ranks_by_stream_.begin()->first, status, effects);
  while (!launchers_.empty()) Detach(launchers_.begin()->first, status, effects);
}

void Job::Deliver(Progress progress, Time now, Effects& effects) {
  if (stopped_) return;
  // Notes go first, so that a rank that exits on its answer has printed them.
  for (v1::Finding& note : progress.notes) Publish(std::move(note), now, effects);
  for (auto& [rank, answer] : progress.answers) {
    if (const std::optional<StreamId> stream = roster_[rank].stream) {
      *effects.sends.emplace_back(Send{.stream = *stream}).message.mutable_answer() =
          std::move(answer);
    }
  }
  if (progress.deserted != nullptr) first_cause_.OnDeserted(*progress.deserted, now);
  std::optional<v1::Finding> stop = first_cause_.Check(roster_, now);
  if (!stop) stop = std::move(progress.stop);
  if (stop) Publish(*std::move(stop), now, effects);
}

void Job::Publish(v1::Finding finding, Time now, Effects& effects) {
  if (stopped_) return;
  const std::optional<StreamId> printer = ChoosePrinter(now);
  for (const auto& [stream, launcher] : launchers_) {
    SendNotice(stream, finding, stream == printer, effects);
  }
  for (const auto& [stream, rank] : ranks_by_stream_) {
    SendNotice(stream, finding, stream == printer, effects);
  }
  std::string entry = absl::StrCat("job ", Quote(key_.name()), ": ", RenderFinding(finding, ""));
  entry.pop_back();
  effects.log.push_back(std::move(entry));
  stopped_ = finding.severity() == v1::SEVERITY_STOP;
  stop_printed_ = stopped_ && printer;
  findings_.push_back(std::move(finding));
  if (findings_.size() > kFindingsKept) findings_.pop_front();
}

std::optional<StreamId> Job::ChoosePrinter(Time now) const {
  for (const Rank& rank : roster_) {
    if (rank.launcher && now - launchers_.at(*rank.launcher).last_heard < kMissedHeartbeats) {
      return rank.launcher;
    }
  }
  for (const Rank& rank : roster_) {
    const bool exiting = early_exits_.contains(rank.process.rank());
    if (rank.stream && !exiting && !rank.QuietFor(kMissedHeartbeats, now)) return rank.stream;
  }
  // Nobody is healthy, but one of them may yet wake up.
  if (!launchers_.empty()) return launchers_.begin()->first;
  if (!ranks_by_stream_.empty()) return ranks_by_stream_.begin()->first;
  return std::nullopt;
}

v1::JobStatus Job::Status(Time now) const {
  v1::JobStatus status;
  *status.mutable_key() = key_;
  for (const Rank& rank : roster_) *status.add_ranks() = StatusOf(rank, now);
  groups_.DescribeSets(status);
  for (const v1::Finding& finding : findings_) *status.add_findings() = finding;
  status.set_state(state());
  return status;
}

v1::JobState Job::state() const {
  if (stopped_) return v1::JOB_STATE_STOPPED;
  if (superseded_) return v1::JOB_STATE_SUPERSEDED;
  const bool finished =
      std::ranges::all_of(roster_, [](const Rank& rank) { return rank.left() && !rank.raised(); });
  if (finished) return v1::JOB_STATE_FINISHED;
  return has_streams() ? v1::JOB_STATE_RUNNING : v1::JOB_STATE_ABANDONED;
}

}  // namespace gradsync::server
