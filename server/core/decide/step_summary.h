// The members' reports of one parameter set in one step, merged into the form that the planner
// reads.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_
#define GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradsync::server {

// Covers only the *active* members: those that neither skipped nor followed the step. The strings
// are bitmaps of parameters, and are empty if no member was active.
struct StepSummary {
  std::uint32_t active_members = 0;
  std::string used_by_any;
  std::string used_by_all;
  std::string frozen_on_all;
  std::string late;      // On some member, the gradient changed after it had been sent.
  std::string withheld;  // On some member, the gradient arrived after its bucket was launched.
  std::string repeated;  // On some member, the gradient arrived more than once.
  std::string sparse;    // On some member, the gradient is a sparse tensor.
  // For each member that sent one, the order in which its gradients arrived. Borrowed from the
  // reports.
  std::vector<std::span<const std::uint32_t>> arrival_orders;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_
