#include "server/flags/flags.h"

#include <CLI/CLI.hpp>
#include <cstddef>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::server {
namespace {

constexpr std::uint32_t kLargestNumber = 1'000'000'000;
constexpr std::size_t kHelpColumn = 27;

// CLI11's own conversion would read "010" as octal.
std::uint32_t ParseNumber(const std::string& flag, const std::string& text) {
  std::uint32_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= 1 && number <= kLargestNumber) return number;
  throw CLI::ValidationError(absl::StrCat(flag, " takes a whole number from 1 to ", kLargestNumber,
                                          ", not ", Quote(text)));
}

CLI::Option* AddFlag(CLI::App& app, const Flag& flag) {
  if (bool* const* is_on = std::get_if<bool*>(&flag.target)) {
    return app.add_flag(flag.name, **is_on, flag.help);
  }
  const auto store = [&flag](const std::string& text) {
    if (std::uint32_t* const* number = std::get_if<std::uint32_t*>(&flag.target)) {
      **number = ParseNumber(flag.name, text);
    } else {
      *std::get<std::string*>(flag.target) = text;
    }
  };
  return app.add_option_function<std::string>(flag.name, store, flag.help)
      ->option_text(flag.value_name)
      ->take_last();
}

// Refuses what CLI11 would accept with a surprising meaning. An unset shell variable leaves
// `--data-dir --insecure` or `--data-dir= --insecure`, where CLI11 would take the second flag for
// the first one's value. It would also read `--insecure=` as true.
absl::Status CheckValues(const Flag& flag, std::span<const std::string> arguments) {
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (std::holds_alternative<bool*>(flag.target)) {
      if (!arguments[i].starts_with(flag.name + "=")) continue;
      return absl::InvalidArgumentError(flag.name + " takes no value");
    }
    const bool value_follows = i + 1 < arguments.size() && !arguments[i + 1].empty() &&
                               !arguments[i + 1].starts_with("--");
    if (arguments[i] == flag.name + "=" || (arguments[i] == flag.name && !value_follows)) {
      return absl::InvalidArgumentError(flag.name + " needs a value");
    }
  }
  return absl::OkStatus();
}

absl::Status UnknownFlag(const std::string& argument) {
  const std::string name = argument.substr(0, argument.find('='));
  return absl::InvalidArgumentError(absl::StrCat(
      "unknown flag ", Printable(name),
      name.ends_with("token") ? "; a process list would show it, so give a token in a file" : ""));
}

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(std::span<const Flag> flags,
                                             std::span<const std::string> arguments) {
  CommandLine line;
  CLI::App app;
  // CLI11's error for unknown arguments would quote all of them, so they are checked below.
  app.allow_extras();
  app.set_help_flag();
  app.add_flag("-h,--help", line.wants_help);
  app.add_flag("--version", line.wants_version);
  for (const Flag& flag : flags) {
    GRADSYNC_RETURN_IF_ERROR(CheckValues(flag, arguments));
    AddFlag(app, flag);
  }
  try {
    // CLI11 expects a vector of arguments in reverse order.
    app.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::ParseError& error) {
    return absl::InvalidArgumentError(error.what());
  }
  for (const std::string& argument : app.remaining()) {
    if (argument.starts_with('-')) return UnknownFlag(argument);
    line.positionals.push_back(argument);
  }
  for (const Flag& flag : flags) {
    if (app.count(flag.name) > 0) line.given_flags.insert(flag.name);
  }
  return line;
}

std::string DescribeFlags(std::span<const Flag> flags) {
  CLI::App app;
  CLI::Formatter formatter;
  formatter.column_width(kHelpColumn);
  std::string text;
  for (const Flag& flag : flags) {
    text += formatter.make_option(AddFlag(app, flag), /*is_positional=*/false);
  }
  return text;
}

HelpText VersionOf(const std::string& program) { return {program + " " GRADSYNC_VERSION "\n"}; }

Flag TokenFileFlag::AsFlag(const std::string& help) {
  return {name, "FILE", &file,
          absl::StrCat(help, "\nDefault: ", variable, "_FILE or ", variable, ".")};
}

absl::StatusOr<std::string> TokenFileFlag::Read() const {
  return file.empty() ? TokenFromEnvironment(variable) : ReadTokenFile(name, file);
}

}  // namespace gradsync::server
