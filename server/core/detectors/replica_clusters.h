// Sorts the ranks of a group into clusters whose parameters are equal, going by their fingerprints.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CLUSTERS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CLUSTERS_H_

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "gradsync/v1/finding.pb.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/observation.pb.h"

namespace gradsync::server {

// Ranks whose parameters are equal but for rounding form a cluster. Only a few clusters are kept,
// with one fingerprint each, however many ranks there are.
class ReplicaClusters {
 public:
  // `compared` is a bitmap of the parameters to compare. All others are ignored.
  // With `exact`, even a difference as small as rounding counts.
  explicit ReplicaClusters(std::string compared, bool exact = false)
      : compared_(std::move(compared)), exact_(exact) {}

  // `fingerprint` must have one entry for each of `parameters`.
  void Add(std::uint32_t rank, const v1::Fingerprint& fingerprint,
           const v1::Parameters& parameters);

  bool differ() const { return clusters_.size() > 1; }
  // A bitmap of the compared parameters in which some cluster differs from the largest.
  std::string DifferingParameters(const v1::Parameters& parameters) const;
  // The clusters that result if only `compared`, a subset of the present bitmap, is compared. Ranks
  // that fitted no cluster are left out.
  ReplicaClusters Only(std::string compared, const v1::Parameters& parameters) const;

  // The methods below require differ(). The largest cluster is the reference, and all other ranks
  // are odd.
  const std::vector<std::uint32_t>& reference() const { return clusters_.front().ranks; }
  std::vector<std::uint32_t> OddRanks() const;
  bool LearningRatesDiffer() const;
  // Adds each cluster to the evidence of `finding`, and names the parameters that differ.
  void Describe(const v1::Parameters& parameters, v1::Finding& finding) const;

 private:
  struct Cluster {
    v1::Fingerprint fingerprint;
    std::vector<std::uint32_t> ranks;  // Ascending.
  };

  // The indices of the compared parameters that differ by more than rounding.
  std::vector<int> Differing(const v1::Fingerprint& a, const v1::Fingerprint& b,
                             const v1::Parameters& parameters) const;

  std::string compared_;
  bool exact_;
  // The largest comes first. Ties go to the cluster with the lowest rank.
  std::vector<Cluster> clusters_;
  std::vector<std::uint32_t> unclustered_;  // Ranks that fit none of the clusters that are kept.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_REPLICA_CLUSTERS_H_
