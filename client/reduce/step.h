// The end of a backward: one report and one verdict for each group that the backward reached.
#ifndef GRADSYNC_CLIENT_REDUCE_STEP_H_
#define GRADSYNC_CLIENT_REDUCE_STEP_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/reduce/reducer.h"

namespace gradsync::internal {

// One parameter set's part in a step.
struct Participant {
  std::shared_ptr<Reducer> reducer;
  Role role = Role::kStep;
  Stream stream = nullptr;
  bool leave_divisor = false;  // With Role::kSkip: average over the other ranks alone.
};

// Takes reducers through a step. An object stands for one group's share of the step.
//
// A failure after the verdict stops the job, because the other members count on this rank's
// transfers. An error from a communication hook is returned, and does not stop the job.
class Step {
 public:
  // Called with a participant's position, after its verdict and before any of its gradients is
  // written. It must give the reducer memory for results that have none yet. May be empty.
  using Prepare = std::function<absl::Status(std::size_t position)>;

  // Launches the buckets that go before the participants' reports on the script's process groups.
  // Take() begins with this. A caller does it first if it has calls of its own to make there. An
  // error abandons the backward.
  static absl::Status LaunchOrdered(std::span<const Participant> participants);

  // Reports all participants before it waits for anything, and then finishes them one by one, in an
  // order that all ranks share. Fails with OUT_OF_RANGE, and writes nothing in that group, if a
  // rank that is out of data refuses uneven inputs.
  static absl::Status Take(std::span<const Participant> participants, const Prepare& prepare);

  // For a rank that is out of data: contributes zeros to the step that the other members took, as
  // `answer` describes it. `reducers` are all of this rank's in `group`. Fails as Take() does.
  static absl::Status Follow(GroupClient& group, std::span<const std::shared_ptr<Reducer>> reducers,
                             const v1::Answer& answer, Stream stream);

 private:
  Step(GroupClient& group, std::span<const Participant> participants)
      : group_(group), participants_(participants) {}

  // One Step for each group, in an order that all ranks share.
  static std::vector<Step> SplitByGroup(std::span<const Participant> participants);
  static absl::Status ReportAndComplete(std::span<const Participant> participants,
                                        const Prepare& prepare);
  // Has the hooks finish the step, for the participants that have taken one since `steps_before`.
  static absl::Status FinishHooks(std::span<const Participant> participants,
                                  std::span<const std::uint64_t> steps_before);

  [[nodiscard]] LaunchOrder& launch_order() const {
    return *participants_[positions_.front()].reducer->launch_order_;
  }
  absl::Status LaunchScheduled();
  void Report(const std::optional<v1::PhaseTimes>& times);
  absl::Status AwaitAndApply(const Prepare& prepare);
  absl::Status Apply(const v1::Answer& answer, const Prepare& prepare);
  absl::Status Discard(const v1::Uneven& uneven);
  // Returns OK as it is. Any other status fails the job, and the coordinator's finding is then
  // returned in its place, if one comes.
  [[nodiscard]] absl::Status StopJobOnError(const absl::Status& status) const;

  GroupClient& group_;
  std::span<const Participant> participants_;  // Of all groups.
  std::vector<std::size_t> positions_;         // Of this group's participants, ascending by id.
  std::uint64_t request_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_STEP_H_
