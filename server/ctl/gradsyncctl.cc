// Asks coordinators about their jobs.

#include <span>

#include "server/ctl/commands.h"
#include "server/ctl/options.h"
#include "server/ctl/output.h"

namespace gradsync::server {
namespace {

int ExitCodeOf(const absl::Status& status) {
  if (status.ok()) return 0;
  PrintError(status.message());
  return kExitFailure;
}

int Main(std::span<char* const> arguments) {
  const absl::StatusOr<CommandLine> line = ParseCtlCommandLine(arguments);
  if (line.ok() && line->flags.contains("--help")) return ExitCodeOf(Print(CtlUsage(*line)));
  if (line.ok() && line->flags.contains("--version")) {
    return ExitCodeOf(Print("gradsyncctl " GRADSYNC_VERSION "\n"));
  }
  const absl::StatusOr<CtlOptions> options = line.ok() ? ReadCtlOptions(*line) : line.status();
  if (options.ok()) return ExitCodeOf(RunCommand(*options));
  PrintError(options.status().message());
  std::cerr << "Try gradsyncctl --help.\n";
  return kExitUsage;
}

}  // namespace
}  // namespace gradsync::server

int main(int argc, char** argv) { return gradsync::server::Main({argv + 1, argv + argc}); }
