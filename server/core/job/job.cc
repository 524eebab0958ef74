#include "server/core/job/job.h"

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/detectors/bad_device.h"
#include "server/core/detectors/protocol_error.h"
#include "server/core/detectors/rank_silent.h"
#include "server/core/detectors/unsupported.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

constexpr Duration kDefaultTimeout = std::chrono::minutes(30);
// How long an exit code waits for the rest of the rank's own stream, which may still bring a
// goodbye.
constexpr Duration kFinalMessagesGrace = std::chrono::milliseconds(500);
// The longest that a finished rank's stream is kept open for the other members' reports.
constexpr Duration kLongestGoodbye = std::chrono::seconds(3);
// A message that waited longer than this for its batch was held by a rank that was suspended.
constexpr std::uint64_t kLongestAgeUs = 2'000'000;

// Whether `later` is the same process as `earlier`, on a newer stream.
bool IsNewerAttempt(const v1::Attempt& later, const v1::Attempt& earlier) {
  return later.incarnation() != 0 && later.incarnation() == earlier.incarnation() &&
         later.number() > earlier.number();
}

absl::Status Replaced() { return absl::CancelledError("this process has opened a newer stream"); }

}  // namespace

Job::Job(std::uint64_t id, v1::JobKey key, HistoryRecord origin, const std::int64_t& unix_ms)
    : id_(id),
      key_(std::move(key)),
      origin_(std::move(origin)),
      unix_ms_(unix_ms),
      roster_(key_.world_size()),
      detectors_(roster_, settings_),
      groups_(roster_, settings_, detectors_),
      finding_log_(origin_.job) {
  for (std::uint32_t rank = 0; rank < roster_.size(); ++rank) roster_[rank].process.set_rank(rank);
}

bool Job::Expects(const v1::Hello& hello) const {
  const Rank& rank = roster_[hello.process().rank()];
  if (!rank.connected) return stopped() || !rank.exit;
  return IsNewerAttempt(hello.attempt(), rank.attempt) && !rank.exit && !rank.process_gone;
}

bool Job::Expects(const v1::LauncherHello& hello) const {
  return std::ranges::all_of(hello.processes(), [&](const v1::Process& process) {
    const Rank& rank = roster_[process.rank()];
    return !rank.supervised || IsNewerAttempt(hello.attempt(), rank.launcher_attempt);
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
  if (rank.stream) Detach(*rank.stream, Replaced(), effects);
  if (!rank.left()) detectors_.first_cause().OnReturn(rank.process.rank());
  if (!std::exchange(has_settings_, true)) settings_ = hello.settings();
  rank.process = hello.process();
  rank.attempt = hello.attempt();
  rank.has_stacks = hello.has_stacks();
  rank.delays_messages = hello.delays_messages();
  rank.vote_address = hello.vote_address();
  rank.connected = true;
  rank.stream = stream;
  rank.local = local && hello.process().pid() != 0;
  rank.timeout = DurationOf(hello.timeout_ms(), kDefaultTimeout);
  rank.dropped = false;
  rank.NoteHeard(now);
  ranks_by_stream_[stream] = hello.process().rank();
  Welcome(stream, effects);
  SendAddress(rank.process.rank(), effects);
  if (!hello.has_resume() || stopped() || rank.left()) return absl::OkStatus();

  EventOutcome outcome;
  const absl::Status status = groups_.Resume(rank.process.rank(), hello.resume(), now, outcome);
  if (!status.ok()) {
    OnMalformed(stream, status, now, effects);
    return absl::OkStatus();
  }
  Deliver(std::move(outcome), now, effects);
  return absl::OkStatus();
}

absl::Status Job::Attach(StreamId stream, const v1::LauncherHello& hello, Time now,
                         Effects& effects) {
  if (!Expects(hello)) {
    return absl::AlreadyExistsError(
        absl::StrCat("some of these ranks of job ", Quote(key_.name()), " have another launcher"));
  }
  for (const v1::Process& process : hello.processes()) {
    if (const auto older = roster_[process.rank()].launcher) Detach(*older, Replaced(), effects);
  }
  Launcher& launcher = launchers_[stream];
  launcher.last_heard = now;
  for (const v1::Process& process : hello.processes()) {
    Rank& rank = roster_[process.rank()];
    if (!rank.connected) rank.process = process;
    rank.supervised = true;
    rank.launcher = stream;
    rank.launcher_attempt = hello.attempt();
    launcher.ranks.push_back(process.rank());
  }
  Welcome(stream, effects);
  return absl::OkStatus();
}

void Job::OnMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects) {
  message.has_batch() ? OnBatch(stream, *message.mutable_batch(), now, effects)
                      : OnSingleMessage(stream, std::move(message), now, effects);
}

// The marks come first, so that no answered operation is taken for one that a rank waits at. They
// are taken again for each group that the batch opens.
void Job::OnBatch(StreamId stream, v1::Batch& batch, Time now, Effects& effects) {
  const auto take_marks = [&] {
    const auto rank = ranks_by_stream_.find(stream);
    if (rank == ranks_by_stream_.end()) return;
    for (const v1::GroupMark& mark : batch.marks()) groups_.Mark(rank->second, mark);
  };
  take_marks();
  for (v1::AttachRequest& message : *batch.mutable_messages()) {
    if (!ranks_by_stream_.contains(stream) && !launchers_.contains(stream)) return;
    const bool opens = message.has_open_group();
    OnSingleMessage(stream, std::move(message), now, effects);
    if (opens) take_marks();
  }
}

void Job::OnSingleMessage(StreamId stream, v1::AttachRequest message, Time now, Effects& effects) {
  const auto rank = ranks_by_stream_.find(stream);
  const absl::Status status = rank == ranks_by_stream_.end()
                                  ? OnLauncherMessage(stream, message, now, effects)
                                  : OnRankMessage(rank->second, std::move(message), now, effects);
  if (!status.ok()) OnMalformed(stream, status, now, effects);
}

absl::Status Job::OnHeartbeat(std::uint32_t rank, const v1::Heartbeat& heartbeat, Time now,
                              Effects& effects) {
  if (!v1::Phase_IsValid(heartbeat.phase())) {
    return Malformed("phase ", heartbeat.phase(), " is unknown");
  }
  Rank& sender = roster_[rank];
  sender.phase = heartbeat.phase();
  sender.buckets_launched = heartbeat.buckets_launched();
  if (std::exchange(sender.activity, heartbeat.activity()) != heartbeat.activity()) {
    sender.last_progress = now;
  }
  v1::Pong& pong = *effects.SendTo(sender.stream.value_or(0)).mutable_pong();
  if (const auto slowest = std::exchange(sender.slowest_peer, std::nullopt))
    pong.set_slowest_rank(*slowest);
  if (stopped() || sender.left()) return absl::OkStatus();
  GRADSYNC_RETURN_IF_ERROR(groups_.Heartbeat(rank, heartbeat, now));
  if (!heartbeat.prompted()) return absl::OkStatus();
  StopPrompting(sender);
  Deliver({}, now, effects);
  return absl::OkStatus();
}

absl::Status Job::OnRankMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                                Effects& effects) {
  Rank& sender = roster_[rank];
  sender.NoteHeard(now);
  EventOutcome outcome;
  if (message.has_heartbeat()) return OnHeartbeat(rank, message.heartbeat(), now, effects);
  if (message.has_goodbye()) {
    OnGoodbye(rank, message.goodbye(), now, effects);
    return absl::OkStatus();
  }
  if (message.has_hello() || message.has_launcher_hello() || message.has_rank_exit() ||
      message.has_shutdown() || message.has_recovery() || message.has_batch() ||
      message.kind_case() == v1::AttachRequest::KIND_NOT_SET) {
    return Unexpected(message, "rank");
  }
  if (sender.left()) return absl::OkStatus();
  if (message.has_stack()) {
    sender.stack = sender.latest_stack = Clip(message.stack().text(), kMaxTextBytes);
    sender.in_data_loader = message.stack().in_data_loader();
    sender.owes_stack = false;
  } else if (message.has_transport_failure()) {
    if (sender.transport_error) return absl::OkStatus();
    sender.transport_error = Clip(message.transport_failure().error(), kMaxTextBytes);
    sender.failed_call = Clip(message.transport_failure().call(), kMaxTextBytes);
    detectors_.first_cause().OnTransportFailure(rank, now);
  } else if (message.has_address_query()) {
    const std::uint32_t owner = message.address_query().rank();
    if (owner >= roster_.size()) return Malformed("it asks for the address of rank ", owner);
    roster_[owner].address_askers.insert(rank);
    SendAddress(owner, effects);
  } else if (message.has_stop()) {
    v1::Finding& stop = *message.mutable_stop();
    stop.set_severity(v1::SEVERITY_STOP);
    // A numbered finding is an earlier coordinator's, and needs no better explanation.
    if (stop.number() != 0) {
      Stop(std::move(stop), now, effects);
    } else {
      outcome.stop = std::move(stop);
    }
  } else if (!stopped()) {
    GRADSYNC_RETURN_IF_ERROR(OnTrainingMessage(rank, std::move(message), now, outcome));
  }
  Deliver(std::move(outcome), now, effects);
  return absl::OkStatus();
}

absl::Status Job::OnTrainingMessage(std::uint32_t rank, v1::AttachRequest message, Time now,
                                    EventOutcome& outcome) {
  const Time sent = now - std::chrono::microseconds(std::min(message.age_us(), kLongestAgeUs));
  switch (message.kind_case()) {
    case v1::AttachRequest::kOpenGroup:
      return groups_.Open(rank, message.open_group());
    case v1::AttachRequest::kCloseGroup:
      return groups_.Close(rank, message.close_group().group());
    case v1::AttachRequest::kSetTimeout:
      return groups_.SetTimeout(rank, message.set_timeout().group(),
                                message.set_timeout().timeout_ms());
    case v1::AttachRequest::kOperation:
      return groups_.Submit(rank, std::move(*message.mutable_operation()), sent, now, outcome);
    case v1::AttachRequest::kBackwardRecord:
      return groups_.Record(rank, message.backward_record(), sent, outcome);
    case v1::AttachRequest::kReleaseSet:
      return groups_.OnSetMessage(rank, message.release_set().group(), message, outcome);
    case v1::AttachRequest::kVoteRefused:
      return groups_.Refused(rank, message.vote_refused().group(), now, outcome);
    case v1::AttachRequest::kNewPlan:
      return groups_.OnSetMessage(rank, message.new_plan().group(), message, outcome);
    case v1::AttachRequest::kFingerprint:
      return groups_.OnSetMessage(rank, message.fingerprint().group(), message, outcome);
    case v1::AttachRequest::kPeerTransfer:
      return groups_.Transfer(rank, message.peer_transfer(), sent, outcome);
    default:
      return OnObservation(rank, message, now, outcome);
  }
}

void Job::OnGoodbye(std::uint32_t rank, const v1::Goodbye& goodbye, Time now, Effects& effects) {
  Rank& sender = roster_[rank];
  const bool repeated = sender.goodbye.has_value();
  // Publish now, because later there may be no rank left to print the findings.
  FlushFindings(now, effects);
  if (!repeated) sender.goodbye = Clip(goodbye.error(), kMaxTextBytes);
  if (!goodbye.device_problem().empty()) {
    Stop(MissingDevice(rank, goodbye.device_problem(), roster_), now, effects);
  } else if (goodbye.unsupported()) {
    Stop(UnsupportedUse(rank, roster_), now, effects);
  }
  if (sender.raised()) {
    Detach(sender.stream.value_or(0), absl::OkStatus(), effects);
  } else {
    finishing_.try_emplace(rank, now);
  }
  if (!repeated) OnRankDetached(rank, now, effects);
  // CloseFinishedStreams() looks at every finished rank. Leave that to the ticks until the last
  // goodbye, or a large job's goodbyes would take quadratic time.
  if (finishing_.size() == ranks_by_stream_.size() || stopped()) CloseFinishedStreams(now, effects);
}

void Job::CloseFinishedStreams(Time now, Effects& effects) {
  for (auto next = finishing_.begin(); next != finishing_.end();) {
    const auto [rank, since] = *next++;
    const bool is_uncompared =
        std::ranges::any_of(roster_[rank].memberships, [](const Membership& membership) {
          const Group& group = *membership.group;
          return group.departed() < group.size() && group.depth(membership.member) > 0;
        });
    if (!is_uncompared || stopped() || now - since >= kLongestGoodbye) {
      Detach(roster_[rank].stream.value_or(0), absl::OkStatus(), effects);
    }
  }
}

absl::Status Job::OnLauncherMessage(StreamId stream, const v1::AttachRequest& message, Time now,
                                    Effects& effects) {
  launchers_.at(stream).last_heard = now;
  if (message.has_heartbeat()) {
    effects.SendTo(stream).mutable_pong()->set_has_no_ranks(ranks_by_stream_.empty());
  } else if (message.has_goodbye()) {
    FlushFindings(now, effects);
    Detach(stream, absl::OkStatus(), effects);
    Deliver({}, now, effects);
  } else if (message.has_shutdown()) {
    NoteSignal(message.shutdown().signal());
    restarting_ |= message.shutdown().signal() == 0;
  } else if (message.has_recovery()) {
    OnRecovery(message.recovery(), now, effects);
  } else if (message.has_rank_exit()) {
    const v1::RankExit& exit = message.rank_exit();
    if (exit.rank() >= roster_.size() || roster_[exit.rank()].launcher != stream) {
      return Malformed("rank ", exit.rank(), " is not one of this launcher's processes");
    }
    if (roster_[exit.rank()].exit || early_exits_.contains(exit.rank())) return absl::OkStatus();
    OnRankExit(exit.rank(), {exit.signal() == 0 ? exit.exit_code() : 0, exit.signal()}, now,
               effects);
  } else {
    return Unexpected(message, "launcher");
  }
  return absl::OkStatus();
}

void Job::NoteSignal(std::uint32_t signal) {
  if (signal_ == 0 && !stopped() && !restarting_) signal_ = signal;
}

void Job::OnMalformed(StreamId stream, const absl::Status& problem, Time now, Effects& effects) {
  const auto found = ranks_by_stream_.find(stream);
  if (found == ranks_by_stream_.end()) {
    Detach(stream, problem, effects);
    return;
  }
  const std::uint32_t rank = found->second;
  Detach(stream, problem, effects);
  Stop(MalformedMessage(rank, std::string(problem.message()), roster_), now, effects);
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
  if (roster_[rank].goodbye) return;
  OnRankDetached(rank, now, effects);
  if (roster_[rank].local && !roster_[rank].ended()) {
    effects.probes.push_back({id_, rank, roster_[rank].process.pid()});
  }
}

void Job::Detach(StreamId stream, std::optional<absl::Status> status, Effects& effects) {
  last_detached_unix_ms_ = unix_ms_;
  if (const auto rank = ranks_by_stream_.extract(stream)) {
    roster_[rank.mapped()].stream.reset();
    StopPrompting(roster_[rank.mapped()]);
    finishing_.erase(rank.mapped());
  } else if (const auto launcher = launchers_.extract(stream)) {
    for (const std::uint32_t index : launcher.mapped().ranks) roster_[index].launcher.reset();
  }
  if (status) effects.closes.push_back({stream, *std::move(status)});
}

void Job::OnRankDetached(std::uint32_t rank, Time now, Effects& effects) {
  detectors_.first_cause().OnDeparture(rank, roster_, now);
  if (!roster_[rank].goodbye || roster_[rank].raised()) PromptRanks(now, effects);
  EventOutcome outcome;
  if (roster_[rank].goodbye && !stopped()) groups_.OnLeft(rank, now, outcome);
  Deliver(std::move(outcome), now, effects);
  if (const auto early = early_exits_.extract(rank)) {
    ApplyExit(rank, early.mapped().exit, now, effects);
  }
}

void Job::OnRankExit(std::uint32_t rank, Exit exit, Time now, Effects& effects) {
  detectors_.first_cause().OnDeparture(rank, roster_, now);
  if (roster_[rank].stream && !roster_[rank].goodbye && exit.signal == 0) {
    early_exits_[rank] = {exit, now};
  } else {
    ApplyExit(rank, exit, now, effects);
  }
}

void Job::ApplyExit(std::uint32_t rank, Exit exit, Time now, Effects& effects) {
  Rank& exited = roster_[rank];
  if (exited.stream) {
    // The stream outlives the rank if a forked child still has the connection open.
    Detach(*exited.stream, absl::FailedPreconditionError("the launcher saw this rank exit"),
           effects);
  }
  exited.exit = exit;
  if (!exited.goodbye) PromptRanks(now, effects);
  detectors_.first_cause().OnExit(rank, roster_, now);
  EventOutcome outcome;
  if (exit.clean() && !exited.goodbye && !stopped()) groups_.OnLeft(rank, now, outcome);
  if (exited.goodbye && !exited.raised()) NoteSignal(exit.signal);
  Deliver(std::move(outcome), now, effects);
}

void Job::OnProcessGone(std::uint32_t rank, Time now, Effects& effects) {
  Rank& gone = roster_[rank];
  if (gone.ended()) return;
  if (gone.stream) {
    Detach(*gone.stream, absl::FailedPreconditionError("this rank's process is gone"), effects);
  }
  gone.process_gone = true;
  detectors_.first_cause().OnProcessGone(rank, roster_, now);
  OnRankDetached(rank, now, effects);
}

void Job::OnTick(Time now, Effects& effects) {
  for (auto early = early_exits_.begin(); early != early_exits_.end();) {
    const auto [rank, early_exit] = *early;
    if (now - early_exit.since < kFinalMessagesGrace) {
      ++early;
      continue;
    }
    early = early_exits_.erase(early);
    ApplyExit(rank, early_exit.exit, now, effects);
  }
  // Look for a death first, so that it is reported in place of the silence and the stall that it
  // causes.
  Deliver({}, now, effects);
  if (!stopped()) {
    for (FindingDraft& draft : detectors_.CheckRanks(now)) Publish(std::move(draft), now, effects);
  }
  if (!stopped()) {
    EventOutcome outcome;
    groups_.OnTick(now, outcome);
    Deliver(std::move(outcome), now, effects);
  }
  CloseFinishedStreams(now, effects);
  DropSilentStreams(now, effects);
  for (const Rank& rank : roster_) {
    if (rank.local && !rank.ended() && (rank.broken() || rank.QuietFor(kMissedHeartbeats, now))) {
      effects.probes.push_back({id_, rank.process.rank(), rank.process.pid()});
    }
  }
}

// A host that vanishes never ends its streams, so its job would keep its name for ever. A job that
// was only suspended loses nothing by being dropped: its processes attach again when they wake.
void Job::DropSilentStreams(Time now, Effects& effects) {
  const absl::Status silent = absl::UnavailableError("no heartbeat came");
  const auto is_silent = [&](Time last_heard) { return now - last_heard >= kSilenceLimit; };
  const bool all_are_silent =
      std::ranges::all_of(
          ranks_by_stream_,
          [&](const auto& entry) { return is_silent(roster_[entry.second].last_heard); }) &&
      std::ranges::all_of(launchers_,
                          [&](const auto& entry) { return is_silent(entry.second.last_heard); });
  for (Rank& rank : roster_) {
    if (rank.stream &&
        (all_are_silent || (stopped() && now - rank.last_heard >= kMissedHeartbeats))) {
      rank.dropped = !stopped();
      Detach(rank.stream.value_or(0), silent, effects);
    }
  }
  if (!stopped() && !ranks_by_stream_.empty()) return;
  for (auto next = launchers_.begin(); next != launchers_.end();) {
    const auto& [stream, launcher] = *next++;
    if (now - launcher.last_heard >= (stopped() ? kSilenceWarning : kSilenceLimit)) {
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

}  // namespace gradsync::server
