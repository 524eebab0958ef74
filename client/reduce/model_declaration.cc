#include "client/reduce/model_declaration.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "client/reduce/tensors.h"
#include "common/averaging.h"
#include "common/protocol.h"
#include "common/status_macros.h"

namespace gradsync::internal {

absl::StatusOr<v1::Parameters> DescribeParameters(std::span<const NamedTensor> tensors,
                                                  Backend backend, v1::Averaging averaging,
                                                  std::optional<DType> default_wire_dtype) {
  if (std::ssize(tensors) > kMaxParameters) {
    return absl::InvalidArgumentError(absl::StrCat("the model has ", tensors.size(),
                                                   " parameters; the limit is ", kMaxParameters));
  }
  if (averaging.wire_dtype() == v1::DATA_TYPE_UNSPECIFIED && default_wire_dtype) {
    averaging.set_wire_dtype(static_cast<v1::DataType>(*default_wire_dtype));
  }
  if (averaging.wire_dtype() == v1::DATA_TYPE_FLOAT32 || !averaging.hook().empty()) {
    averaging.clear_wire_dtype();
  }
  // A float32 gradient cannot live in a bucket of a narrower type.
  if (averaging.wire_dtype() != v1::DATA_TYPE_UNSPECIFIED) averaging.set_in_place(false);
  v1::Parameters parameters;
  *parameters.mutable_averaging() = std::move(averaging);
  GRADSYNC_ASSIGN_OR_RETURN(*parameters.mutable_specs(), Describe(tensors));
  parameters.set_backend(static_cast<v1::Backend>(backend));
  return parameters;
}

absl::Status ModelDeclaration::DeclareParameters(v1::Parameters parameters, Placement placement) {
  // A device's ordinal is not part of the declaration. So the other members could not see this
  // move, and would not join in connecting a new transport.
  if (placement.backend == agreed_placement_.backend && placement != agreed_placement_) {
    return absl::UnimplementedError(
        absl::StrCat("the model moved from GPU ", agreed_placement_.device, " to GPU ",
                     placement.device, " after it was wrapped; move it first, or wrap it again"));
  }
  changed_.reset();
  if (placement != agreed_placement_ ||
      !SameAveraging(parameters.averaging(), agreed_.averaging()) ||
      !SameSpecs(parameters.specs(), agreed_.specs())) {
    changed_ = std::move(parameters);
    changed_placement_ = placement;
  }
  return absl::OkStatus();
}

absl::Status ModelDeclaration::DeclareBuffers(std::span<const NamedTensor> buffers) {
  GRADSYNC_ASSIGN_OR_RETURN(Specs specs, Describe(buffers));
  changed_buffers_.reset();
  if (!SameSpecs(specs, agreed_buffers_.specs())) {
    *changed_buffers_.emplace().mutable_specs() = std::move(specs);
  }
  buffers_ = ViewsOf(buffers);
  return absl::OkStatus();
}

void ModelDeclaration::AddChanges(v1::SetReport& report) const {
  if (changed_) *report.mutable_parameters() = *changed_;
  if (changed_buffers_) *report.mutable_buffers() = *changed_buffers_;
}

void ModelDeclaration::AgreeOnParameters(v1::Parameters parameters, Placement placement) {
  agreed_ = std::move(parameters);
  agreed_placement_ = placement;
  changed_.reset();
}

void ModelDeclaration::AgreeOnBuffers() {
  if (changed_buffers_) agreed_buffers_ = *std::move(changed_buffers_);
  changed_buffers_.reset();
}

}  // namespace gradsync::internal
