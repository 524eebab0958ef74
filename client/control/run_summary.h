// The summary that is printed when a job finishes normally: each model's steps, the parameters that
// were never trained, and the time lost to slower ranks.
#ifndef GRADSYNC_CLIENT_CONTROL_RUN_SUMMARY_H_
#define GRADSYNC_CLIENT_CONTROL_RUN_SUMMARY_H_

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "common/mutex.h"
#include "gradsync/v1/model.pb.h"

namespace gradsync::internal {

// A rank keeps this instead of the coordinator, so that the summary survives a restart of the
// coordinator. Thread-safe.
class RunSummary {
 public:
  // Adds a parameter set that `ranks` ranks train, and returns the key for the calls below. Only
  // the latest few parameter sets are kept; calls with the key of an older one do nothing.
  std::uint64_t AddParameterSet(std::string name, int ranks);
  // Gives a parameter set its first or a changed list of parameters. A parameter that was trained
  // before still counts as trained, if its name is the same.
  void Declare(std::uint64_t key, const v1::Parameters& parameters);
  // Says that gradsync only watches the model, which runs under `framework`. `unwatched` is for
  // people, and lists the checks that the model does not get. It may be empty.
  void SetWatched(std::uint64_t key, std::string framework, std::string unwatched);
  // Counts a step. `used` is the bitmap of the parameters that any rank used, and `frozen` that of
  // the parameters that are frozen on this rank.
  void AddStep(std::uint64_t key, const std::string& used, const std::string& frozen);
  // Adds a verdict's `wait_us`: how long the average member waited for the slowest.
  void AddWait(std::chrono::microseconds wait);

  // Returns the lines to print, or an empty string if no step was taken.
  [[nodiscard]] std::string Text() const;

 private:
  // What is known of one parameter set.
  struct Entry {
    std::string name;
    int ranks = 0;
    std::string framework;
    std::string unwatched;
    std::uint64_t steps = 0;
    v1::Parameters parameters;
    std::string used;  // Bitmap: used by some rank in some step.
    // Bitmap: frozen in every step since the last Declare(). Absent before the first such step.
    std::optional<std::string> always_frozen;
  };

  static std::string DescribeUntrained(const Entry& entry);

  mutable Mutex mutex_;
  std::map<std::uint64_t, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  std::uint64_t last_key_ ABSL_GUARDED_BY(mutex_) = 0;
  std::optional<std::chrono::steady_clock::time_point> first_step_ ABSL_GUARDED_BY(mutex_);
  std::chrono::steady_clock::time_point last_step_ ABSL_GUARDED_BY(mutex_);
  std::optional<std::chrono::microseconds> waited_
      ABSL_GUARDED_BY(mutex_);  // Absent without verdicts.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_RUN_SUMMARY_H_
