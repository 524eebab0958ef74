#include "server/ctl/options.h"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/environment.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/os/address.h"

namespace gradsync::server {
namespace {

enum class JobArgument : std::uint8_t { kNone, kOptional, kRequired };

struct CommandSpec {
  const char* name;
  JobArgument job;
  const char* summary;
  const char* json_help;         // What --json makes this command print.
  std::optional<Flag> own_flag;  // A flag that no other command takes.
};

std::vector<CommandSpec> CommandSpecs(CtlOptions& options) {
  return {
      {"jobs", JobArgument::kOptional, "List the live jobs, and the latest that ended.",
       "A gradsync.v1.ListJobsResponse.",
       Flag{"--last", "N", &options.last,
            absl::StrCat("List this many ended jobs. Default ", options.last, ".")}},
      {"status", JobArgument::kOptional, "Show ranks, plans, missing gradients and findings.",
       "A gradsync.v1.StatusReport."},
      {"watch", JobArgument::kOptional, "Print progress and findings as they come, until JOB ends.",
       R"(On each line, {"job": JobSummary} or {"finding": FindingRecord}.)",
       Flag{"--interval", "SECONDS", &options.interval_seconds,
            absl::StrCat("The time between updates. Default ", options.interval_seconds, ".")}},
      {"findings", JobArgument::kOptional, "Show findings, with the notes that were not printed.",
       "A gradsync.v1.FindingRecord on each line."},
      {"stacks", JobArgument::kOptional, "Show where every rank is now, with like ranks grouped.",
       "A gradsync.v1.GetStacksResponse."},
      {"abort", JobArgument::kRequired, "Stop a job. Every rank gets an error.",
       "A gradsync.v1.AbortJobResponse.",
       Flag{"--reason", "TEXT", &options.reason, "Shown to the job's owner."}},
      {"trace", JobArgument::kOptional, "Write a job's steps to a file that Perfetto opens.",
       R"(Print {"file": FILE} in place of a sentence.)",
       Flag{"--output", "FILE", &options.output,
            "Default gradsync-ID.json. With -, standard output."}},
      {"dashboard", JobArgument::kNone, "Serve all jobs, live and ended, to your browser.",
       R"(Print {"url": URL, "ssh": COMMAND} in place of sentences.)",
       Flag{"--port", "PORT", &options.port, "The port on 127.0.0.1. Default: a free one."}},
      {"health", JobArgument::kNone, "Exit with 0 if a coordinator serves. Needs no token.",
       R"({"serving": true} or {"serving": false}.)"},
  };
}

// The flags that every command takes. The first is --json, whose help depends on the command.
std::vector<Flag> CommonFlags(CtlOptions& options, TokenFileFlag& admin_token) {
  return {
      {"--json", "", &options.json, "For programs."},
      {"--job", "JOB", &options.job, "Another way to give JOB."},
      {"--coordinator", "HOST:PORT", &options.coordinator,
       "Default: GRADSYNC_COORDINATOR, or else your own coordinators on this\n"
       "host, and the history that those of your jobs left."},
      {"--data-dir", "DIR", &options.data_dir,
       "Read a coordinator's history, whether or not it runs."},
      admin_token.AsFlag("The coordinator's admin token."),
      {"--tls-ca", "FILE", &options.tls.authority,
       "Use TLS, and trust this authority. Default: GRADSYNC_TLS_CA."},
      {"--tls-cert", "FILE", &options.tls.certificate,
       "For mutual TLS. Default: GRADSYNC_TLS_CERT."},
      {"--tls-key", "FILE", &options.tls.key, "Default: GRADSYNC_TLS_KEY."},
  };
}

constexpr const char* kHelpFooter = R"(
JOB is an id or a name. Where one job is needed, a name or no JOB means the live one, or else the
latest. The exit code is 0, 1 after a failure, or 2 after a bad command line.
)";

HelpText ProgramHelp(std::span<const CommandSpec> commands, std::span<const Flag> common_flags) {
  std::string text = "Usage: gradsyncctl COMMAND [JOB] [FLAG...]\n\n";
  for (const CommandSpec& command : commands) {
    absl::StrAppendFormat(&text, "  %-11s%s\n", command.name, command.summary);
  }
  return {absl::StrCat(text, "\nEach has its own --help.\n\n", DescribeFlags(common_flags),
                       kHelpFooter)};
}

HelpText CommandHelp(const CommandSpec& command, std::vector<Flag> flags) {
  flags.front().help = command.json_help;
  if (command.own_flag) flags.insert(flags.begin(), *command.own_flag);
  const std::array<const char*, 3> job = {"", " [JOB]", " JOB"};
  return {absl::StrCat("Usage: gradsyncctl ", command.name, job[static_cast<int>(command.job)],
                       " [FLAG...]\n\n", command.summary, "\n\n", DescribeFlags(flags),
                       kHelpFooter)};
}

// Sets `options.job` from the positional after the command, unless --job has set it.
absl::Status ReadJob(const CommandLine& line, const CommandSpec& command, CtlOptions& options) {
  std::vector<std::string> jobs(line.positionals.begin() + 1, line.positionals.end());
  if (!options.job.empty()) jobs.push_back(options.job);
  if (jobs.size() > (command.job == JobArgument::kNone ? 0 : 1)) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(jobs.back()));
  }
  // An unset shell variable gives an empty argument, which must not come to mean every job.
  if (jobs.empty() ? command.job == JobArgument::kRequired : jobs.front().empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat(command.name, " needs a job's id or name; `gradsyncctl jobs` lists them"));
  }
  if (!jobs.empty()) options.job = jobs.front();
  return absl::OkStatus();
}

absl::Status ReadConnection(const TokenFileFlag& admin_token, CtlOptions& options) {
  if (!options.data_dir.empty()) {
    if (options.coordinator.empty() && options.command != "health") return absl::OkStatus();
    return absl::InvalidArgumentError("--data-dir goes with neither --coordinator nor health");
  }
  if (options.coordinator.empty()) options.coordinator = Setting("GRADSYNC_COORDINATOR");
  if (!options.coordinator.empty()) {
    GRADSYNC_RETURN_IF_ERROR(ParseAddress(options.coordinator).status());
  }
  if (options.command == "health") return absl::OkStatus();
  GRADSYNC_ASSIGN_OR_RETURN(options.admin_token, admin_token.Read());
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::variant<CtlOptions, HelpText>> ReadCtlOptions(
    std::span<const std::string> arguments) {
  CtlOptions options{.tls = TlsFiles::FromEnvironment()};
  TokenFileFlag admin_token{"--admin-token-file", "GRADSYNC_ADMIN_TOKEN"};
  const std::vector<CommandSpec> commands = CommandSpecs(options);
  const std::vector<Flag> common_flags = CommonFlags(options, admin_token);

  // Flags may come before the command, so the flags of all commands are parsed together.
  std::vector<Flag> all_flags = common_flags;
  for (const CommandSpec& command : commands) {
    if (command.own_flag) all_flags.push_back(*command.own_flag);
  }
  GRADSYNC_ASSIGN_OR_RETURN(const CommandLine line, ParseCommandLine(all_flags, arguments));
  if (!line.positionals.empty()) options.command = line.positionals.front();
  const auto command = std::ranges::find(commands, options.command, &CommandSpec::name);
  const bool is_known = command != commands.end();

  if (line.wants_help) {
    return is_known ? CommandHelp(*command, common_flags) : ProgramHelp(commands, common_flags);
  }
  if (line.wants_version) return VersionOf("gradsyncctl");
  if (line.positionals.empty()) {
    return absl::InvalidArgumentError("a command is missing, such as jobs or status");
  }
  if (!is_known) return absl::InvalidArgumentError("unknown command " + Quote(options.command));
  for (const CommandSpec& other : commands) {
    if (&other != &*command && other.own_flag && line.given_flags.contains(other.own_flag->name)) {
      return absl::InvalidArgumentError(
          absl::StrCat(other.own_flag->name, " is only for ", other.name));
    }
  }
  if (options.port > UINT16_MAX) return absl::InvalidArgumentError("--port must be at most 65535");
  GRADSYNC_RETURN_IF_ERROR(ReadJob(line, *command, options));
  if (!IsUtf8(options.job) || !IsUtf8(options.reason)) {
    return absl::InvalidArgumentError("a job's name and a reason must be UTF-8");
  }
  GRADSYNC_RETURN_IF_ERROR(ReadConnection(admin_token, options));
  return options;
}

}  // namespace gradsync::server
