// The few lines that end a run.
#ifndef GRADSYNC_CLIENT_OBSERVE_RUN_SUMMARY_H_
#define GRADSYNC_CLIENT_OBSERVE_RUN_SUMMARY_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// Kept by a rank, so that it outlasts a coordinator. Thread-safe.
class RunSummary {
 public:
  // Returns the key of a new set. Only the last few are kept.
  std::uint64_t AddSet(std::string name, int ranks);
  void Declare(std::uint64_t key, const v1::Parameters& parameters);
  // `used`, by any rank, and `frozen`, on this one, are bitmaps.
  void AddStep(std::uint64_t key, const std::string& used, const std::string& frozen);
  void AddWait(std::chrono::microseconds wait);

  // Empty if there was no step.
  [[nodiscard]] std::string Text() const;

 private:
  struct Set {
    std::string name;
    int ranks = 0;
    std::uint64_t steps = 0;
    v1::Parameters parameters;
    std::string used;
    std::optional<std::string> always_frozen;  // Since the last declaration, if it had a step.
  };

  static std::string DescribeUntrained(const Set& set);

  mutable std::mutex mutex_;
  std::map<std::uint64_t, Set> sets_;
  std::uint64_t last_key_ = 0;
  std::optional<std::chrono::steady_clock::time_point> first_step_;
  std::chrono::steady_clock::time_point last_step_;
  std::chrono::microseconds waited_{};
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_OBSERVE_RUN_SUMMARY_H_
