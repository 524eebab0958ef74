// gradsyncctl's command line.
#ifndef GRADSYNC_SERVER_CTL_OPTIONS_H_
#define GRADSYNC_SERVER_CTL_OPTIONS_H_

#include <cstdint>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "common/tls.h"
#include "server/flags/flags.h"

namespace gradsync::server {

struct CtlOptions {
  std::string command;
  std::string job;  // An id or a name; empty for all.
  bool json = false;
  std::string coordinator;  // With no `data_dir` either, this user's own are asked.
  std::string data_dir;
  std::string admin_token;
  TlsFiles tls;
  std::string reason;
  std::string output;
  std::uint32_t last = 20;
  std::uint32_t interval_seconds = 2;
};

absl::StatusOr<CommandLine> ParseCtlCommandLine(std::span<char* const> arguments);

// Also reads the environment and the token's file.
absl::StatusOr<CtlOptions> ReadCtlOptions(const CommandLine& line);

// For the command on `line`, or else for the program.
std::string CtlUsage(const CommandLine& line);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CTL_OPTIONS_H_
