#include "common/text.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/time/time.h"
#include "google/protobuf/stubs/common.h"

#if GOOGLE_PROTOBUF_VERSION >= 4022000
#include <utf8_validity.h>
#endif

namespace gradsync {
namespace {

constexpr std::size_t kMaxQuotedBytes = 200;

constexpr auto kSignalNames = std::to_array<const char*>(
    {"",          "SIGHUP",  "SIGINT",    "SIGQUIT", "SIGILL",   "SIGTRAP", "SIGABRT", "SIGBUS",
     "SIGFPE",    "SIGKILL", "SIGUSR1",   "SIGSEGV", "SIGUSR2",  "SIGPIPE", "SIGALRM", "SIGTERM",
     "SIGSTKFLT", "SIGCHLD", "SIGCONT",   "SIGSTOP", "SIGTSTP",  "SIGTTIN", "SIGTTOU", "SIGURG",
     "SIGXCPU",   "SIGXFSZ", "SIGVTALRM", "SIGPROF", "SIGWINCH", "SIGIO",   "SIGPWR",  "SIGSYS"});

bool IsContinuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0U) == 0x80U; }

// If `text` starts with a Unicode character that changes the direction of writing or breaks the
// line, returns its code point. Otherwise returns zero. In UTF-8 all such characters take three
// bytes, except the Arabic letter mark, which takes two.
char32_t LayoutControlAt(std::string_view text) {
  if (text.starts_with("\xD8\x9C")) return 0x061C;
  if (text.size() < 3 || text[0] != '\xE2' || !IsContinuation(text[1]) ||
      !IsContinuation(text[2])) {
    return 0;
  }
  const auto bits = [&](std::size_t i) { return static_cast<unsigned char>(text[i]) & 0x3FU; };
  const char32_t code = 0x2000U | (bits(1) << 6U) | bits(2);
  const bool controls = code == 0x200E || code == 0x200F || (code >= 0x2028 && code <= 0x202E) ||
                        (code >= 0x2066 && code <= 0x2069);
  return controls ? code : 0;
}

}  // namespace

bool IsUtf8(const std::string& text) {
#if GOOGLE_PROTOBUF_VERSION >= 4022000
  return utf8_range::IsStructurallyValid(text);
#else
  return google::protobuf::internal::IsStructurallyValidUTF8(text);
#endif
}

std::string Printable(std::string_view text) {
  std::string printable;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == '\n') {
      printable += "\\n";
    } else if (byte < 0x20 || byte == 0x7F) {
      absl::StrAppend(&printable, "\\x", absl::Hex(byte, absl::kZeroPad2));
    } else if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // U+0080 to U+009F are controls too.
      absl::StrAppend(&printable, "\\x", absl::Hex(next, absl::kZeroPad2));
      ++i;
    } else if (const std::uint32_t control = LayoutControlAt(text.substr(i)); control != 0) {
      absl::StrAppend(&printable, "\\u", absl::Hex(control, absl::kZeroPad4));
      i += control < 0x800 ? 1 : 2;
    } else {
      printable += text[i];
    }
  }
  return printable;
}

std::string Clip(std::string_view text, std::size_t max_bytes) {
  if (text.size() <= max_bytes) return std::string(text);
  while (max_bytes > 0 && IsContinuation(text[max_bytes])) --max_bytes;
  return std::string(text.substr(0, max_bytes)) + "...";
}

std::string Quote(std::string_view name) {
  return absl::StrCat("\"", Printable(Clip(name, kMaxQuotedBytes)), "\"");
}

std::string Count(std::uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", std::string(noun), count == 1 ? "" : "s");
}

std::string DescribeBytes(std::uint64_t bytes) {
  if (bytes < 1024) return Count(bytes, "byte");
  auto size = static_cast<double>(bytes) / 1024;
  for (const char* unit : {"KiB", "MiB"}) {
    if (size < 1024) return absl::StrFormat("%.1f %s", size, unit);
    size /= 1024;
  }
  return absl::StrFormat("%.1f GiB", size);
}

std::string DescribeDuration(std::chrono::nanoseconds duration) {
  const auto milliseconds = std::chrono::round<std::chrono::milliseconds>(duration).count();
  const auto seconds = std::chrono::round<std::chrono::seconds>(duration).count();
  if (milliseconds < 1000) return absl::StrCat(milliseconds, " ms");
  if (seconds < 120) return absl::StrCat(seconds, " s");
  return absl::StrCat(std::chrono::round<std::chrono::minutes>(duration).count(), " min");
}

std::string DescribeSignal(std::uint32_t signal) {
  if (signal >= kSignalNames.size()) return absl::StrCat("signal ", signal);
  return absl::StrCat(kSignalNames[signal], " (signal ", signal, ")");
}

std::string DescribeDate(std::int64_t unix_ms) {
  return absl::FormatTime("%Y-%m-%dT%H:%M:%SZ", absl::FromUnixMillis(unix_ms), absl::UTCTimeZone());
}

}  // namespace gradsync
