#include "server/core/detectors/replica_clusters.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <set>
#include <span>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/bitmap.h"
#include "common/module_names.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxClusters = 8;

// The fraction of a tensor's size by which two replicas may differ through rounding alone. That is
// far more than optimizers on different hardware accumulate, and for 16-bit types a few units in
// the last place.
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

// How far apart a parameter is in two fingerprints, as a fraction of its size. Two values that are
// both not finite count as equal.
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

std::string DescribeRates(const v1::Fingerprint& fingerprint) {
  constexpr int kMaxShown = 4;
  const auto& rates = fingerprint.learning_rates();
  if (rates.empty()) return "";
  return "; learning rate " +
         absl::StrJoin(rates.begin(), rates.begin() + std::min(rates.size(), kMaxShown), ", ");
}

}  // namespace

std::vector<int> ReplicaClusters::Differing(const v1::Fingerprint& a, const v1::Fingerprint& b,
                                            const v1::Parameters& parameters) const {
  std::vector<int> differing;
  for (int index = 0; index < parameters.specs_size(); ++index) {
    if (TestBit(compared_, index) &&
        Distance(a, b, index) > (exact_ ? 0 : Tolerance(parameters.specs(index).dtype()))) {
      differing.push_back(index);
    }
  }
  return differing;
}

void ReplicaClusters::Add(std::uint32_t rank, const v1::Fingerprint& fingerprint,
                          const v1::Parameters& parameters) {
  auto cluster = std::ranges::find_if(clusters_, [&](const Cluster& known) {
    return Differing(known.fingerprint, fingerprint, parameters).empty();
  });
  if (cluster == clusters_.end()) {
    if (clusters_.size() == kMaxClusters) {
      unclustered_.push_back(rank);
      return;
    }
    cluster = clusters_.insert(clusters_.end(), {fingerprint, {}});
  }
  cluster->ranks.insert(std::ranges::upper_bound(cluster->ranks, rank), rank);
  std::ranges::sort(clusters_, [](const Cluster& a, const Cluster& b) {
    return a.ranks.size() != b.ranks.size() ? a.ranks.size() > b.ranks.size() : a.ranks < b.ranks;
  });
}

std::string ReplicaClusters::DifferingParameters(const v1::Parameters& parameters) const {
  std::string bitmap;
  for (const Cluster& cluster : clusters_) {
    for (const int index :
         Differing(clusters_.front().fingerprint, cluster.fingerprint, parameters))
      SetBit(bitmap, index);
  }
  return bitmap;
}

ReplicaClusters ReplicaClusters::Only(std::string compared,
                                      const v1::Parameters& parameters) const {
  ReplicaClusters narrowed(std::move(compared), exact_);
  for (const auto& [fingerprint, ranks] : clusters_) {
    for (const std::uint32_t rank : ranks) narrowed.Add(rank, fingerprint, parameters);
  }
  return narrowed;
}

Ranks ReplicaClusters::OddRanks() const {
  Ranks odd = unclustered_;
  for (const Cluster& cluster : std::span(clusters_).subspan(1)) {
    odd.insert(odd.end(), cluster.ranks.begin(), cluster.ranks.end());
  }
  std::ranges::sort(odd);
  return odd;
}

bool ReplicaClusters::LearningRatesDiffer() const {
  const auto& reference = clusters_.front().fingerprint.learning_rates();
  return std::ranges::any_of(clusters_, [&](const Cluster& cluster) {
    const auto& rates = cluster.fingerprint.learning_rates();
    return rates.size() == reference.size() &&
           !std::equal(rates.begin(), rates.end(), reference.begin());
  });
}

void ReplicaClusters::Describe(const v1::Parameters& parameters, v1::Finding& finding) const {
  const Cluster& reference = clusters_.front();
  std::vector<std::string> all;
  for (const v1::TensorSpec& spec : parameters.specs()) all.push_back(spec.name());
  const ModuleNames modules(all);
  AddEvidence(reference.ranks, "taken as the reference" + DescribeRates(reference.fingerprint),
              finding);
  std::set<std::string> drifted;
  for (const Cluster& cluster : std::span(clusters_).subspan(1)) {
    const auto distance = [&](int index) {
      return Distance(reference.fingerprint, cluster.fingerprint, index);
    };
    const std::vector<int> differing =
        Differing(reference.fingerprint, cluster.fingerprint, parameters);
    std::vector<std::string> names;
    names.reserve(differing.size());
    for (const int index : differing) names.push_back(all[index]);
    drifted.insert(names.begin(), names.end());
    const int worst = std::ranges::max(differing, {}, distance);
    AddEvidence(cluster.ranks,
                absl::StrFormat("%d of %s differ, %s the most (by %.2g%%)%s\n%s", names.size(),
                                Count(all.size(), "parameter"), Printable(all[worst]),
                                100 * distance(worst), DescribeRates(cluster.fingerprint),
                                modules.List(names)),
                finding);
  }
  Ranks unclustered = unclustered_;
  std::ranges::sort(unclustered);
  if (!unclustered.empty()) AddEvidence(unclustered, "differ from all of those", finding);
  for (const std::string& name : drifted) finding.add_parameters(name);
}

}  // namespace gradsync::server
