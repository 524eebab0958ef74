#include "client/vote/rules/set_tally.h"

#include <algorithm>
#include <cstddef>
#include <functional>

#include "common/bitmap.h"

namespace gradsync::internal {
namespace {

using google::protobuf::RepeatedField;

// Combines two lists entry by entry. The shorter counts as having zeros.
template <typename Number, typename Combine>
void CombineEach(const RepeatedField<Number>& other, RepeatedField<Number>& numbers,
                 const Combine& combine) {
  if (numbers.size() < other.size()) numbers.Resize(other.size(), 0);
  for (int i = 0; i < other.size(); ++i) numbers[i] = combine(numbers[i], other[i]);
}

void AddArrivalOrder(const RepeatedField<std::uint32_t>& order, v1::SetTally& tally) {
  if (order.empty()) return;
  const int size = static_cast<int>(std::ranges::max(order)) + 1;
  tally.mutable_arrival_sums()->Resize(size, 0);
  tally.mutable_arrival_counts()->Resize(size, 0);
  for (int position = 0; position < order.size(); ++position) {
    const auto index = static_cast<int>(order[position]);
    tally.set_arrival_sums(index, static_cast<double>(position) / order.size());
    tally.set_arrival_counts(index, 1);
  }
}

void MergeActive(const v1::SetTally& later, v1::SetTally& tally) {
  if (tally.has_first_active()) {
    KeepBits(*tally.mutable_used_by_all(), later.used_by_all());
    KeepBits(*tally.mutable_frozen_on_all(), later.frozen_on_all());
    KeepBits(*tally.mutable_present_on_all(), later.present_on_all());
  } else {
    tally.set_first_active(later.first_active());
    tally.set_used_by_all(later.used_by_all());
    tally.set_frozen_on_all(later.frozen_on_all());
    tally.set_present_on_all(later.present_on_all());
  }
  AddBits(*tally.mutable_used_by_any(), later.used_by_any());
  AddBits(*tally.mutable_changed(), later.changed());
  AddBits(*tally.mutable_repeated(), later.repeated());
  AddBits(*tally.mutable_sparse(), later.sparse());
  CombineEach(later.arrival_sums(), *tally.mutable_arrival_sums(), std::plus());
  CombineEach(later.arrival_counts(), *tally.mutable_arrival_counts(), std::plus());
  CombineEach(later.progress(), *tally.mutable_progress(), std::ranges::max);
}

void MergeKeepers(const v1::SetTally& later, std::uint32_t first_later, v1::SetTally& tally) {
  ForEachBit(Without(tally.withheld_by_all(), later.withheld_by_all()), [&](std::size_t index) {
    const auto keeper = later.keepers().find(index);
    (*tally.mutable_keepers())[index] =
        keeper == later.keepers().end() ? first_later : keeper->second;
  });
  KeepBits(*tally.mutable_withheld_by_all(), later.withheld_by_all());
}

}  // namespace

v1::SetTally TallyOf(const v1::SetReport& report, std::uint32_t member) {
  v1::SetTally tally;
  tally.set_set(report.set());
  tally.set_first_reporter(member);
  tally.set_used(report.used());
  tally.set_late(report.late());
  tally.set_stale(Without(report.late(), report.withheld()));
  tally.set_dense(report.dense());
  tally.set_withheld_by_all(report.withheld());
  tally.set_applied_bypassed(report.applied_bypassed());
  tally.set_shares_memory(report.route().shared_memory() && !report.route().gloo());
  tally.set_new_parameters(report.has_parameters() ? 1 : 0);
  tally.set_new_buffers(report.has_buffers() ? 1 : 0);
  for (const v1::SparseGradient& gradient : report.sparse()) {
    v1::MemberRows& rows = *tally.add_rows();
    rows.set_member(member);
    *rows.mutable_gradient() = gradient;
    if (!report.skipped()) SetBit(*tally.mutable_sparse(), gradient.parameter());
  }
  if (report.skipped()) {
    tally.set_uncounted(report.leave_divisor() ? 1 : 0);
    return tally;
  }
  tally.set_first_active(member);
  tally.set_used_by_any(report.used());
  tally.set_used_by_all(report.used());
  tally.set_frozen_on_all(report.frozen());
  tally.set_present_on_all(report.used());
  AddBits(*tally.mutable_present_on_all(), report.frozen());
  tally.set_changed(tally.stale());
  tally.set_repeated(report.repeated());
  *tally.mutable_progress() = report.progress();
  AddArrivalOrder(report.arrival_order(), tally);
  return tally;
}

void MergeTally(const v1::SetTally& later, std::uint32_t first_later, v1::SetTally& tally) {
  AddBits(*tally.mutable_used(), later.used());
  AddBits(*tally.mutable_late(), later.late());
  AddBits(*tally.mutable_stale(), later.stale());
  AddBits(*tally.mutable_dense(), later.dense());
  tally.mutable_rows()->MergeFrom(later.rows());
  tally.set_uncounted(tally.uncounted() + later.uncounted());
  tally.set_applied_bypassed(tally.applied_bypassed() || later.applied_bypassed());
  tally.set_new_parameters(tally.new_parameters() + later.new_parameters());
  tally.set_new_buffers(tally.new_buffers() + later.new_buffers());
  MergeKeepers(later, first_later, tally);
  if (later.has_first_active()) MergeActive(later, tally);
}

// A member that follows withholds nothing.
void AppendFollowers(std::uint32_t first_later, v1::SetTally& tally) {
  MergeKeepers({}, first_later, tally);
}

void PrependFollowers(v1::SetTally& tally) {
  tally.clear_withheld_by_all();
  tally.clear_keepers();
}

}  // namespace gradsync::internal
