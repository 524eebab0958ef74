#include "client/control/run_summary.h"

#include <algorithm>
#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/bitmap.h"
#include "common/module_names.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

// A script may wrap any number of models, so only the latest few are remembered.
constexpr std::size_t kEntriesKept = 8;

}  // namespace

std::uint64_t RunSummary::AddParameterSet(std::string name, int ranks) {
  const MutexLock lock(mutex_);
  entries_[++last_key_] = {.name = std::move(name), .ranks = ranks};
  if (entries_.size() > kEntriesKept) entries_.erase(entries_.begin());
  return last_key_;
}

void RunSummary::Declare(std::uint64_t key, const v1::Parameters& parameters) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  std::set<std::string> trained;
  ForEachBit(std::exchange(entry.used, {}), [&](std::size_t index) {
    trained.insert(entry.parameters.specs(static_cast<int>(index)).name());
  });
  entry.parameters = parameters;
  entry.always_frozen.reset();
  for (int index = 0; index < parameters.specs_size(); ++index) {
    if (trained.contains(parameters.specs(index).name())) SetBit(entry.used, index);
  }
}

void RunSummary::SetWatched(std::uint64_t key, std::string framework, std::string unwatched) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  found->second.framework = std::move(framework);
  found->second.unwatched = std::move(unwatched);
}

void RunSummary::AddStep(std::uint64_t key, const std::string& used, const std::string& frozen) {
  const MutexLock lock(mutex_);
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  Entry& entry = found->second;
  ++entry.steps;
  AddBits(entry.used, used);
  if (!entry.always_frozen) entry.always_frozen = frozen;
  KeepBits(*entry.always_frozen, frozen);
  last_step_ = std::chrono::steady_clock::now();
  if (!first_step_) first_step_ = last_step_;
}

void RunSummary::AddWait(std::chrono::microseconds wait) {
  const MutexLock lock(mutex_);
  waited_ = waited_.value_or(std::chrono::microseconds::zero()) + wait;
}

std::string RunSummary::DescribeUntrained(const Entry& entry) {
  if (!entry.always_frozen) return "";
  std::vector<std::string> all;
  std::vector<std::string> untrained;
  for (int index = 0; index < entry.parameters.specs_size(); ++index) {
    all.push_back(entry.parameters.specs(index).name());
    if (!TestBit(entry.used, index) && !TestBit(*entry.always_frozen, index)) {
      untrained.push_back(all.back());
    }
  }
  if (untrained.empty()) return "";
  return absl::StrCat("; ", Count(untrained.size(), "parameter"),
                      " never trained: ", ModuleNames(all).List(untrained));
}

std::string RunSummary::Text() const {
  const MutexLock lock(mutex_);
  std::string text;
  for (const auto& [key, entry] : entries_) {
    if (entry.steps == 0) continue;
    absl::StrAppend(&text, "gradsync: ", Quote(entry.name), " took ", Count(entry.steps, "step"),
                    " on ", Count(entry.ranks, "rank"),
                    entry.framework.empty() ? "" : " under " + entry.framework,
                    DescribeUntrained(entry), "\n");
    if (!entry.unwatched.empty()) {
      absl::StrAppend(&text, "gradsync: not watched in ", Quote(entry.name), ": ", entry.unwatched,
                      "\n");
    }
  }
  if (text.empty() || !waited_ || !first_step_ || last_step_ == *first_step_) return text;
  const std::chrono::nanoseconds span = last_step_ - *first_step_;
  const std::chrono::nanoseconds waited = std::min<std::chrono::nanoseconds>(*waited_, span);
  absl::StrAppendFormat(&text, "gradsync: ranks waited %s of %s (%.0f%%) for slower ones\n",
                        DescribeDuration(waited), DescribeDuration(span),
                        100 * std::chrono::duration<double>(waited) / span);
  return text;
}

}  // namespace gradsync::internal
