#include "client/api/environment.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "common/environment.h"
#include "common/policy.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "common/tls.h"

namespace gradsync {
namespace {

absl::Status Require(const char* name) {
  if (!Setting(name).empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is not set; set it, or start the job with `gradsync run`"));
}

template <typename Integer>
absl::Status ReadInteger(const char* name, Integer& value) {
  const std::string text = Setting(name);
  if (text.empty() || absl::SimpleAtoi(text, &value)) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat(name, " must be a whole number, not \"", text, "\""));
}

std::size_t EditDistance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 0; i < a.size(); ++i) {
    std::size_t diagonal = std::exchange(row[0], i + 1);
    for (std::size_t j = 0; j < b.size(); ++j) {
      const std::size_t replaced = diagonal + (a[i] == b[j] ? 0 : 1);
      diagonal = std::exchange(row[j + 1], std::min({replaced, row[j] + 1, row[j + 1] + 1}));
    }
  }
  return row.back();
}

// Refuses only names that are close to a setting's. Other programs set GRADSYNC_ variables too:
// Kubernetes sets GRADSYNC_PORT and the like for a service that is named gradsync.
absl::Status RefuseMistypedNames() {
  constexpr auto kNames = std::to_array({"GRADSYNC_ADMIN_TOKEN",
                                         "GRADSYNC_ADMIN_TOKEN_FILE",
                                         "GRADSYNC_BYPASS",
                                         "GRADSYNC_CONNECT_TIMEOUT",
                                         "GRADSYNC_COORDINATOR",
                                         "GRADSYNC_DISABLE",
                                         "GRADSYNC_FINDINGS_FILE",
                                         "GRADSYNC_GENERATION",
                                         "GRADSYNC_HISTORY",
                                         "GRADSYNC_JOB",
                                         "GRADSYNC_JOB_SECRET",
                                         "GRADSYNC_JOB_SECRET_FILE",
                                         "GRADSYNC_LAUNCH_ID",
                                         "GRADSYNC_NOTIFY",
                                         "GRADSYNC_ON_FINDING",
                                         "GRADSYNC_RECOVER",
                                         "GRADSYNC_SHARED_MEMORY",
                                         "GRADSYNC_SILENCE_TIMEOUT",
                                         "GRADSYNC_SNAPSHOT_INTERVAL",
                                         "GRADSYNC_STALL_WARNING",
                                         "GRADSYNC_SUMMARY",
                                         "GRADSYNC_TIMEOUT",
                                         "GRADSYNC_TLS_CA",
                                         "GRADSYNC_TLS_CERT",
                                         "GRADSYNC_TLS_KEY",
                                         "GRADSYNC_TOKEN",
                                         "GRADSYNC_TOKEN_FILE",
                                         "GRADSYNC_WIRE_DTYPE"});
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    std::string name = *entry;
    name.resize(std::min(name.find('='), name.size()));
    if (!absl::StartsWith(name, "GRADSYNC_") || std::ranges::count(kNames, name) > 0) continue;
    if (name == "GRADSYNC_RECONNECT_TIMEOUT")
      continue;  // It has no effect, but is no typing error.
    const auto distance = [&](const char* known) {
      return EditDistance(absl::AsciiStrToUpper(name), known);
    };
    const std::string nearest = *std::ranges::min_element(kNames, {}, distance);
    // Short names tolerate fewer edits, or unrelated names would count as mistyped.
    const std::size_t letters = nearest.size() - std::size("GRADSYNC");
    if (distance(nearest.c_str()) > std::min<std::size_t>(letters / 2, 3)) continue;
    return absl::InvalidArgumentError(absl::StrCat(Printable(name), " is not a setting; is it ",
                                                   nearest, "? The settings are ",
                                                   absl::StrJoin(kNames, ", ")));
  }
  return absl::OkStatus();
}

absl::Status ReadSwitch(const char* name, bool& value) {
  const std::string text = Setting(name);
  const std::optional<bool> chosen = ParseSwitch(text);
  if (!chosen && !text.empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(name, " must be 1 or 0, on or off, true or false, not ", Quote(text)));
  }
  value = chosen.value_or(value);
  return absl::OkStatus();
}

absl::Status ReadWireDType(std::optional<DType>& dtype) {
  const std::string text = absl::AsciiStrToLower(Setting("GRADSYNC_WIRE_DTYPE"));
  if (text == "bf16" || text == "bfloat16") {
    dtype = DType::kBFloat16;
  } else if (text == "fp16" || text == "float16") {
    dtype = DType::kFloat16;
  } else if (!text.empty() && text != "fp32" && text != "float32") {
    return absl::InvalidArgumentError(
        absl::StrCat("GRADSYNC_WIRE_DTYPE must be bf16, fp16 or fp32, not ", Quote(text)));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::chrono::milliseconds> internal::DurationFromEnvironment(
    const char* variable, std::chrono::milliseconds fallback) {
  const std::string text = Setting(variable);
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

absl::Status internal::ReadSettings(WorkerOptions& options) {
  GRADSYNC_RETURN_IF_ERROR(RefuseMistypedNames());
  for (const auto& [name, duration] :
       {std::pair("GRADSYNC_TIMEOUT", &options.timeout),
        std::pair("GRADSYNC_TIMEOUT", &options.hang_timeout),
        std::pair("GRADSYNC_SILENCE_TIMEOUT", &options.silence_timeout),
        std::pair("GRADSYNC_CONNECT_TIMEOUT", &options.connect_timeout),
        std::pair("GRADSYNC_STALL_WARNING", &options.stall_warning)}) {
    GRADSYNC_ASSIGN_OR_RETURN(*duration, DurationFromEnvironment(name, *duration));
  }
  options.findings_file = Setting("GRADSYNC_FINDINGS_FILE");
  options.policies = Setting("GRADSYNC_ON_FINDING");
  v1::Settings parsed;
  if (const absl::Status status = ParsePolicies(options.policies, parsed); !status.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("GRADSYNC_ON_FINDING: ", status.message()));
  }
  GRADSYNC_RETURN_IF_ERROR(ReadWireDType(options.wire_dtype));
  GRADSYNC_RETURN_IF_ERROR(ReadSwitch("GRADSYNC_SHARED_MEMORY", options.shared_memory));
  return ReadSwitch("GRADSYNC_SUMMARY", options.summary);
}

absl::Status internal::ReadCredentials(WorkerOptions& options) {
  GRADSYNC_ASSIGN_OR_RETURN(options.token, TokenFromEnvironment("GRADSYNC_TOKEN"));
  GRADSYNC_ASSIGN_OR_RETURN(options.job_secret, TokenFromEnvironment("GRADSYNC_JOB_SECRET"));
  TlsFiles tls = TlsFiles::FromEnvironment();
  options.tls_ca = std::move(tls.authority);
  options.tls_cert = std::move(tls.certificate);
  options.tls_key = std::move(tls.key);
  return absl::OkStatus();
}

absl::StatusOr<WorkerOptions> WorkerOptions::FromEnvironment() {
  for (const char* name : {"GRADSYNC_COORDINATOR", "GRADSYNC_JOB", "RANK", "WORLD_SIZE"}) {
    GRADSYNC_RETURN_IF_ERROR(Require(name));
  }
  WorkerOptions options{.coordinator = Setting("GRADSYNC_COORDINATOR"),
                        .job = Setting("GRADSYNC_JOB")};
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("RANK", options.rank));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("WORLD_SIZE", options.world_size));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("GRADSYNC_LAUNCH_ID", options.launch_id));
  GRADSYNC_RETURN_IF_ERROR(ReadInteger("GRADSYNC_GENERATION", options.generation));
  GRADSYNC_RETURN_IF_ERROR(internal::ReadSettings(options));
  GRADSYNC_RETURN_IF_ERROR(internal::ReadCredentials(options));
  return options;
}

}  // namespace gradsync
