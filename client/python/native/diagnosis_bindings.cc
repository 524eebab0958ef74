// Binds the checks for non-finite gradients, and those that compare replicas.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include <cstdint>
#include <tuple>

#include "client/observe/fingerprint_reporter.h"
#include "client/observe/non_finite_guard.h"
#include "client/python/native/bindings.h"
#include "client/python/native/tensor_arguments.h"
#include "client/reduce/host_checks.h"
#include "common/bitmap.h"

namespace gradsync::internal {
namespace {

using Numbers = std::vector<double>;

// `context` is a Context of _ddp/fingerprint.py, whose fields are read by name.
v1::Fingerprint FingerprintFrom(const Numbers& projections, const Numbers& norms,
                                nb::handle context) {
  v1::Fingerprint fingerprint;
  fingerprint.mutable_projections()->Add(projections.begin(), projections.end());
  fingerprint.mutable_norms()->Add(norms.begin(), norms.end());
  fingerprint.set_steps(nb::cast<std::uint64_t>(context.attr("steps")));
  for (const double rate : nb::cast<Numbers>(context.attr("learning_rates"))) {
    fingerprint.add_learning_rates(rate);
  }
  for (const nb::handle index : context.attr("frozen")) {
    SetBit(*fingerprint.mutable_frozen(), nb::cast<std::size_t>(index));
  }
  fingerprint.set_unsynced_updates(nb::cast<std::uint64_t>(context.attr("unsynced_updates")));
  fingerprint.set_bypassed_updates(nb::cast<std::uint64_t>(context.attr("bypassed_updates")));
  fingerprint.set_bypass_site(nb::cast<std::string>(context.attr("bypass_site")));
  fingerprint.set_between_steps(nb::cast<bool>(context.attr("between_steps")));
  return fingerprint;
}

}  // namespace

void BindDiagnosis(nb::module_& module) {
  nb::enum_<v1::UpdateOutcome>(module, "UpdateOutcome")
      .value("PREVENTED", v1::UPDATE_OUTCOME_PREVENTED)
      .value("UNDONE", v1::UPDATE_OUTCOME_UNDONE)
      .value("APPLIED", v1::UPDATE_OUTCOME_APPLIED);
  nb::class_<NonFiniteGuard>(module, "NonFiniteGuard")
      .def("set_loss_scaled", &NonFiniteGuard::SetLossScaled)
      .def("suspect_step", &NonFiniteGuard::SuspectStep)
      .def("note_suspect", &NonFiniteGuard::NoteSuspect)
      .def("forget_suspect", &NonFiniteGuard::ForgetSuspect)
      .def("stop_for_update",
           [](NonFiniteGuard& self, const std::string& parameter, v1::UpdateOutcome outcome) {
             Unlocked([&] { return self.StopForUpdate(parameter, outcome); });
           })
      .def_prop_ro("guards_updates", &NonFiniteGuard::guards_updates);

  nb::class_<FingerprintReporter>(module, "FingerprintReporter")
      .def("offer",
           [](FingerprintReporter& self, const Numbers& projections, const Numbers& norms,
              nb::handle context) { self.Offer(FingerprintFrom(projections, norms, context)); })
      .def("note_bypassed_update", &FingerprintReporter::NoteBypassedUpdate);

  module.def(
      "hash_on_host",
      [](Address address, std::size_t size) { return XXH3_64bits(Pointer(address), size); },
      nb::call_guard<nb::gil_scoped_release>());
  module.def("fingerprint_on_host", [](const std::vector<PyTensor>& values) {
    const v1::Fingerprint taken = Unlocked([&] { return FingerprintOf(TensorsOf(values), 0); });
    return std::tuple(Numbers(taken.projections().begin(), taken.projections().end()),
                      Numbers(taken.norms().begin(), taken.norms().end()));
  });
}

}  // namespace gradsync::internal
