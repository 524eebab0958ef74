// The members' reports of one set's step, merged.
#ifndef GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_
#define GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace gradsync::server {

// A member is *active* if it neither skipped nor followed the step. The strings are bitmaps of
// parameters, and are empty if no member was active.
struct StepSummary {
  std::uint32_t active_members = 0;
  std::string used_by_any;
  std::string used_by_all;
  std::string frozen_on_all;
  std::string late;
  std::string repeated;
  std::string sparse;  // Some active member holds it as rows.
  // Of the active members that sent one. Borrowed from their reports.
  std::vector<std::span<const std::uint32_t>> arrival_orders;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DECIDE_STEP_SUMMARY_H_
