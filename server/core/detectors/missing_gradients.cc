#include "server/core/detectors/missing_gradients.h"

#include <algorithm>
#include <cstddef>
#include <utility>

#include "common/bitmap.h"
#include "server/core/bitmaps.h"

namespace gradsync::server {

void MissingGradients::Record(std::span<const v1::SetReport* const> reports,
                              const std::string& differentiable, const std::string& used) {
  std::string missed_by_any;
  std::string missed;
  for (std::size_t member = 0; member < reports.size(); ++member) {
    if (reports[member] == nullptr || reports[member]->skipped()) continue;
    missed = differentiable;
    RemoveBits(missed, reports[member]->used());
    RemoveBits(missed, reports[member]->frozen());
    if (!AnyBit(missed)) continue;
    AddBits(ever_missed_[member], missed);
    AddBits(missed_by_any, missed);
  }
  for (std::size_t index = 0; index < counts_.size(); ++index) {
    counts_[index].ever_used |= TestBit(used, index);
    if (!TestBit(missed_by_any, index)) continue;
    ++counts_[index].missed;
    if (!TestBit(used, index)) ++counts_[index].unused;
  }
}

void MissingGradients::Redeclare(const v1::Parameters& before, const v1::Parameters& after) {
  MissingGradients kept(after.specs_size(), ever_missed_.size());
  int old_index = 0;
  for (int index = 0; index < after.specs_size(); ++index) {
    const std::string& name = after.specs(index).name();
    while (old_index < before.specs_size() && before.specs(old_index).name() < name) ++old_index;
    if (old_index == before.specs_size() || before.specs(old_index).name() != name) continue;
    kept.counts_[index] = counts_[old_index];
    if (counts_[old_index].missed == 0) continue;
    for (std::size_t member = 0; member < ever_missed_.size(); ++member) {
      if (TestBit(ever_missed_[member], old_index)) SetBit(kept.ever_missed_[member], index);
    }
  }
  *this = std::move(kept);
}

void MissingGradients::Describe(const v1::Parameters& parameters,
                                std::span<const std::uint32_t> ranks, v1::SetStatus& status) const {
  for (int index = 0; index < parameters.specs_size(); ++index) {
    const Counts& counts = counts_[index];
    if (counts.missed == 0) continue;
    v1::MissingGradient& missing = *status.add_missing_gradients();
    missing.set_parameter(parameters.specs(index).name());
    missing.set_steps(counts.missed);
    missing.set_steps_unused(counts.unused);
    missing.set_never_used(!counts.ever_used);
    for (std::size_t member = 0; member < ranks.size(); ++member) {
      if (TestBit(ever_missed_[member], index)) missing.add_ranks(ranks[member]);
    }
    std::sort(missing.mutable_ranks()->begin(), missing.mutable_ranks()->end());
  }
}

}  // namespace gradsync::server
