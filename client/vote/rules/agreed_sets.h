// What one member knows of its group's parameter sets from the answers so far. Each answer is
// checked against that before the member acts on it, and a new coordinator is told of it.
#ifndef GRADSYNC_CLIENT_VOTE_RULES_AGREED_SETS_H_
#define GRADSYNC_CLIENT_VOTE_RULES_AGREED_SETS_H_

#include <cstdint>
#include <map>
#include <string>

#include "absl/status/status.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

class AgreedSets {
 public:
  explicit AgreedSets(std::uint32_t group_size) : group_size_(group_size) {}

  // Takes the answer to this member's `operation`. Returns INVALID_ARGUMENT, and changes nothing,
  // if the answer is of the wrong kind or has an index or a size that is out of range.
  absl::Status Adopt(const v1::Operation& operation, const v1::Answer& answer);

  void Release(std::uint32_t set) { sets_.erase(set); }

  // Fills in `resumed.sets` and `resumed.last_set`.
  void Describe(v1::ResumedGroup& resumed) const;

 private:
  struct Set {
    v1::ResumedSet state;
    std::string differentiable;  // The bitmap of the parameters whose dtype can have a gradient.
  };

  [[nodiscard]] absl::Status Check(const v1::Operation& operation, const v1::Answer& answer) const;
  [[nodiscard]] absl::Status CheckStep(const v1::Operation& operation,
                                       const v1::Answer& answer) const;
  // `report` is this member's, and is empty if the member follows the step.
  [[nodiscard]] absl::Status CheckVerdict(const v1::SetVerdict& verdict,
                                          const v1::SetReport& report, const Set& set) const;

  std::uint32_t group_size_;
  std::map<std::uint32_t, Set> sets_;
  std::uint32_t last_set_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_VOTE_RULES_AGREED_SETS_H_
