#include "server/core/detectors/replica_drift.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/module_names.h"
#include "common/rank_set.h"
#include "server/core/detectors/evidence.h"
#include "server/core/parameter_set.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxCamps = 8;
// A GPU's fingerprint comes a few steps after it was taken.
constexpr std::uint64_t kStepsAwaited = 20;

// The share of a tensor's norm by which rounding alone may move it: far above what the optimizers
// of unlike hardware add up to, and a few units in the last place for 16-bit types.
double Tolerance(v1::DataType dtype) {
  switch (dtype) {
    case v1::DATA_TYPE_BFLOAT16:
      return 2e-2;
    case v1::DATA_TYPE_FLOAT16:
    case v1::DATA_TYPE_COMPLEX32:
      return 4e-3;
    case v1::DATA_TYPE_FLOAT64:
    case v1::DATA_TYPE_COMPLEX128:
      return 1e-8;
    default:
      return 1e-4;
  }
}

// How far apart a parameter is in two fingerprints, as a share of its size.
double Distance(const v1::Fingerprint& a, const v1::Fingerprint& b, int index) {
  const auto size = [&](const v1::Fingerprint& of) {
    return std::max(of.norms(index), std::abs(of.projections(index)));
  };
  const auto finite = [&](const v1::Fingerprint& of) {
    return std::isfinite(of.norms(index)) && std::isfinite(of.projections(index));
  };
  if (!finite(a) || !finite(b)) return finite(a) == finite(b) ? 0 : 1;
  const double apart = std::max(std::abs(a.norms(index) - b.norms(index)),
                                std::abs(a.projections(index) - b.projections(index)));
  return apart == 0 ? 0 : apart / std::max(size(a), size(b));
}

std::vector<int> Differing(const v1::Fingerprint& a, const v1::Fingerprint& b,
                           const v1::Parameters& parameters) {
  std::vector<int> differing;
  for (int index = 0; index < parameters.specs_size(); ++index) {
    if (Distance(a, b, index) > Tolerance(parameters.specs(index).dtype())) {
      differing.push_back(index);
    }
  }
  return differing;
}

std::string DescribeRates(const v1::Fingerprint& fingerprint) {
  constexpr int kMaxShown = 4;
  const auto& rates = fingerprint.learning_rates();
  if (rates.empty()) return "";
  return "; learning rate " +
         absl::StrJoin(rates.begin(), rates.begin() + std::min(rates.size(), kMaxShown), ", ");
}

}  // namespace

void DriftDetector::Add(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                        std::uint32_t group_size, const ParameterSet& set, const Roster& roster,
                        std::vector<Report>& reports) {
  const int count = set.parameters().specs_size();
  if (fingerprint.norms_size() != count || fingerprint.projections_size() != count) return;
  if (!round_ || fingerprint.steps() > *round_) {
    EndRound(set, roster, reports);
    round_ = fingerprint.steps();
  } else if (fingerprint.steps() < *round_ || camps_.empty()) {
    return;
  }
  if (!heard_.insert(rank).second) return;

  auto camp = std::ranges::find_if(camps_, [&](const Camp& known) {
    return Differing(known.fingerprint, fingerprint, set.parameters()).empty();
  });
  if (camp == camps_.end()) {
    if (camps_.size() < kMaxCamps) camps_.push_back({fingerprint, {}});
    camp = camps_.end() - 1;
  }
  camp->ranks.push_back(rank);
  if (heard_.size() == group_size) EndRound(set, roster, reports);
}

void DriftDetector::OnStep(const ParameterSet& set, const Roster& roster,
                           std::vector<Report>& reports) {
  if (round_ && set.steps() > *round_ + kStepsAwaited) EndRound(set, roster, reports);
}

void DriftDetector::EndRound(const ParameterSet& set, const Roster& roster,
                             std::vector<Report>& reports) {
  for (Camp& camp : camps_) std::ranges::sort(camp.ranks);
  std::ranges::sort(camps_, [](const Camp& a, const Camp& b) {
    return a.ranks.size() != b.ranks.size() ? a.ranks.size() > b.ranks.size() : a.ranks < b.ranks;
  });
  if (camps_.size() > 1) {
    if (++rounds_differing_ == 2) reports.push_back(Drift(set, roster));
  } else if (heard_.size() > 1) {
    rounds_differing_ = 0;
    last_agreed_ = round_;
  }
  camps_.clear();
  heard_.clear();
}

Report DriftDetector::Drift(const ParameterSet& set, const Roster& roster) const {
  const v1::Parameters& parameters = set.parameters();
  const Camp& reference = camps_.front();
  Ranks odd;
  for (auto camp = camps_.begin() + 1; camp != camps_.end(); ++camp) {
    odd.insert(odd.end(), camp->ranks.begin(), camp->ranks.end());
  }
  std::ranges::sort(odd);
  // Optimizers that stand still while their rank follows part ways under stock DDP too.
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_REPLICA_DRIFT, set.followed() ? v1::SEVERITY_WARNING : v1::SEVERITY_STOP,
      absl::StrCat("the parameters of ", Quote(set.name()), " on ", NameRanks(odd),
                   " differ from those on ", NameRanks(reference.ranks), " after ",
                   Count(round_.value_or(0), "step"), ", as they did at the check before."),
      odd, roster);

  std::vector<std::string> all;
  for (const v1::TensorSpec& spec : parameters.specs()) all.push_back(spec.name());
  const ModuleNames modules(all);
  AddEvidence(reference.ranks, "taken as the reference" + DescribeRates(reference.fingerprint),
              finding);
  std::set<std::string> drifted;
  for (auto camp = camps_.begin() + 1; camp != camps_.end(); ++camp) {
    const auto distance = [&](int index) {
      return Distance(reference.fingerprint, camp->fingerprint, index);
    };
    const std::vector<int> differing =
        Differing(reference.fingerprint, camp->fingerprint, parameters);
    std::vector<std::string> names;
    names.reserve(differing.size());
    for (const int index : differing) names.push_back(all[index]);
    drifted.insert(names.begin(), names.end());
    const int worst = std::ranges::max(differing, {}, distance);
    AddEvidence(camp->ranks,
                absl::StrFormat("%d of %s differ, %s the most (by %.2g%%)%s\n%s", names.size(),
                                Count(all.size(), "parameter"), Printable(all[worst]),
                                100 * distance(worst), DescribeRates(camp->fingerprint),
                                modules.List(names)),
                finding);
  }
  for (const std::string& name : drifted) finding.add_parameters(name);
  if (last_agreed_) {
    AddEvidence({}, "they last agreed after " + Count(*last_agreed_, "step"), finding);
  }
  finding.set_advice(
      set.followed()
          ? "A rank that is out of data inside join() does not step its optimizer, so state such "
            "as momentum differs afterwards. Give every rank the same number of batches."
          : "The gradients were equal, so something else differs: a learning rate set from a "
            "rank's own loss, a step skipped or a checkpoint loaded on some ranks only. List "
            "parameters that are meant to differ in _ddp_params_and_buffers_to_ignore.");
  return {std::move(finding), "of " + set.name()};
}

}  // namespace gradsync::server
