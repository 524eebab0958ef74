// gradsyncctl, the command-line tool that shows and stops jobs.

#include <iostream>
#include <string>
#include <variant>
#include <vector>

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

int Main(const std::vector<std::string>& arguments) {
  const auto request = ReadCtlOptions(arguments);
  if (!request.ok()) {
    PrintError(request.status().message());
    std::cerr << "Try gradsyncctl --help.\n";
    return kExitUsage;
  }
  if (const auto* help = std::get_if<HelpText>(&*request)) return ExitCodeOf(Print(help->text));
  return ExitCodeOf(RunCommand(*std::get_if<CtlOptions>(&*request)));
}

}  // namespace
}  // namespace gradsync::server

int main(int argc, char** argv) { return gradsync::server::Main({argv + 1, argv + argc}); }
