#include "server/flags/flags.h"

#include <algorithm>
#include <cstddef>
#include <limits>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/secrets.h"
#include "common/text.h"

namespace gradsync::server {
absl::StatusOr<CommandLine> ParseCommandLine(std::span<char* const> arguments,
                                             const std::set<std::string>& valued,
                                             const std::set<std::string>& switches) {
  CommandLine line;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string argument = arguments[i];
    if (!argument.starts_with('-')) {
      line.words.push_back(argument);
      continue;
    }
    const std::size_t equals = argument.find('=');
    const std::string name = argument == "-h" ? "--help" : argument.substr(0, equals);
    std::string value;
    if (valued.contains(name)) {
      if (equals != std::string::npos) {
        value = argument.substr(equals + 1);
      } else if (i + 1 < arguments.size() && !std::string(arguments[i + 1]).starts_with("--")) {
        value = arguments[++i];
      }
      if (value.empty()) return absl::InvalidArgumentError(name + " needs a value");
    } else if (!switches.contains(name) && name != "--help" && name != "--version") {
      const bool is_token = name.ends_with("token");
      return absl::InvalidArgumentError(absl::StrCat(
          "unknown flag ", Printable(name),
          is_token ? "; a process list would show it, so give a token in a file" : ""));
    } else if (equals != std::string::npos) {
      return absl::InvalidArgumentError(name + " takes no value");
    }
    line.flags[name] = value;
  }
  return line;
}

std::string CommandLine::Value(const std::string& flag) const {
  const auto found = flags.find(flag);
  return found == flags.end() ? "" : found->second;
}

absl::Status CommandLine::ReadNumber(const std::string& flag, std::uint32_t& number) const {
  constexpr std::uint32_t kLargest = 1'000'000'000;
  const std::string text = Value(flag);
  if (text.empty() || (absl::SimpleAtoi(text, &number) && number >= 1 && number <= kLargest)) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrCat(flag, " takes a whole number from 1 to ", kLargest, ", not ", Quote(text)));
}

absl::StatusOr<std::string> CommandLine::Token(const std::string& flag,
                                               const std::string& variable) const {
  return flags.contains(flag) ? ReadTokenFile(flag, Value(flag)) : TokenFromEnvironment(variable);
}

}  // namespace gradsync::server
