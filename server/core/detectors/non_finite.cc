#include "server/core/detectors/non_finite.h"

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/rank_set.h"
#include "server/core/detectors/evidence.h"

namespace gradsync::server {
namespace {

constexpr Duration kGathering = std::chrono::milliseconds(300);
constexpr int kMaxNamesShown = 4;

std::string DescribeParameters(const v1::NonFinite& seen) {
  const int shown = std::min(seen.parameters_size(), kMaxNamesShown);
  std::string text =
      Printable(absl::StrJoin(seen.parameters().begin(), seen.parameters().begin() + shown, ", "));
  if (std::cmp_greater(seen.parameter_count(), shown)) {
    absl::StrAppend(&text, " and ", seen.parameter_count() - shown, " more");
  }
  return text;
}

}  // namespace

void NonFiniteDetector::Add(std::uint32_t rank, const Group& group, const v1::NonFinite& seen,
                            Time now) {
  const Model model{&group, seen.model()};
  const bool follows = spread_ && spread_->first == model && seen.step() <= spread_->second + 1;
  if (!outbreak_ && !follows) {
    outbreak_ = {model, seen.step(), now, {}};
    spread_ = {model, seen.step()};
  }
  if (follows) spread_->second = std::max(spread_->second, seen.step());
  if (!outbreak_ || outbreak_->model != model || seen.step() > outbreak_->step) return;
  if (seen.step() < outbreak_->step) outbreak_ = {model, seen.step(), outbreak_->since, {}};
  outbreak_->by_rank[rank] = seen;
}

std::optional<Report> NonFiniteDetector::Check(const Roster& roster, Time now, bool wait) {
  if (!outbreak_ || (wait && now - outbreak_->since < kGathering)) return std::nullopt;
  const Outbreak outbreak = *std::move(outbreak_);
  outbreak_.reset();

  Ranks ranks;
  Tally seen;
  for (const auto& [rank, message] : outbreak.by_rank) {
    ranks.push_back(rank);
    seen.Add(rank, "before averaging, not finite in " + DescribeParameters(message));
  }
  const v1::NonFinite& first = outbreak.by_rank.begin()->second;
  const std::size_t members = outbreak.model.first->size();
  const bool everywhere = members > 1 && ranks.size() == members;
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_NON_FINITE, v1::SEVERITY_WARNING,
      absl::StrCat(everywhere ? "every rank" : NameRanks(ranks),
                   " had NaN or infinity in the gradient of ", Printable(first.parameters(0)),
                   ", in step ", outbreak.step, " of ", Quote(first.model()), "."),
      everywhere ? Ranks() : ranks, roster);
  std::set<std::string> listed;
  for (const auto& [rank, message] : outbreak.by_rank) {
    for (const std::string& name : message.parameters()) {
      if (listed.insert(name).second) finding.add_parameters(name);
    }
  }
  seen.AddTo(finding);
  if (first.overflowed_steps() > 0) {
    finding.set_advice(absl::StrCat("It has lasted for ", first.overflowed_steps(),
                                    " steps, so no loss scale will cure it. Look at the weights."));
  } else if (everywhere) {
    finding.set_advice(
        "The model is the likely cause, not one batch: too high a learning rate, or an unstable "
        "operation. Parameters are listed from the loss backwards.");
  } else {
    finding.set_advice(
        "That batch is the likely cause: look for a corrupt sample or label. Averaging has spread "
        "it to every rank, so skip the optimizer's step if the gradients' norm is not finite.");
  }
  return Report{std::move(finding), absl::StrCat(FormatRankSet(ranks), "/", first.parameters(0))};
}

}  // namespace gradsync::server
