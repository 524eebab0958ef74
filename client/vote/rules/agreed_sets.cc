#include "client/vote/rules/agreed_sets.h"

#include <algorithm>
#include <utility>

#include "client/vote/rules/claims.h"
#include "common/as_span.h"
#include "common/bitmap.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/tensors.h"
#include "common/validation.h"

namespace gradsync::internal {
namespace {

absl::Status Require(bool holds, const char* otherwise) {
  return holds ? absl::OkStatus() : absl::InvalidArgumentError(otherwise);
}

absl::Status CheckRegistered(const v1::Registered& registered, const v1::Parameters& own) {
  GRADSYNC_RETURN_IF_ERROR(ValidateParameters(registered.parameters()));
  GRADSYNC_RETURN_IF_ERROR(ValidatePlan(registered.plan(), registered.parameters().specs()));
  return Require(HashOf(registered.parameters()) == HashOf(own), "it declares another model");
}

absl::Status CheckExchange(const v1::SparseExchange& exchange, const Specs& specs,
                           std::uint32_t group_size) {
  const auto index = static_cast<int>(exchange.parameter());
  return Require(index >= 0 && index < specs.size() &&
                     exchange.sparse_dims() <= AsSpan(specs[index].shape().sizes()).size() &&
                     AsSpan(exchange.rows()).size() == group_size &&
                     std::ranges::max(exchange.rows()) <= kMaxElements,
                 "a sparse exchange is out of range");
}

const v1::SetReport& ReportAt(const v1::Operation& operation, int position) {
  return operation.has_step() ? operation.step().reports(position)
                              : v1::SetReport::default_instance();
}

}  // namespace

absl::Status AgreedSets::Check(const v1::Operation& operation, const v1::Answer& answer) const {
  if (IsStepOrFollow(operation)) return CheckStep(operation, answer);
  if (operation.has_register_set()) {
    GRADSYNC_RETURN_IF_ERROR(
        Require(answer.registered().set() == last_set_ + 1, "it has not the next set's id"));
    return CheckRegistered(answer.registered(), operation.register_set().parameters());
  }
  if (operation.has_exchange()) {
    std::uint64_t members = 0;
    for (const v1::Run& run : answer.exchanged().runs()) members += run.members();
    return Require(members == group_size_, "it has the wrong number of values");
  }
  const bool gathers = operation.collective().kind() == v1::COLLECTIVE_KIND_GATHER;
  for (const v1::Shape& shape : answer.matched().shapes()) {
    GRADSYNC_RETURN_IF_ERROR(ValidateTensor(v1::DATA_TYPE_UINT8, shape));
  }
  return Require(answer.has_matched() &&
                     std::cmp_equal(answer.matched().shapes_size(), gathers ? group_size_ : 0),
                 "it does not fit a collective");
}

absl::Status AgreedSets::CheckStep(const v1::Operation& operation, const v1::Answer& answer) const {
  const auto is_member = [&](std::uint32_t member) { return member < group_size_; };
  if (answer.has_all_joined()) {
    return Require(operation.has_follow() && is_member(answer.all_joined().last_member()),
                   "it wrongly says that all have joined");
  }
  if (answer.has_uneven()) {
    return Require(std::ranges::all_of(answer.uneven().joined_members(), is_member),
                   "a joined member is out of range");
  }
  const auto& verdicts = answer.verdict().sets();
  GRADSYNC_RETURN_IF_ERROR(
      Require(operation.has_step() ? std::ranges::equal(verdicts, operation.step().reports(), {},
                                                        &v1::SetVerdict::set, &v1::SetReport::set)
                                   : !verdicts.empty(),
              "it is not about this step's parameter sets"));
  for (int i = 0; i < verdicts.size(); ++i) {
    GRADSYNC_RETURN_IF_ERROR(Require(i == 0 || verdicts[i - 1].set() < verdicts[i].set(),
                                     "its parameter sets are not ascending"));
    // A member that follows may have dropped the model. The caller reports that.
    const auto set = sets_.find(verdicts[i].set());
    if (set == sets_.end()) continue;
    GRADSYNC_RETURN_IF_ERROR(CheckVerdict(verdicts[i], ReportAt(operation, i), set->second));
  }
  return absl::OkStatus();
}

absl::Status AgreedSets::CheckVerdict(const v1::SetVerdict& verdict, const v1::SetReport& report,
                                      const Set& set) const {
  const bool is_new = verdict.has_redeclared();
  const v1::Parameters& parameters =
      report.has_parameters() ? report.parameters() : set.state.declaration().parameters();
  GRADSYNC_RETURN_IF_ERROR(is_new ? CheckRegistered(verdict.redeclared(), parameters)
                                  : Require(!report.has_parameters(), "it ignores a new model"));
  const v1::Plan& plan = is_new ? verdict.redeclared().plan() : set.state.plan();
  GRADSYNC_RETURN_IF_ERROR(
      ValidateDistinct("its list of buckets", AsSpan(verdict.buckets()), plan.buckets_size()));
  if (verdict.has_next_plan()) {
    GRADSYNC_RETURN_IF_ERROR(ValidatePlan(verdict.next_plan(), parameters.specs()));
  }
  for (const v1::SparseExchange& exchange : verdict.sparse()) {
    GRADSYNC_RETURN_IF_ERROR(CheckExchange(exchange, parameters.specs(), group_size_));
  }
  GRADSYNC_RETURN_IF_ERROR(Require(
      IsSubset(verdict.used(), is_new ? DifferentiableBitmap(parameters) : set.differentiable) &&
          IsSubset(verdict.late(), verdict.used()),
      "it names a parameter that cannot have a gradient"));
  return Require(verdict.divisor() > 0 && verdict.buffer_root() < group_size_,
                 "its divisor or its root is out of range");
}

absl::Status AgreedSets::Adopt(const v1::Operation& operation, const v1::Answer& answer) {
  GRADSYNC_RETURN_IF_ERROR(Check(operation, answer));
  const auto declare = [](const v1::Registered& registered, Set& set) {
    *set.state.mutable_declaration()->mutable_parameters() = registered.parameters();
    *set.state.mutable_plan() = registered.plan();
    set.differentiable = DifferentiableBitmap(registered.parameters());
  };
  if (operation.has_register_set()) {
    Set& set = sets_[++last_set_];
    set.state.set_set(last_set_);
    *set.state.mutable_declaration() = operation.register_set();
    declare(answer.registered(), set);
  }
  for (int i = 0; IsStepOrFollow(operation) && i < answer.verdict().sets_size(); ++i) {
    const v1::SetVerdict& verdict = answer.verdict().sets(i);
    const auto found = sets_.find(verdict.set());
    if (found == sets_.end()) continue;
    v1::ResumedSet& state = found->second.state;
    state.set_steps(verdict.step() + 1);
    if (operation.has_follow()) state.set_followed(true);
    if (verdict.has_redeclared()) declare(verdict.redeclared(), found->second);
    if (verdict.has_next_plan()) *state.mutable_plan() = verdict.next_plan();
    if (const v1::SetReport& report = ReportAt(operation, i); report.has_buffers()) {
      *state.mutable_declaration()->mutable_buffers() = report.buffers();
    }
  }
  return absl::OkStatus();
}

void AgreedSets::Describe(v1::ResumedGroup& resumed) const {
  for (const auto& [id, set] : sets_) *resumed.add_sets() = set.state;
  resumed.set_last_set(last_set_);
}

}  // namespace gradsync::internal
