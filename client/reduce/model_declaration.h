// A parameter set's parameters and buffers: those that the members have agreed on, and this rank's
// changes since. A change stays local until the next step's report carries it to the coordinator.
#ifndef GRADSYNC_CLIENT_REDUCE_MODEL_DECLARATION_H_
#define GRADSYNC_CLIENT_REDUCE_MODEL_DECLARATION_H_

#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/tensor.h"
#include "gradsync/v1/model.pb.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::internal {

// Describes a model's parameters for the protocol. `tensors` are sorted by name and have their
// gradients' dtypes; their data is not read. `default_wire_dtype` applies if `averaging` has none.
absl::StatusOr<v1::Parameters> DescribeParameters(std::span<const NamedTensor> tensors,
                                                  Backend backend, v1::Averaging averaging,
                                                  std::optional<DType> default_wire_dtype);

class ModelDeclaration {
 public:
  [[nodiscard]] const v1::Parameters& agreed() const { return agreed_; }
  [[nodiscard]] Placement agreed_placement() const { return agreed_placement_; }

  // The changed parameters if there are any, and otherwise the agreed ones. The caller's indices
  // always refer to these.
  [[nodiscard]] const v1::Parameters& latest() const { return changed_ ? *changed_ : agreed_; }
  [[nodiscard]] Placement latest_placement() const {
    return changed_ ? changed_placement_ : agreed_placement_;
  }

  [[nodiscard]] bool has_changed_parameters() const { return changed_.has_value(); }
  [[nodiscard]] bool has_changed_buffers() const { return changed_buffers_.has_value(); }

  // The memory of the buffers, which the next step reads or overwrites.
  [[nodiscard]] std::span<const TensorView> buffers() const { return buffers_; }

  // Declaring the agreed parameters again withdraws an earlier change. Fails with UNIMPLEMENTED for
  // a move from one GPU to another.
  absl::Status DeclareParameters(v1::Parameters parameters, Placement placement);
  absl::Status DeclareBuffers(std::span<const NamedTensor> buffers);

  // Adds the changes, if there are any, to a step's report.
  void AddChanges(v1::SetReport& report) const;

  // The coordinator has found that all members declared alike.
  void AgreeOnParameters(v1::Parameters parameters, Placement placement);
  void AgreeOnBuffers();

 private:
  v1::Parameters agreed_;
  Placement agreed_placement_;
  std::optional<v1::Parameters> changed_;
  Placement changed_placement_;

  v1::Buffers agreed_buffers_;
  std::optional<v1::Buffers> changed_buffers_;
  std::vector<TensorView> buffers_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_REDUCE_MODEL_DECLARATION_H_
