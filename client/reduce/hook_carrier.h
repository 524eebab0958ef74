// Reduces buckets through the script's communication hook (DDP's `register_comm_hook`).
//
// A hook makes its own collectives, so every rank must call it for the same buckets in the same
// order, and on the same side of the step's report. A hook without state gets its buckets before
// the report, during backward where that is possible, and gets a bucket with a late gradient again
// after the verdict. A hook with state must see each bucket exactly once, so it gets all of them
// after the verdict.
#ifndef GRADSYNC_CLIENT_REDUCE_HOOK_CARRIER_H_
#define GRADSYNC_CLIENT_REDUCE_HOOK_CARRIER_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/reduce/bucket_carrier.h"
#include "client/reduce/hook_plan.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// The framework's side of a hook: it copies gradients into a tensor and calls the user's function.
// An error from any method fails only the current call into the client, not the job.
class CommHook {
 public:
  virtual ~CommHook() = default;

  // Calls the user's function with a bucket of the `parameters`' gradients, or of zeros. The
  // result replaces any earlier one for this `position`.
  virtual absl::Status Call(std::size_t position, bool is_last,
                            std::span<const std::uint32_t> parameters, bool is_zeros) = 0;

  // Whether the latest call may still start collectives, as a future's callbacks can on the CPU.
  virtual absl::StatusOr<bool> IsBusy() = 0;
  virtual absl::Status AwaitIdle() = 0;

  // Waits for the results of the first `bucket_count` positions. Keeps, times `scale`, those of the
  // parameters in the bitmap `used`, for the framework to store when the step has ended.
  virtual absl::Status Collect(std::size_t bucket_count, std::string_view used, double scale) = 0;

  virtual absl::StatusOr<ParameterOrders> Orders() = 0;

  // Whether the group is in a loop with uneven inputs. The same on all ranks.
  virtual absl::StatusOr<bool> IsInJoin() = 0;
};

class HookCarrier final : public BucketCarrier {
 public:
  // What Finish() needs to know of a step.
  struct DecidedStep {
    const v1::Parameters& parameters;  // As agreed by this step.
    const v1::SetVerdict& verdict;
    std::string_view results;  // Bitmap of the parameters that get a dense average.
    std::size_t launched;      // How many buckets were launched before the report.
    bool is_zeros;             // This rank contributes zeros.
    int member;
    int group_size;
    // An operation of the group that returns the first member's value to all.
    std::function<absl::StatusOr<std::string>(std::string)> share_first;
  };

  // `uses_own_group` says that the hook's collectives are in the parameter set's own group.
  HookCarrier(std::unique_ptr<CommHook> hook, HookSizing sizing, bool is_stateless,
              bool uses_own_group = true)
      : hook_(std::move(hook)),
        plan_(std::move(sizing)),
        is_stateless_(is_stateless),
        uses_own_group_(uses_own_group) {}

  [[nodiscard]] bool uses_own_group() const { return uses_own_group_; }

  [[nodiscard]] const v1::Plan& plan() const override { return plan_.plan(); }

  // False from NoteRedeclaration() until a Finish() has renumbered the plan.
  [[nodiscard]] bool has_current_plan() const { return !is_redeclared_; }

  // The parameters' indices may have changed. The next Finish() renumbers the plan.
  void NoteRedeclaration() { is_redeclared_ = true; }

  // Whether this step's buckets are launched before its report. The same on all ranks.
  absl::StatusOr<bool> PrecedesReport();

  // Makes CanOverlap() false for good. Call it when a gradient arrives twice, which would have its
  // bucket reduced twice in every step, or on a second CUDA stream, which a hook does not wait for.
  void StopOverlapping() { overlaps_ = false; }
  [[nodiscard]] bool overlaps() const { return overlaps_; }

  absl::StatusOr<bool> CanOverlap() override;
  absl::Status Launch(std::size_t position, const BucketSources& sources) override;
  absl::StatusOr<bool> IsBusy() override { return hook_->IsBusy(); }
  absl::Status AwaitIdle() override { return hook_->AwaitIdle(); }

  // Adds buckets for parameters that are used for the first time, launches the buckets that are
  // new, not yet launched or late, and has the hook collect all results. Fails with UNIMPLEMENTED
  // if the hook has state and a parameter in one of its buckets has been removed.
  absl::Status Finish(const DecidedStep& step);

 private:
  absl::Status UpdatePlan(const DecidedStep& step);

  const std::unique_ptr<CommHook> hook_;
  HookPlan plan_;
  const bool is_stateless_;
  const bool uses_own_group_;
  bool is_redeclared_ = true;
  bool overlaps_ = true;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_HOOK_CARRIER_H_
