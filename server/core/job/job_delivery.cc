// The methods of Job that send findings and requests to its streams.

#include <algorithm>
#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/text.h"
#include "server/core/detectors/protocol_error.h"
#include "server/core/job/job.h"

namespace gradsync::server {

void Job::Welcome(StreamId stream, Effects& effects) {
  effects.SendTo(stream).mutable_welcome();
  if (!stopped()) return;
  v1::Notice& notice = *effects.SendTo(stream).mutable_notice();
  *notice.mutable_finding() = finding_log_.stop();
  notice.set_print(!std::exchange(stop_printed_, true));
}

void Job::SendAddress(std::uint32_t owner, Effects& effects) {
  if (roster_[owner].vote_address.empty()) return;
  for (const std::uint32_t asker : std::exchange(roster_[owner].address_askers, {})) {
    if (const std::optional<StreamId> stream = roster_[asker].stream) {
      v1::PeerAddress& peer = *effects.SendTo(*stream).mutable_peer_address();
      peer.set_rank(owner);
      peer.set_address(roster_[owner].vote_address);
    }
  }
}

void Job::PromptRanks(Time now, Effects& effects) {
  constexpr Duration kLongestWaitForRanks = std::chrono::milliseconds(300);
  if (prompted_until_ || stopped()) return;
  prompted_until_ = now + kLongestWaitForRanks;
  for (const auto& [stream, index] : ranks_by_stream_) {
    Rank& rank = roster_[index];
    if (!rank.delays_messages || rank.left() || std::exchange(rank.owes_heartbeat, true)) continue;
    ++unanswered_prompts_;
    effects.SendTo(stream).mutable_pong()->set_prompt(true);
  }
}

void Job::StopPrompting(Rank& rank) {
  if (std::exchange(rank.owes_heartbeat, false)) --unanswered_prompts_;
}

void Job::Deliver(EventOutcome outcome, Time now, Effects& effects) {
  if (prompted_until_ && (unanswered_prompts_ == 0 || now >= *prompted_until_)) {
    prompted_until_.reset();
    outcome.group_missing_member = nullptr;
    if (!stopped()) groups_.CatchUp(now, outcome);
  }
  for (FindingDraft& draft : outcome.findings) Publish(std::move(draft), now, effects);
  if (stopped()) return;
  if (outcome.malformed) {
    const auto& [rank, problem] = *outcome.malformed;
    if (const auto stream = roster_[rank].stream)
      return OnMalformed(*stream, problem, now, effects);
    return Stop(MalformedMessage(rank, std::string(problem.message()), roster_), now, effects);
  }
  for (const std::uint32_t rank : outcome.stack_requests) {
    if (const std::optional<StreamId> stream = roster_[rank].stream) {
      effects.SendTo(*stream).mutable_stack_request()->set_sample(outcome.stacks_are_samples);
    }
  }
  if (prompted_until_ && !outcome.stop) return;
  if (outcome.group_missing_member != nullptr)
    detectors_.first_cause().OnLeftMemberNeeded(*outcome.group_missing_member, now);
  std::optional<v1::Finding> stop = FindFirstCause(now);
  if (!stop) stop = std::move(outcome.stop);
  if (stop) Stop(*std::move(stop), now, effects);
}

// A scheduler signals a launcher and its ranks together. Those ranks' deaths are no fault, so a
// launcher gets a moment to report such a signal, and the other ranks a moment to end as well.
std::optional<v1::Finding> Job::FindFirstCause(Time now) {
  constexpr Duration kSignalShowsWithin = std::chrono::milliseconds(300);
  if (restarting_ || (signal_ != 0 && ranks_by_stream_.empty())) return std::nullopt;
  Duration least_wait = launchers_.empty() ? Duration() : kSignalShowsWithin;
  if (signal_ != 0) least_wait = kCauseGrace;
  return detectors_.first_cause().Check(roster_, least_wait, now);
}

void Job::Stop(v1::Finding finding, Time now, Effects& effects) {
  // A finding that was kept back, such as a NaN, may be what led to this stop.
  FlushFindings(now, effects);
  Publish({.finding = std::move(finding), .adjustable = false}, now, effects);
}

void Job::FlushFindings(Time now, Effects& effects) {
  if (auto draft = detectors_.Flush(now)) {
    Publish(*std::move(draft), now, effects);
  }
}

void Job::Publish(FindingDraft draft, Time now, Effects& effects) {
  if (draft.finding.unix_ms() == 0) draft.finding.set_unix_ms(unix_ms_);
  if (!draft.finding.has_step()) {
    draft.finding.set_step(std::ranges::max_element(roster_, {}, &Rank::steps)->steps);
  }
  const std::optional<v1::Notice> notice = finding_log_.Admit(std::move(draft), settings_);
  if (!notice) return;
  effects.records.emplace_back(NewRecord(now)).finding = notice->finding();
  const std::optional<StreamId> printer = ChoosePrinter(now);
  const auto shared = std::make_shared<v1::AttachResponse>();
  *shared->mutable_notice() = *notice;
  const auto send = [&](StreamId stream) {
    effects.SendTo(stream).mutable_notice()->set_print(stream == printer);
    effects.sends.back().shared = shared;
  };
  for (const auto& [stream, launcher] : launchers_) send(stream);
  for (const auto& [stream, rank] : ranks_by_stream_) send(stream);
  std::string entry =
      absl::StrCat("job ", Quote(key_.name()), ": ", RenderFinding(notice->finding(), ""));
  entry.pop_back();
  effects.log.push_back({std::move(entry), notice->finding().severity()});
  stop_printed_ = stopped() && printer;
}

std::optional<StreamId> Job::ChoosePrinter(Time now) const {
  for (const Rank& rank : roster_) {
    if (rank.launcher && now - launchers_.at(*rank.launcher).last_heard < kMissedHeartbeats) {
      return rank.launcher;
    }
  }
  for (const auto& [stream, launcher] : launchers_) {
    if (now - launcher.last_heard < kMissedHeartbeats) return stream;
  }
  for (const Rank& rank : roster_) {
    const bool exiting = early_exits_.contains(rank.process.rank());
    if (rank.stream && !exiting && !rank.QuietFor(kMissedHeartbeats, now)) return rank.stream;
  }
  // No process is responsive. Choose any, since it may yet wake up.
  if (!launchers_.empty()) return launchers_.begin()->first;
  if (!ranks_by_stream_.empty()) return ranks_by_stream_.begin()->first;
  return std::nullopt;
}

}  // namespace gradsync::server
