// What the steps of one group have shown about the script's backwards: which parameter sets the
// next backward is likely to step, and how far it will have come when each bucket is ready.
//
// The history is built from verdicts alone, so it is the same on all members.
#ifndef GRADSYNC_CLIENT_REDUCE_LAUNCH_HISTORY_H_
#define GRADSYNC_CLIENT_REDUCE_LAUNCH_HISTORY_H_

#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <span>
#include <vector>

#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// A point in a backward. `SetReport.progress` carries the encoded form, which sorts alike.
struct Progress {
  static constexpr std::uint32_t kEnd = std::numeric_limits<std::uint32_t>::max();

  static Progress Decode(std::uint64_t encoded) {
    return {static_cast<std::uint32_t>(encoded >> 32U), static_cast<std::uint32_t>(encoded)};
  }
  [[nodiscard]] std::uint64_t Encode() const {
    return (std::uint64_t{collectives} << 32U) | gradients;
  }
  auto operator<=>(const Progress&) const = default;

  // The script's collectives in the group so far. kEnd once it has sent or received there, because
  // members can differ in how often they do that.
  std::uint32_t collectives = 0;
  // The gradients that have arrived so far, in all parameter sets. kEnd stands for all of them.
  std::uint32_t gradients = 0;
};

// A loop may alternate between kinds of step, as a GAN's does. So the history keeps one pattern for
// each kind of previous step, and a step's kind is the list of its parameter sets.
class LaunchHistory {
 public:
  // `step` has the verdicts of the parameter sets that share the process group, ascending by id.
  void Learn(std::span<const v1::SetVerdict* const> step);

  // The parameter sets that were in every recent step which followed a step like the last one.
  [[nodiscard]] std::vector<std::uint32_t> LikelySets() const;

  // The latest point at which any member has had this bucket ready in those steps. For a bucket of
  // a new plan, the point at which backward ended.
  [[nodiscard]] Progress ReadyAt(std::uint32_t set, std::size_t position) const;

  // Whether no backward so far has made a call in the group, or stepped several parameter sets.
  [[nodiscard]] bool is_plain() const { return is_plain_; }

 private:
  // A maximum that forgets each value after one to two periods.
  class RecentMaximum {
   public:
    void Add(Progress value, bool begins_period);
    [[nodiscard]] Progress value() const;

   private:
    Progress this_period_;
    Progress last_period_;
  };

  struct SetPattern {
    std::uint64_t steps_in_a_row = 0;
    std::vector<RecentMaximum> buckets;
    RecentMaximum end;
  };

  struct Pattern {
    std::uint64_t steps = 0;
    std::map<std::uint32_t, SetPattern> sets;
  };

  using Kind = std::vector<std::uint32_t>;

  Pattern next_;  // The pattern that follows `last_kind_`. It is not in `others_` meanwhile.
  Kind last_kind_;
  std::map<Kind, Pattern> others_;
  bool is_plain_ = true;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_LAUNCH_HISTORY_H_
