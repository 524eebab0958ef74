// The command lines of gradsyncd and gradsyncctl.
#ifndef GRADSYNC_SERVER_FLAGS_FLAGS_H_
#define GRADSYNC_SERVER_FLAGS_FLAGS_H_

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace gradsync::server {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

struct CommandLine {
  // Empty if it was not given.
  std::string Value(const std::string& flag) const;
  // Leaves `number` alone if the flag was not given. It must be from 1 to a billion.
  absl::Status ReadNumber(const std::string& flag, std::uint32_t& number) const;
  // From the file that `flag` names, or else as by TokenFromEnvironment().
  absl::StatusOr<std::string> Token(const std::string& flag, const std::string& variable) const;

  std::map<std::string, std::string> flags;  // Such as "--job"; empty values for switches.
  std::vector<std::string> words;
};

// Takes `--flag VALUE` and `--flag=VALUE` for `valued` flags. `--help`, `-h` and `--version` are
// always switches.
absl::StatusOr<CommandLine> ParseCommandLine(std::span<char* const> arguments,
                                             const std::set<std::string>& valued,
                                             const std::set<std::string>& switches);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_FLAGS_FLAGS_H_
