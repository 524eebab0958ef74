#include "client/control/journal.h"

#include <algorithm>
#include <utility>

#include "common/protocol.h"
#include "common/resumed_set.h"

namespace gradsync::internal {

void Journal::Record(v1::AttachRequest& message) {
  if (message.has_operation()) {
    v1::Operation& operation = *message.mutable_operation();
    Group& group = groups_[operation.group()];
    operation.set_request(++last_request_);
    operation.set_known(group.known);
    group.pending.push_back(operation);
    if (IsAnswered(operation)) awaited_[last_request_] = operation.group();
  } else if (message.has_peer_transfer()) {
    v1::PeerTransfer& transfer = *message.mutable_peer_transfer();
    const auto peer = transfer.has_peer() ? std::optional(transfer.peer()) : std::nullopt;
    v1::PeerTransfer& latest =
        transfers_[{transfer.group(), transfer.send(), peer, transfer.tag() % kTagClasses}];
    transfer.set_count(latest.count() + 1);
    latest = transfer;
  } else if (message.has_open_group()) {
    groups_[message.open_group().handle()].open = message.open_group();
  } else if (message.has_set_timeout()) {
    groups_[message.set_timeout().group()].open.set_timeout_ms(message.set_timeout().timeout_ms());
  } else if (message.has_release_set()) {
    groups_[message.release_set().group()].sets.erase(message.release_set().set());
  } else if (message.has_backward_record()) {
    steps_ = std::max(steps_, message.backward_record().steps());
  } else if (message.has_watched_model()) {
    watched_.push_back(message);
    if (watched_.size() > kMaxWatchedModels) watched_.pop_front();
  } else if (message.has_goodbye()) {
    goodbye_ = message;
  } else if (message.has_rank_exit() || message.has_transport_failure() ||
             message.has_device_claim() || message.has_non_finite_update() ||
             message.has_shutdown() || message.has_unreduced_update()) {
    repeated_.push_back(message);
  }
}

bool Journal::OnAnswer(const v1::Answer& answer) {
  const auto awaited = awaited_.extract(answer.request());
  if (!awaited) return false;
  Group& group = groups_[awaited.mapped()];
  // A group completes its operations in order, so the earlier ones that get no answer are complete
  // too.
  while (!group.pending.empty() && group.pending.front().request() < answer.request()) {
    group.pending.pop_front();
    ++group.known;
  }
  if (group.pending.empty()) return true;
  Apply(group.pending.front(), answer, group);
  group.answers.erase(group.answers.begin(), group.answers.lower_bound(answer.settled()));
  group.answers[group.known++] = answer;
  group.pending.pop_front();
  return true;
}

void Journal::Apply(const v1::Operation& operation, const v1::Answer& answer, Group& group) {
  if (answer.has_registered()) {
    group.last_set = answer.registered().set();
    group.sets[group.last_set] = NewResumedSet(operation.register_set(), answer.registered());
  }
  if (answer.has_verdict() && operation.has_step()) ++steps_;
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    const auto set = group.sets.find(verdict.set());
    if (set != group.sets.end()) AdvanceResumedSet(operation, verdict, set->second);
  }
}

std::vector<v1::AttachRequest> Journal::OnPong(const v1::Pong& pong) {
  std::vector<v1::AttachRequest> closes;
  for (const v1::GroupMark& mark : pong.marks()) {
    const auto found = groups_.find(mark.group());
    if (found == groups_.end()) continue;
    Group& group = found->second;
    while (group.known < mark.known() && !group.pending.empty() &&
           !IsAnswered(group.pending.front())) {
      group.pending.pop_front();
      ++group.known;
    }
    group.answers.erase(group.answers.begin(), group.answers.lower_bound(mark.settled()));
    if (!group.disused || !group.pending.empty() || mark.settled() < group.known) continue;
    groups_.erase(found);
    std::erase_if(transfers_,
                  [&](const auto& entry) { return entry.second.group() == mark.group(); });
    std::erase_if(repeated_, [&](const v1::AttachRequest& message) {
      return message.has_device_claim() && message.device_claim().group() == mark.group();
    });
    closes.emplace_back().mutable_close_group()->set_group(mark.group());
  }
  return closes;
}

bool Journal::IsMatched(std::uint32_t handle, std::uint64_t request) const {
  const auto found = groups_.find(handle);
  return found == groups_.end() || found->second.pending.empty() ||
         found->second.pending.front().request() > request;
}

std::chrono::milliseconds Journal::LongestTimeout() const {
  std::uint64_t longest = 0;
  for (const auto& [handle, group] : groups_) longest = std::max(longest, group.open.timeout_ms());
  return std::chrono::milliseconds(longest);
}

void Journal::AddMarks(v1::Heartbeat& heartbeat) const {
  if (!groups_.contains(heartbeat.wait().group())) heartbeat.clear_wait();
  for (const auto& [handle, group] : groups_) {
    v1::GroupMark& mark = *heartbeat.add_marks();
    mark.set_group(handle);
    mark.set_known(group.known);
  }
}

std::vector<v1::AttachRequest> Journal::Replay(v1::AttachRequest hello,
                                               std::vector<v1::AttachRequest> unsent) const {
  if (hello.has_hello()) {
    v1::Resume& resume = *hello.mutable_hello()->mutable_resume();
    for (const auto& [handle, group] : groups_) {
      v1::ResumedGroup& resumed = *resume.add_groups();
      *resumed.mutable_open() = group.open;
      resumed.set_known(group.known);
      resumed.mutable_answers()->insert(group.answers.begin(), group.answers.end());
      for (const auto& [id, set] : group.sets) *resumed.add_sets() = set;
      resumed.set_last_set(group.last_set);
      resumed.mutable_operations()->Add(group.pending.begin(), group.pending.end());
    }
    for (const auto& [key, transfer] : transfers_) *resume.add_transfers() = transfer;
    if (stop_) *resume.mutable_stop() = *stop_;
    resume.set_steps(steps_);
    resume.set_finished(goodbye_ && goodbye_->goodbye().error().empty());
  }
  std::vector<v1::AttachRequest> messages;
  messages.push_back(std::move(hello));
  messages.insert(messages.end(), repeated_.begin(), repeated_.end());
  messages.insert(messages.end(), watched_.begin(), watched_.end());
  for (v1::AttachRequest& message : unsent) {
    if (message.has_non_finite() || message.has_fingerprint() || message.has_data_parallel_use() ||
        message.has_replica_check() || message.has_batch_digest() || message.has_repeated_order()) {
      messages.push_back(std::move(message));
    }
  }
  if (goodbye_) messages.push_back(*goodbye_);
  return messages;
}

}  // namespace gradsync::internal
