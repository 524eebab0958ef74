// Asks coordinators about their jobs.

#include <google/protobuf/util/json_util.h>
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <chrono>
#include <cstdlib>
#include <iostream>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "gradsync/v1/admin.grpc.pb.h"
#include "server/flags.h"
#include "server/registry.h"
#include "server/status_text.h"

namespace gradsync::server {
namespace {

constexpr const char* kUsage =
    R"(Usage: gradsyncctl status|findings [--json] [--job NAME] [--coordinator HOST:PORT]

  status                   Show jobs, ranks, steps, plans, missing gradients and findings.
  findings                 Show only the findings, with the notes that were not printed.

  --json                   For status, a gradsync.v1.StatusReport. For findings, a
                           gradsync.v1.FindingRecord on each line.
  --job NAME               Only the jobs of this name.
  --coordinator HOST:PORT  Default: GRADSYNC_COORDINATOR, or else each of your coordinators on
                           this host.
)";

constexpr std::chrono::seconds kDeadline{5};

struct Options {
  bool findings = false;
  bool json = false;
  std::string job;
  std::string coordinator;  // Empty for the local ones.
};

absl::StatusOr<Options> ReadOptions(CommandLine line) {
  if (line.words.empty()) return absl::InvalidArgumentError("a command is missing; try \"status\"");
  const std::string& command = line.words.front();
  if (command != "status" && command != "findings") {
    return absl::InvalidArgumentError(
        absl::StrCat("unknown command ", Quote(command), "; the choices are status and findings"));
  }
  if (line.words.size() > 1) {
    return absl::InvalidArgumentError("unexpected argument " + Quote(line.words[1]));
  }
  Options options{.findings = command == "findings",
                  .json = line.flags.contains("--json"),
                  .job = line.flags["--job"],
                  .coordinator = line.flags["--coordinator"]};
  const char* from_environment = std::getenv("GRADSYNC_COORDINATOR");
  if (options.coordinator.empty() && from_environment != nullptr) {
    options.coordinator = from_environment;
  }
  if (!options.coordinator.empty()) {
    GRADSYNC_RETURN_IF_ERROR(ParseAddress(options.coordinator).status());
  }
  return options;
}

absl::StatusOr<v1::GetStatusResponse> Fetch(const std::string& address, const std::string& job) {
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetMaxReceiveMessageSize(kMaxMessageBytes);
  const auto stub = v1::AdminService::NewStub(grpc::CreateCustomChannel(
      "dns:///" + address, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(std::chrono::system_clock::now() + kDeadline);
  v1::GetStatusRequest request;
  request.set_job(job);
  v1::GetStatusResponse response;
  const grpc::Status status = stub->GetStatus(&context, request, &response);
  if (status.ok()) return response;
  const std::string reason = status.error_code() == grpc::StatusCode::DEADLINE_EXCEEDED
                                 ? absl::StrCat("no answer within ", kDeadline.count(), " s")
                                 : Printable(status.error_message());
  return absl::UnavailableError(
      absl::StrCat("cannot reach a coordinator at ", address, ": ", reason));
}

absl::StatusOr<std::vector<std::string>> Addresses(const Options& options) {
  if (!options.coordinator.empty()) return std::vector{options.coordinator};
  GRADSYNC_ASSIGN_OR_RETURN(std::vector<std::string> addresses,
                            RegisteredAddresses(DefaultRegistry()));
  if (!addresses.empty()) return addresses;
  return absl::NotFoundError(
      "you have no coordinator running on this host; name one with --coordinator HOST:PORT");
}

int Fail(const absl::Status& status) {
  std::cerr << "gradsyncctl: " << status.message() << "\n";
  return kExitFailure;
}

int Print(const v1::StatusReport& report, const Options& options) {
  std::string text;
  if (options.findings) {
    for (const v1::GetStatusResponse& status : report.coordinators()) {
      text += RenderFindings(status, options.json);
    }
  } else if (options.json) {
    google::protobuf::util::JsonPrintOptions format;
    format.add_whitespace = true;
    format.always_print_primitive_fields = true;
    format.preserve_proto_field_names = true;
    const auto status = google::protobuf::util::MessageToJsonString(report, &text, format);
    if (!status.ok()) return Fail(absl::InternalError(status.ToString()));
  } else {
    for (const v1::GetStatusResponse& status : report.coordinators()) {
      absl::StrAppend(&text, text.empty() ? "" : "\n", RenderStatus(status));
    }
  }
  std::cout << text << std::flush;
  return std::cout ? 0 : Fail(absl::InternalError("cannot write to standard output"));
}

int ShowStatus(const Options& options) {
  gpr_set_log_function([](gpr_log_func_args*) {});
  const absl::StatusOr<std::vector<std::string>> addresses = Addresses(options);
  if (!addresses.ok()) return Fail(addresses.status());
  v1::StatusReport report;
  bool any_answered = false;
  for (const std::string& address : *addresses) {
    absl::StatusOr<v1::GetStatusResponse> status = Fetch(address, options.job);
    any_answered |= status.ok();
    if (!status.ok()) {
      Fail(status.status());  // The others are still worth showing.
    } else if (options.job.empty() || !status->jobs().empty()) {
      *report.add_coordinators() = *std::move(status);
    }
  }
  if (!any_answered) return kExitFailure;
  if (report.coordinators().empty()) {
    return Fail(absl::NotFoundError("there is no job named " + Quote(options.job)));
  }
  return Print(report, options);
}

int Main(std::span<char* const> arguments) {
  const absl::StatusOr<CommandLine> line =
      ParseCommandLine(arguments, {"--job", "--coordinator"}, {"--json"});
  if (line.ok() && line->flags.contains("--help")) {
    std::cout << kUsage;
    return 0;
  }
  if (line.ok() && line->flags.contains("--version")) {
    std::cout << "gradsyncctl " GRADSYNC_VERSION "\n";
    return 0;
  }
  const absl::StatusOr<Options> options = line.ok() ? ReadOptions(*line) : line.status();
  if (options.ok()) return ShowStatus(*options);
  std::cerr << "gradsyncctl: " << options.status().message() << "\nTry gradsyncctl --help.\n";
  return kExitUsage;
}

}  // namespace
}  // namespace gradsync::server

int main(int argc, char** argv) { return gradsync::server::Main({argv + 1, argv + argc}); }
