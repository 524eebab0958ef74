#include "server/core/state/validation.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/tensors.h"
#include "common/text.h"
#include "common/validation.h"
#include "server/core/state/parameter_set.h"

namespace gradsync::server {
namespace {

absl::Status ValidateJob(std::uint32_t protocol_version, const v1::JobKey& job) {
  if (protocol_version != kProtocolVersion) {
    return absl::FailedPreconditionError(
        absl::StrCat("this coordinator speaks protocol version ", kProtocolVersion, ", not ",
                     protocol_version, "; use the same release of gradsync on both sides"));
  }
  if (job.name().empty()) return Malformed("the job has no name");
  if (job.world_size() == 0 || job.world_size() > kMaxWorldSize) {
    return Malformed("world size ", job.world_size(), " is not between 1 and ", kMaxWorldSize);
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the job's secret", job.secret()));
  return ValidateName("the job's name", job.name());
}

absl::Status ValidateProcess(const v1::Process& process, std::uint32_t world_size) {
  if (process.rank() >= world_size) {
    return Malformed("rank ", process.rank(), " is outside a world size of ", world_size);
  }
  return ValidateName("the host's name", process.host());
}

absl::Status ValidateCollective(const v1::Collective& collective, std::uint32_t group_size) {
  if (collective.kind() == v1::COLLECTIVE_KIND_UNSPECIFIED ||
      !v1::CollectiveKind_IsValid(collective.kind())) {
    return Malformed("collective kind ", collective.kind(), " is unknown");
  }
  if (!v1::Backend_IsValid(collective.backend())) {
    return Malformed("backend ", collective.backend(), " is unknown");
  }
  if (collective.root() >= group_size) {
    return Malformed("root ", collective.root(), " is outside a group of ", group_size);
  }
  if (collective.kind() == v1::COLLECTIVE_KIND_ALL_REDUCE && collective.reduction().empty()) {
    return Malformed("the all-reduce names no reduction");
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the reduction", collective.reduction()));
  if (collective.kind() == v1::COLLECTIVE_KIND_BARRIER) return absl::OkStatus();
  return ValidateTensor(collective.dtype(), collective.shape());
}

absl::Status ValidateFrameworkCollective(const v1::FrameworkCollective& collective,
                                         std::uint32_t group_size) {
  for (const std::string* text :
       {&collective.description(), &collective.call_site(), &collective.signature(),
        &collective.dtype(), &collective.advice()}) {
    GRADSYNC_RETURN_IF_ERROR(ValidateName("a text of the collective", *text));
  }
  for (const std::size_t counts : {collective.sends_size(), collective.receives_size()}) {
    if (counts > 1 && counts != group_size) {
      return Malformed("the collective has ", counts, " counts for a group of ", group_size);
    }
  }
  return ValidateTensor(v1::DATA_TYPE_UINT8, collective.common_shape());
}

absl::Status ValidateRegister(const v1::Register& registration) {
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the set's name", registration.name()));
  GRADSYNC_RETURN_IF_ERROR(ValidateParameters(registration.parameters()));
  return ValidateSpecs("buffer", registration.buffers().specs());
}

absl::Status ValidateStep(const v1::Step& step) {
  if (step.reports().empty()) return Malformed("the step has no report");
  for (const v1::SetReport& report : step.reports()) {
    if (report.bucket_ready_us_size() > kMaxParameters) {
      return Malformed("bucket_ready_us has more entries than a set can have buckets");
    }
  }
  for (int i = 1; i < step.reports_size(); ++i) {
    if (step.reports(i - 1).set() >= step.reports(i).set()) {
      return Malformed("the step's reports are not ascending by set");
    }
  }
  return absl::OkStatus();
}

absl::Status ValidateBitmap(const char* what, const std::string& bitmap, std::size_t count) {
  bool too_long = bitmap.size() > (count + 7) / 8;
  for (std::size_t index = count; index % 8 != 0; ++index) too_long |= TestBit(bitmap, index);
  if (!too_long) return absl::OkStatus();
  return Malformed("bitmap `", what, "` is longer than the set's ", Count(count, "parameter"));
}

absl::Status ValidateGradientBitmap(const char* what, const std::string& bitmap, const Specs& specs,
                                    const std::string& differentiable) {
  GRADSYNC_RETURN_IF_ERROR(ValidateBitmap(what, bitmap, specs.size()));
  if (IsSubset(bitmap, differentiable)) return absl::OkStatus();
  int index = 0;
  while (!TestBit(bitmap, index) || TestBit(differentiable, index)) ++index;
  return Malformed("bitmap `", what, "` names ", Quote(specs[index].name()),
                   ", whose dtype cannot have a gradient");
}

absl::Status ValidateSparse(const v1::SetReport& report, const Specs& specs) {
  std::int64_t previous = -1;
  for (const v1::SparseGradient& sparse : report.sparse()) {
    const std::int64_t index = sparse.parameter();
    if (index >= specs.size()) return Malformed("sparse gradient ", index, " is outside the set");
    if (index <= previous) return Malformed("the sparse gradients are not ascending");
    previous = index;
    const v1::TensorSpec& spec = specs[static_cast<int>(index)];
    const auto refuse = [&](const char* reason) {
      return Malformed("the sparse gradient of ", Quote(spec.name()), " ", reason);
    };
    if (!IsDifferentiable(ToDType(spec.dtype()))) return refuse("has a dtype without gradients");
    if (TestBit(report.dense(), index)) return refuse("is also reported as dense");
    const std::span<const std::int64_t> sizes = AsSpan(spec.shape().sizes());
    if (sparse.sparse_dims() > sizes.size()) return refuse("has more sparse_dims than dimensions");
    std::uint64_t row_elements = 1;
    for (const std::int64_t size : sizes.subspan(sparse.sparse_dims())) {
      row_elements *= std::max<std::uint64_t>(size, 1);
    }
    if (sparse.rows() > kMaxElements / row_elements) return refuse("has too many rows");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Unexpected(const v1::AttachRequest& message, const char* sender) {
  const auto* field = v1::AttachRequest::descriptor()->FindFieldByNumber(message.kind_case());
  if (field == nullptr) return Malformed("the message has no known kind");
  return Malformed("`", field->name(), "` is not expected from an attached ", sender);
}

absl::Status ValidateHello(const v1::Hello& hello) {
  GRADSYNC_RETURN_IF_ERROR(ValidateJob(hello.protocol_version(), hello.job()));
  if (!hello.has_process()) return Malformed("the hello names no process");
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the vote's address", hello.vote_address()));
  return ValidateProcess(hello.process(), hello.job().world_size());
}

absl::Status ValidateLauncherHello(const v1::LauncherHello& hello) {
  GRADSYNC_RETURN_IF_ERROR(ValidateJob(hello.protocol_version(), hello.job()));
  std::vector<std::uint32_t> ranks;
  for (const v1::Process& process : hello.processes()) {
    GRADSYNC_RETURN_IF_ERROR(ValidateProcess(process, hello.job().world_size()));
    ranks.push_back(process.rank());
  }
  return ValidateDistinct("the launcher's list of ranks", ranks, hello.job().world_size());
}

absl::Status ValidateOpenGroup(const v1::OpenGroup& open, std::uint32_t sender,
                               std::uint32_t world_size) {
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the group's name", open.name()));
  GRADSYNC_RETURN_IF_ERROR(
      ValidateDistinct("the group's list of ranks", AsSpan(open.ranks()), world_size));
  if (!open.ranks().empty() && std::ranges::find(open.ranks(), sender) == open.ranks().end()) {
    return Malformed("rank ", sender, " is not a member of the group that it opens");
  }
  return absl::OkStatus();
}

absl::Status ValidateOperation(const v1::Operation& operation, std::uint32_t group_size) {
  switch (operation.kind_case()) {
    case v1::Operation::kRegisterSet:
      return ValidateRegister(operation.register_set());
    case v1::Operation::kStep:
      return ValidateStep(operation.step());
    case v1::Operation::kCollective:
      return ValidateCollective(operation.collective(), group_size);
    case v1::Operation::kFrameworkCollective:
      return ValidateFrameworkCollective(operation.framework_collective(), group_size);
    case v1::Operation::kFollow:
    case v1::Operation::kExchange:
      return absl::OkStatus();
    case v1::Operation::KIND_NOT_SET:
      break;
  }
  return Malformed("the operation has no known kind");
}

absl::Status ValidateResumedSet(const v1::ResumedSet& set) {
  GRADSYNC_RETURN_IF_ERROR(ValidateRegister(set.declaration()));
  return ValidatePlan(set.plan(), set.declaration().parameters().specs());
}

absl::Status ValidateResumedGroup(const v1::ResumedGroup& resumed, std::uint32_t group_size) {
  if (resumed.decided() > kMaxElements) return Malformed("`decided` is out of range");
  std::uint32_t previous = 0;
  for (const v1::ResumedSet& set : resumed.sets()) {
    if (set.set() <= previous || set.set() > resumed.last_set()) {
      return Malformed("the resumed sets are not ascending from 1 to `last_set`");
    }
    previous = set.set();
    GRADSYNC_RETURN_IF_ERROR(ValidateResumedSet(set));
  }
  for (const v1::Operation& operation : resumed.operations()) {
    GRADSYNC_RETURN_IF_ERROR(ValidateOperation(operation, group_size));
  }
  return absl::OkStatus();
}

absl::Status ValidateTransfer(const v1::PeerTransfer& transfer, std::uint32_t world_size) {
  if (transfer.peer() >= world_size) {
    return Malformed("peer ", transfer.peer(), " is outside a world size of ", world_size);
  }
  if (transfer.send() && !transfer.has_peer()) return Malformed("the send names no peer");
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the transfer's description", transfer.description()));
  return ValidateName("the transfer's call site", transfer.call_site());
}

absl::Status ValidateNonFinite(const v1::NonFinite& seen) {
  if (seen.parameters().empty()) return Malformed("`non_finite` names no parameter");
  for (const std::string& name : seen.parameters()) {
    GRADSYNC_RETURN_IF_ERROR(ValidateName("a parameter's name", name));
  }
  return ValidateName("the set's name", seen.model());
}

absl::Status ValidateNonFiniteUpdate(const v1::NonFiniteUpdate& update) {
  if (update.outcome() == v1::UPDATE_OUTCOME_UNSPECIFIED ||
      !v1::UpdateOutcome_IsValid(update.outcome())) {
    return Malformed("outcome ", update.outcome(), " is unknown");
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateName("a parameter's name", update.parameter()));
  return ValidateName("the set's name", update.model());
}

absl::Status ValidateWatchedModel(const v1::WatchedModel& model) {
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the model's name", model.name()));
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the framework's name", model.framework()));
  return ValidateSpecs("parameter", model.parameters().specs());
}

absl::Status ValidateBackwardRecord(const v1::BackwardRecord& record) {
  if (record.models_size() <= kMaxWatchedModels) return absl::OkStatus();
  return Malformed("a record names more than ", kMaxWatchedModels, " models");
}

absl::Status ValidateReplicaCheck(const v1::ReplicaCheck& check) {
  if (check.likeness() == v1::LIKENESS_UNSPECIFIED || !v1::Likeness_IsValid(check.likeness())) {
    return Malformed("likeness ", check.likeness(), " is unknown");
  }
  const auto fits = [count = check.parameters().specs_size()](const v1::Fingerprint& fingerprint) {
    return fingerprint.norms_size() == count && fingerprint.projections_size() == count;
  };
  if (!fits(check.values()) ||
      (check.likeness() != v1::LIKENESS_REPLICAS && !fits(check.gradients()))) {
    return Malformed("a fingerprint does not have one entry for each parameter");
  }
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the model's name", check.model()));
  GRADSYNC_RETURN_IF_ERROR(ValidateName("the call site", check.call_site()));
  return ValidateSpecs("parameter", check.parameters().specs());
}

absl::Status ValidateReport(const v1::SetReport& report, const ParameterSet& set) {
  if (report.progress_size() > set.parameters().specs_size() + 1) {
    return Malformed("`progress` has more entries than the set can have buckets");
  }
  if (!IsSubset(report.withheld(), report.late())) {
    return Malformed("bitmap `withheld` names a gradient that is not late");
  }
  if (report.has_parameters()) GRADSYNC_RETURN_IF_ERROR(ValidateParameters(report.parameters()));
  GRADSYNC_RETURN_IF_ERROR(ValidateSpecs("buffer", report.buffers().specs()));

  const Specs& specs = (report.has_parameters() ? report.parameters() : set.parameters()).specs();
  const std::string differentiable =
      report.has_parameters() ? DifferentiableBitmap(report.parameters()) : set.differentiable();
  GRADSYNC_RETURN_IF_ERROR(ValidateGradientBitmap("used", report.used(), specs, differentiable));
  GRADSYNC_RETURN_IF_ERROR(ValidateGradientBitmap("dense", report.dense(), specs, differentiable));
  GRADSYNC_RETURN_IF_ERROR(ValidateGradientBitmap("late", report.late(), specs, differentiable));
  GRADSYNC_RETURN_IF_ERROR(
      ValidateGradientBitmap("repeated", report.repeated(), specs, differentiable));
  GRADSYNC_RETURN_IF_ERROR(ValidateBitmap("frozen", report.frozen(), specs.size()));
  GRADSYNC_RETURN_IF_ERROR(
      ValidateDistinct("arrival_order", AsSpan(report.arrival_order()), specs.size()));
  return ValidateSparse(report, specs);
}

}  // namespace gradsync::server
