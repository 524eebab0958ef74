#include "common/resumed_set.h"

namespace gradsync {

v1::ResumedSet NewResumedSet(const v1::Register& registration, const v1::Registered& registered) {
  v1::ResumedSet set;
  set.set_set(registered.set());
  *set.mutable_declaration() = registration;
  *set.mutable_declaration()->mutable_parameters() = registered.parameters();
  *set.mutable_plan() = registered.plan();
  return set;
}

void AdvanceResumedSet(const v1::Operation& operation, const v1::SetVerdict& verdict,
                       v1::ResumedSet& set) {
  set.set_steps(verdict.step() + 1);
  if (operation.has_follow()) set.set_followed(true);
  if (verdict.has_redeclared()) {
    *set.mutable_declaration()->mutable_parameters() = verdict.redeclared().parameters();
    *set.mutable_plan() = verdict.redeclared().plan();
  }
  if (verdict.has_next_plan()) *set.mutable_plan() = verdict.next_plan();
  for (const v1::SetReport& report : operation.step().reports()) {
    if (report.set() == verdict.set() && report.has_buffers()) {
      *set.mutable_declaration()->mutable_buffers() = report.buffers();
    }
  }
}

}  // namespace gradsync
