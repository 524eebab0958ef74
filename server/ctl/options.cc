#include "server/ctl/options.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/setting.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/os/address.h"

namespace gradsync::server {
namespace {

enum class JobArgument : std::uint8_t { kNone, kOptional, kRequired };

struct CommandSpec {
  const char* name;
  JobArgument job;
  const char* own_flag;  // The one that no other command takes, if any.
  const char* summary;
  const char* details;
};

constexpr std::array<CommandSpec, 8> kCommands = {{
    {"jobs", JobArgument::kOptional, "--last", "List the live jobs, and the latest that ended.",
     R"(
  --last N                 So many ended jobs. Default 20.
  --json                   A gradsync.v1.ListJobsResponse.)"},
    {"status", JobArgument::kOptional, "", "Show ranks, plans, missing gradients and findings.",
     R"(
  --json                   A gradsync.v1.StatusReport.)"},
    {"watch", JobArgument::kOptional, "--interval",
     "Print progress and findings as they come, until JOB ends.",
     R"(
  --interval SECONDS       Between looks. Default 2.
  --json                   On each line, {"job": JobSummary} or {"finding": FindingRecord}.)"},
    {"findings", JobArgument::kOptional, "", "Show findings, with the notes that were not printed.",
     R"(
  --json                   A gradsync.v1.FindingRecord on each line.)"},
    {"stacks", JobArgument::kOptional, "", "Show where every rank is now, with like ranks grouped.",
     R"(
  --json                   A gradsync.v1.GetStacksResponse.)"},
    {"abort", JobArgument::kRequired, "--reason", "Stop a job. Every rank gets an error.",
     R"(
  --reason TEXT            Shown to the job's owner.
  --json                   A gradsync.v1.AbortJobResponse.)"},
    {"trace", JobArgument::kOptional, "--output",
     "Write a job's steps to a file that Perfetto opens.",
     R"(
  --output FILE            Default gradsync-ID.json. With -, standard output.
  --json                   Print {"file": FILE} in place of a sentence.)"},
    {"health", JobArgument::kNone, "", "Exit with 0 if a coordinator serves. Needs no token.",
     R"(
  --json                   {"serving": true} or {"serving": false}.)"},
}};

constexpr const char* kCommonUsage = R"(
  --coordinator HOST:PORT  Default: GRADSYNC_COORDINATOR, or else your own coordinators on this
                           host, and the history that those of your jobs left.
  --data-dir DIR           Read a coordinator's history, whether or not it runs.
  --admin-token-file FILE  Default: GRADSYNC_ADMIN_TOKEN_FILE or GRADSYNC_ADMIN_TOKEN.
  --tls-ca FILE            Use TLS, and trust this authority. Default: GRADSYNC_TLS_CA.
  --tls-cert FILE          For mutual TLS. Default: GRADSYNC_TLS_CERT.
  --tls-key FILE           Default: GRADSYNC_TLS_KEY.

JOB, or --job JOB, is an id or a name. Where one job is needed, a name or no JOB means the live
one, or else the latest. The exit code is 0, 1 after a failure, or 2 after a bad command line.
)";

const CommandSpec* SpecOf(const CommandLine& line) {
  if (line.words.empty()) return nullptr;
  const auto* found = std::ranges::find(kCommands, line.words.front(), &CommandSpec::name);
  return found == kCommands.end() ? nullptr : found;
}

absl::StatusOr<std::string> ReadJob(const CommandLine& line, const CommandSpec& spec) {
  std::vector<std::string> jobs(line.words.begin() + 1, line.words.end());
  if (line.flags.contains("--job")) jobs.push_back(line.Value("--job"));
  if (jobs.size() > (spec.job == JobArgument::kNone ? 0 : 1)) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(jobs.back()));
  }
  // An empty one, as from an unset variable, must not come to mean every job.
  if (jobs.empty() ? spec.job == JobArgument::kRequired : jobs.front().empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec.name, " needs a job's id or name; `gradsyncctl jobs` lists them"));
  }
  return jobs.empty() ? "" : jobs.front();
}

absl::Status ReadConnection(const CommandLine& line, CtlOptions& options) {
  options.data_dir = line.Value("--data-dir");
  options.coordinator = line.Value("--coordinator");
  if (!options.data_dir.empty()) {
    if (options.coordinator.empty() && options.command != "health") return absl::OkStatus();
    return absl::InvalidArgumentError("--data-dir goes with neither --coordinator nor health");
  }
  if (options.coordinator.empty()) options.coordinator = Setting("GRADSYNC_COORDINATOR");
  if (!options.coordinator.empty())
    GRADSYNC_RETURN_IF_ERROR(ParseAddress(options.coordinator).status());
  options.tls = TlsFiles::FromEnvironment();
  for (const auto& [flag, path] : {std::pair("--tls-ca", &options.tls.authority),
                                   std::pair("--tls-cert", &options.tls.certificate),
                                   std::pair("--tls-key", &options.tls.key)}) {
    if (line.flags.contains(flag)) *path = line.Value(flag);
  }
  if (options.command == "health") return absl::OkStatus();
  GRADSYNC_ASSIGN_OR_RETURN(options.admin_token,
                            line.Token("--admin-token-file", "GRADSYNC_ADMIN_TOKEN"));
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommandLine> ParseCtlCommandLine(std::span<char* const> arguments) {
  std::set<std::string> valued = {"--job",    "--coordinator", "--data-dir", "--admin-token-file",
                                  "--tls-ca", "--tls-cert",    "--tls-key"};
  for (const CommandSpec& spec : kCommands) valued.insert(spec.own_flag);
  return ParseCommandLine(arguments, valued, {"--json"});
}

absl::StatusOr<CtlOptions> ReadCtlOptions(const CommandLine& line) {
  if (line.words.empty())
    return absl::InvalidArgumentError("a command is missing, such as jobs or status");
  const CommandSpec* spec = SpecOf(line);
  if (spec == nullptr)
    return absl::InvalidArgumentError("unknown command " + Quote(line.words.front()));
  for (const CommandSpec& other : kCommands) {
    if (&other != spec && line.flags.contains(other.own_flag)) {
      return absl::InvalidArgumentError(absl::StrCat(other.own_flag, " is only for ", other.name));
    }
  }
  CtlOptions options{.command = spec->name,
                     .json = line.flags.contains("--json"),
                     .reason = line.Value("--reason"),
                     .output = line.Value("--output")};
  GRADSYNC_ASSIGN_OR_RETURN(options.job, ReadJob(line, *spec));
  if (!IsUtf8(options.job) || !IsUtf8(options.reason)) {
    return absl::InvalidArgumentError("a job's name and a reason must be UTF-8");
  }
  GRADSYNC_RETURN_IF_ERROR(line.ReadNumber("--last", options.last));
  GRADSYNC_RETURN_IF_ERROR(line.ReadNumber("--interval", options.interval_seconds));
  GRADSYNC_RETURN_IF_ERROR(ReadConnection(line, options));
  return options;
}

std::string CtlUsage(const CommandLine& line) {
  if (const CommandSpec* spec = SpecOf(line)) {
    const std::array<const char*, 3> job = {"", " [JOB]", " JOB"};
    return absl::StrCat("Usage: gradsyncctl ", spec->name, job[static_cast<int>(spec->job)],
                        " [FLAG...]\n\n", spec->summary, "\n", spec->details, kCommonUsage);
  }
  std::string text = "Usage: gradsyncctl COMMAND [JOB] [FLAG...]\n\n";
  for (const CommandSpec& spec : kCommands)
    absl::StrAppendFormat(&text, "  %-10s%s\n", spec.name, spec.summary);
  return absl::StrCat(
      text, "\nEach has its own --help.\n\n  --json                   For programs.", kCommonUsage);
}

}  // namespace gradsync::server
