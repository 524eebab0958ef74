// Command-line parsing for gradsyncd and gradsyncctl.
//
// A program lists its flags once, as `Flag`s, and that list serves both for parsing and for the
// help text. CLI11 does the work. It is slow to compile, so only flags.cc includes it.
#ifndef GRADSYNC_SERVER_FLAGS_FLAGS_H_
#define GRADSYNC_SERVER_FLAGS_FLAGS_H_

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"

namespace gradsync::server {

inline constexpr int kExitFailure = 1;
inline constexpr int kExitUsage = 2;

struct Flag {
  std::string name;        // Such as "--listen".
  std::string value_name;  // Stands for the value in the help text, such as "HOST:PORT".
  // The variable that receives the value. It is left alone if the flag is not given. A bool makes
  // the flag a switch, a string is never set to empty, and a number must be from 1 to a billion.
  std::variant<bool*, std::string*, std::uint32_t*> target;
  std::string help;  // May have line breaks.
};

// What a command line holds apart from the values of its flags.
struct CommandLine {
  bool wants_help = false;
  bool wants_version = false;
  std::set<std::string> given_flags;  // Their names.
  std::vector<std::string> positionals;
};

// Parses `arguments`, which exclude the program's name, and stores each flag's value in its target.
// Accepts `--flag VALUE` and `--flag=VALUE`. If a flag is repeated, its last value counts.
// `--help`,
// `-h` and `--version` are always accepted.
//
// Fails with INVALID_ARGUMENT. The error for an unknown flag never quotes that flag's value, which
// could be a token.
absl::StatusOr<CommandLine> ParseCommandLine(std::span<const Flag> flags,
                                             std::span<const std::string> arguments);

// The lines of a help text that describe `flags`.
std::string DescribeFlags(std::span<const Flag> flags);

// The answer to --help or --version. The program prints `text` and exits with 0.
struct HelpText {
  std::string text;
};

HelpText VersionOf(const std::string& program);

// A flag that names a file with a token in it. No flag takes the token itself, because any user of
// the host can read a process's arguments.
struct TokenFileFlag {
  Flag AsFlag(const std::string& help);
  // Reads the token from `file` if the flag was given, or else as TokenFromEnvironment() does. The
  // result is empty if neither provides a token.
  absl::StatusOr<std::string> Read() const;

  std::string name;
  std::string variable;
  std::string file;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_FLAGS_FLAGS_H_
