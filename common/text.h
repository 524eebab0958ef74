// Helpers for messages to people. They make text from another process safe to print, and format
// counts, sizes, times and signals.
#ifndef GRADSYNC_COMMON_TEXT_H_
#define GRADSYNC_COMMON_TEXT_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace gradsync {

bool IsUtf8(const std::string& text);

// Returns `text` with its control characters, including newlines, written as escapes. The result is
// safe to print on a terminal.
std::string Printable(std::string_view text);

// Returns at most `max_bytes` of the UTF-8 `text`, followed by "..." if anything was cut off. Never
// splits a character.
std::string Clip(std::string_view text, std::size_t max_bytes);

// Returns `name` in double quotes, clipped to 200 bytes and passed through Printable().
std::string Quote(std::string_view name);

// Returns `count` and `noun`, with a plural "s" if needed: "1 step" or "4 steps".
std::string Count(std::uint64_t count, std::string_view noun);

// Such as "96 bytes" or "1.5 MiB".
std::string DescribeBytes(std::uint64_t bytes);

// Such as "250 ms", "12 s" or "30 min".
std::string DescribeDuration(std::chrono::nanoseconds duration);

// Such as "2026-12-25T18:48:50Z".
std::string DescribeDate(std::int64_t unix_ms);

// Such as "SIGKILL (signal 9)", by Linux's numbering.
std::string DescribeSignal(std::uint32_t signal);

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_TEXT_H_
