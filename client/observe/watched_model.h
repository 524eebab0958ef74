// Reports on a model whose gradients gradsync does not move. watch.proto has the messages.
#ifndef GRADSYNC_CLIENT_OBSERVE_WATCHED_MODEL_H_
#define GRADSYNC_CLIENT_OBSERVE_WATCHED_MODEL_H_

#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "client/control/group_client.h"
#include "client/observe/non_finite_tracker.h"
#include "gradsync/v1/watch.pb.h"

namespace gradsync::internal {

// One thread at a time. A `group` argument is the group of the rank's like ranks.
class WatchedModel {
 public:
  // Sends `declaration`. The first member of `group` also adds the model to the run's summary.
  WatchedModel(const GroupClient& group, v1::WatchedModel declaration);

  [[nodiscard]] std::uint64_t id() const { return id_; }

  // Sets what the summary says was not watched. The text is for people.
  void SetUnwatched(std::string text);

  // Counts a step in the summary, and returns its record. The arguments are parameter indices.
  v1::ModelRecord AddStep(std::span<const std::uint32_t> used,
                          std::span<const std::uint32_t> frozen);

  // Reports that the rank's own gradients of `parameters` were not finite in `step`, unless that
  // step has been reported. Returns whether the weights may be spoiled as a result, which is not so
  // for a loss scaler's routine overflow.
  bool NoteNonFinite(const GroupClient& group, std::uint64_t step,
                     std::span<const std::string> parameters, bool loss_scaled,
                     bool may_have_spread);

  // Stops the job because a non-finite gradient has reached an optimizer, and returns that stop.
  // Fills in the group and the model of `update`.
  absl::Status StopForUpdate(const GroupClient& group, v1::NonFiniteUpdate update);

 private:
  std::shared_ptr<CoordinatorClient> coordinator_;
  std::uint64_t id_;
  std::string name_;
  std::string framework_;
  std::uint64_t summary_key_ = 0;
  BadStepRun bad_steps_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_WATCHED_MODEL_H_
