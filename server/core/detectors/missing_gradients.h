// The record of which parameters lacked gradients, on which ranks, and how often.
#ifndef GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_
#define GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/operation.pb.h"

namespace gradsync::server {

// Takes two counters for each parameter, and a bit for each parameter and member.
class MissingGradients {
 public:
  MissingGradients(std::uint32_t parameter_count, std::uint32_t group_size)
      : counts_(parameter_count), ever_missed_(group_size) {}

  // Adds a step. `reports` is by member, with null for one that followed. `differentiable` and
  // `used`, by any member, are bitmaps.
  void Record(std::span<const v1::SetReport* const> reports, const std::string& differentiable,
              const std::string& used);

  // Keeps the record of the parameters whose names last from `before` to `after`.
  void Redeclare(const v1::Parameters& before, const v1::Parameters& after);

  // Fills in `status.missing_gradients`. `ranks` is by member.
  void Describe(const v1::Parameters& parameters, std::span<const std::uint32_t> ranks,
                v1::SetStatus& status) const;

 private:
  struct Counts {
    std::uint64_t missed = 0;
    std::uint64_t unused = 0;
    bool ever_used = false;
  };

  std::vector<Counts> counts_;            // By parameter.
  std::vector<std::string> ever_missed_;  // A bitmap for each member.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_DETECTORS_MISSING_GRADIENTS_H_
