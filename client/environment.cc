#include "client/environment.h"

#include <cstdlib>
#include <string>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "common/status_macros.h"
#include "gradsync/worker.h"

namespace gradsync {
namespace {

// Empty if unset. Files of variables often leave a carriage return or a space behind.
std::string Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : std::string(absl::StripAsciiWhitespace(value));
}

absl::Status Require(const char* name) {
  if (!Variable(name).empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is not set; set it, or start the job with `gradsync run`"));
}

template <typename Integer>
absl::Status ReadInteger(const char* name, Integer& value) {
  const std::string text = Variable(name);
  if (text.empty() || absl::SimpleAtoi(text, &value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be a whole number, not \"", text, "\""));
}

}  // namespace

absl::StatusOr<std::chrono::milliseconds> internal::DurationFromEnvironment(
    const char* variable, std::chrono::milliseconds fallback) {
  const std::string text = Variable(variable);
  if (text.empty()) return fallback;
  absl::Duration duration;
  const bool parsed =
      absl::ParseDuration(absl::ascii_isdigit(text.back()) ? text + "s" : text, &duration);
  if (!parsed || duration < absl::Milliseconds(1) || duration > absl::Hours(24 * 365)) {
    return absl::InvalidArgumentError(absl::StrCat(
        variable, " must be a duration such as 30, 30s or 5m, from 1ms to a year, not \"", text,
        "\""));
  }
  return absl::ToChronoMilliseconds(duration);
}

absl::StatusOr<WorkerOptions> WorkerOptions::FromEnvironment() {
  for (const char* name : {"GRADSYNC_COORDINATOR", "GRADSYNC_JOB", "RANK", "WORLD_SIZE"}) {
    GRADSYNC_RETURN_IF_ERROR(Require(name));
  }
  WorkerOptions options{.coordinator = Variable("GRADSYNC_COORDINATOR"),
                        .job = Variable("GRADSYNC_JOB")};
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("RANK", options.rank));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("WORLD_SIZE", options.world_size));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("GRADSYNC_LAUNCH_ID", options.launch_id));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("GRADSYNC_GENERATION", options.generation));
  GRADSYNC_ASSIGN_OR_RETURN(options.timeout,
                            internal::DurationFromEnvironment("GRADSYNC_TIMEOUT", options.timeout));
  GRADSYNC_ASSIGN_OR_RETURN(
      options.connect_timeout,
      internal::DurationFromEnvironment("GRADSYNC_CONNECT_TIMEOUT", options.connect_timeout));
  return options;
}

}  // namespace gradsync
