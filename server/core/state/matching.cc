#include "server/core/state/matching.h"

#include <algorithm>

#include "common/averaging.h"
#include "common/tensors.h"
#include "common/validation.h"

namespace gradsync::server {
namespace {

bool SameSpecs(const Specs& a, const Specs& b) {
  return &a == &b || std::ranges::equal(a, b, SameTensor);
}

bool SameDeclaration(const DeclaredModel& a, const DeclaredModel& b) {
  return a.parameters->backend() == b.parameters->backend() &&
         SameAveraging(a.parameters->averaging(), b.parameters->averaging()) &&
         SameSpecs(a.parameters->specs(), b.parameters->specs()) &&
         SameSpecs(a.buffers->specs(), b.buffers->specs());
}

}  // namespace

bool SameModel(const v1::Register& a, const v1::Register& b) {
  return SameDeclaration({&a.parameters(), &a.buffers()}, {&b.parameters(), &b.buffers()});
}

DeclaredModel ModelInStep(DeclaredModel agreed, const v1::SetReport* report) {
  if (report != nullptr && report->has_parameters()) agreed.parameters = &report->parameters();
  if (report != nullptr && report->has_buffers()) agreed.buffers = &report->buffers();
  return agreed;
}

bool DeclarationsAgree(DeclaredModel agreed, Reports reports) {
  const DeclaredModel first = ModelInStep(agreed, reports.front());
  return std::ranges::all_of(reports, [&](const v1::SetReport* report) {
    return SameDeclaration(first, ModelInStep(agreed, report));
  });
}

bool OperationsMatch(const v1::Operation& a, const v1::Operation& b, bool lenient) {
  if (IsStepOrFollow(a)) return IsStepOrFollow(b);
  if (a.kind_case() != b.kind_case()) return false;
  if (a.has_register_set()) return SameModel(a.register_set(), b.register_set());
  if (a.has_framework_collective()) {
    return lenient || a.framework_collective().signature() == b.framework_collective().signature();
  }
  return !a.has_collective() ||
         CollectiveSignature(a.collective()) == CollectiveSignature(b.collective());
}

}  // namespace gradsync::server
