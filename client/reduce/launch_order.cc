#include "client/reduce/launch_order.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

bool Contains(std::span<const std::uint32_t> ids, std::uint32_t id) {
  return std::ranges::find(ids, id) != ids.end();
}

}  // namespace

void LaunchOrder::Add(std::uint32_t id, const std::shared_ptr<OrderedSet>& set) {
  const auto lock = Lock();
  std::erase_if(sets_, [](const auto& entry) { return entry.second.expired(); });
  sets_[id] = set;
}

std::shared_ptr<OrderedSet> LaunchOrder::Find(std::uint32_t id) const {
  const auto found = sets_.find(id);
  return found == sets_.end() ? nullptr : found->second.lock();
}

bool LaunchOrder::NeedsOrder(std::uint32_t id) const {
  const auto set = Find(id);
  return set != nullptr && set->needs_order();
}

void LaunchOrder::BeginBackward(std::span<const std::uint32_t> expected) {
  const auto lock = Lock();
  for (const std::uint32_t id : expected) {
    if (!IsExpected(id) && NeedsOrder(id)) expected_.push_back(id);
  }
  if (is_open_.exchange(true)) return;
  std::vector<std::uint32_t> ids = history_.LikelySets();
  // A script that picks one of several models for each step cannot be predicted. But while nothing
  // else uses the group, the buckets of a single model are in order however members launch them.
  if (ids.empty() && expected_.size() == 1 && history_.is_plain()) ids = expected_;
  Schedule(ids);
}

void LaunchOrder::Schedule(std::span<const std::uint32_t> ids) {
  for (const std::uint32_t id : ids) {
    const auto set = Find(id);
    if (set == nullptr) continue;
    const BucketQueue& queue = set->queue();
    Progress after;
    for (std::size_t position = 0; position < queue.size(); ++position) {
      // The running maximum keeps each set's buckets in the order of its plan.
      after = queue.is_eager(position) ? std::max(after, history_.ReadyAt(id, position))
                                       : Progress{Progress::kEnd, Progress::kEnd};
      schedule_.push_back({id, position, after});
    }
  }
  std::ranges::sort(schedule_, std::greater(), [](const Entry& entry) {
    return std::tuple(entry.after, entry.set, entry.position);
  });
}

bool LaunchOrder::IsExpected(std::uint32_t id) const { return Contains(expected_, id); }

void LaunchOrder::Reach(std::uint32_t id) {
  const auto lock = Lock();
  // Members reach a set at different times, so this must not decide what precedes a collective.
  if (history_.is_plain() && !IsExpected(id)) expected_.push_back(id);
}

Progress LaunchOrder::CountGradient() {
  const auto lock = Lock();
  ++progress_.gradients;
  return {has_sent_or_received_ ? Progress::kEnd : progress_.collectives, progress_.gradients};
}

std::shared_ptr<OrderedSet> LaunchOrder::Next() {
  for (; !schedule_.empty(); schedule_.pop_back()) {
    const auto set = Find(schedule_.back().set);
    if (set == nullptr) continue;
    const BucketQueue& queue = set->queue();
    if (queue.has_next() && schedule_.back().position == queue.launched()) return set;
  }
  return nullptr;
}

absl::Status LaunchOrder::LaunchNext(OrderedSet& set) {
  GRADSYNC_ASSIGN_OR_RETURN(const bool can_be_scheduled, set.CanBeScheduled());
  if (can_be_scheduled) {
    GRADSYNC_RETURN_IF_ERROR(AwaitIdle());
    is_launching_ = true;
    const absl::Status status = set.LaunchNext();
    is_launching_ = false;
    GRADSYNC_RETURN_IF_ERROR(status);
    launches_.push_back(schedule_.back().set);
  }
  schedule_.pop_back();
  return absl::OkStatus();
}

std::shared_ptr<OrderedSet> LaunchOrder::Last() const {
  return launches_.empty() ? nullptr : Find(launches_.back());
}

absl::Status LaunchOrder::AwaitIdle() {
  const auto last = Last();
  return last == nullptr ? absl::OkStatus() : last->AwaitIdle();
}

absl::Status LaunchOrder::LaunchReady() {
  const auto lock = Lock();
  while (const auto set = Next()) {
    const Entry& next = schedule_.back();
    if (!set->is_next_ready() || next.after.collectives > progress_.collectives ||
        !IsExpected(next.set)) {
      break;
    }
    if (const auto last = Last()) {
      GRADSYNC_ASSIGN_OR_RETURN(const bool is_busy, last->IsBusy());
      if (is_busy) break;  // Waiting would hold backward up. The next arrival tries again.
    }
    GRADSYNC_RETURN_IF_ERROR(LaunchNext(*set));
  }
  return absl::OkStatus();
}

absl::Status LaunchOrder::LaunchDue() {
  const auto lock = Lock();
  if (!is_counting()) return absl::OkStatus();
  while (const auto set = Next()) {
    if (schedule_.back().after.collectives > progress_.collectives) break;
    if (IsExpected(schedule_.back().set)) {
      GRADSYNC_RETURN_IF_ERROR(LaunchNext(*set));
    } else {
      schedule_.pop_back();  // Next() then drops the set's later entries too.
    }
  }
  return AwaitIdle();
}

void LaunchOrder::CountCollective() {
  const auto lock = Lock();
  if (is_counting()) ++progress_.collectives;
}

void LaunchOrder::NoteSendOrReceive() {
  const auto lock = Lock();
  has_sent_or_received_ |= is_counting();
}

std::string LaunchOrder::DescribeLaunches() const {
  const auto lock = Lock();
  if (!is_counting()) return "";
  std::map<std::uint32_t, std::size_t> counts;
  for (const std::uint32_t id : launches_) ++counts[id];
  std::string text;
  for (const auto& [id, count] : counts) {
    absl::StrAppend(&text, text.empty() ? "" : " and ", Count(count, "bucket"), " of set ", id);
  }
  return text;
}

absl::Status LaunchOrder::LaunchRest(std::span<const std::uint32_t> stepping) {
  const auto lock = Lock();
  if (std::ranges::none_of(stepping, [&](auto id) { return NeedsOrder(id); })) {
    return absl::OkStatus();
  }
  BeginBackward(stepping);
  while (const auto set = Next()) {
    if (Contains(stepping, schedule_.back().set)) {
      GRADSYNC_RETURN_IF_ERROR(LaunchNext(*set));
    } else {
      schedule_.pop_back();
    }
  }
  has_ended_ = true;
  return AwaitIdle();
}

void LaunchOrder::Report(v1::Step& step) const {
  const auto lock = Lock();
  std::vector<std::uint32_t> ordered;
  for (const v1::SetReport& report : step.reports()) {
    if (NeedsOrder(report.set())) ordered.push_back(report.set());
  }
  const Progress end{has_sent_or_received_ ? Progress::kEnd : progress_.collectives,
                     Progress::kEnd};
  if (ordered.size() < 2 && end.collectives == 0) return;
  for (v1::SetReport& report : *step.mutable_reports()) {
    if (!Contains(ordered, report.set())) continue;
    const BucketQueue& queue = Find(report.set())->queue();
    for (std::size_t position = 0; position < queue.size(); ++position) {
      report.add_progress(queue.ReadyAt(position).value_or(end).Encode());
    }
    report.add_progress(end.Encode());
  }
  for (const std::uint32_t id : launches_) {
    if (ordered.size() > 1 && Contains(ordered, id)) step.add_launch_order(id);
  }
}

absl::Status LaunchOrder::Repeat(const v1::Answer& answer) {
  const auto lock = Lock();
  for (const std::uint32_t id : answer.launch_order()) {
    const auto set = Find(id);
    if (set == nullptr || !set->queue().has_next()) {
      return absl::InternalError("the other members launched a bucket that this one does not have");
    }
    GRADSYNC_RETURN_IF_ERROR(set->LaunchNext());
  }
  return absl::OkStatus();
}

void LaunchOrder::EndStep(const v1::Answer& answer) {
  const auto lock = Lock();
  std::vector<const v1::SetVerdict*> step;
  for (const v1::SetVerdict& verdict : answer.verdict().sets()) {
    if (NeedsOrder(verdict.set())) step.push_back(&verdict);
  }
  if (!step.empty()) history_.Learn(step);
  if (!step.empty() || answer.has_uneven()) Close();
}

void LaunchOrder::AbandonBackward(bool raised) {
  const auto lock = Lock();
  has_ended_ = false;
  was_interrupted_ |= raised && !expected_.empty();
  if (!was_interrupted_) Close();
}

void LaunchOrder::Close() {
  is_open_ = has_ended_ = was_interrupted_ = has_sent_or_received_ = false;
  expected_.clear();
  schedule_.clear();
  launches_.clear();
  progress_ = {};
}

}  // namespace gradsync::internal
