#include "client/python/native/stack_text.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <system_error>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace gradsync::internal {
namespace {

constexpr std::size_t kMaxUserFrames = 6;
constexpr std::size_t kMaxLibraryFrames = 3;
constexpr std::size_t kMaxThreads = 3;

// The frames of one thread that are worth showing, innermost first.
struct ThreadFrames {
  std::vector<std::string> user;
  std::vector<std::string> library;  // Only those called from the user's innermost frame.
};

bool IsLibrary(absl::string_view file, std::span<const std::string> prefixes) {
  return absl::StartsWith(file, "<frozen") || absl::StrContains(file, "-packages/") ||
         std::ranges::any_of(prefixes,
                             [&](const auto& prefix) { return absl::StartsWith(file, prefix); });
}

// Adds a frame to `thread`, if it is to be shown. `frame` is a line of the dump from the file's
// name on, such as: train.py", line 8 in main The user's files are named relative to `directory`.
void AddFrame(absl::string_view frame, std::span<const std::string> library_prefixes,
              const std::string& directory, ThreadFrames& thread) {
  constexpr absl::string_view kSeparator = "\", line ";
  const std::size_t end = frame.rfind(kSeparator);
  if (end == absl::string_view::npos) return;
  absl::string_view file = frame.substr(0, end);
  const absl::string_view line_and_function = frame.substr(end + kSeparator.size());
  if (!IsLibrary(file, library_prefixes)) {
    if (thread.user.size() == kMaxUserFrames) return;
    thread.user.push_back(absl::StrCat(absl::StripPrefix(file, directory), ":", line_and_function));
  } else if (thread.user.empty() && thread.library.size() < kMaxUserFrames) {
    std::size_t longest = 0;
    for (const std::string& prefix : library_prefixes) {
      if (absl::StartsWith(file, prefix)) longest = std::max(longest, prefix.size());
    }
    thread.library.push_back(absl::StrCat(file.substr(longest), ":", line_and_function));
  }
}

}  // namespace

std::string StackText(std::string_view dump, std::span<const std::string> library_prefixes) {
  std::error_code ignored;
  const std::string directory = std::filesystem::current_path(ignored).string() + "/";
  // faulthandler lists the newest thread first, so the main thread is the last.
  std::vector<ThreadFrames> threads;
  for (absl::string_view line : absl::StrSplit(absl::string_view(dump.data(), dump.size()), '\n')) {
    if (absl::EndsWith(line, "(most recent call first):")) {
      threads.emplace_back();
    } else if (!threads.empty() && absl::ConsumePrefix(&line, "  File \"")) {
      AddFrame(line, library_prefixes, directory, threads.back());
    }
  }

  std::vector<std::string> lines;
  std::size_t shown = 0;
  for (auto thread = threads.rbegin(); thread != threads.rend() && shown < kMaxThreads; ++thread) {
    if (thread != threads.rbegin() && thread->user.empty()) continue;
    const char* const indent = shown++ == 0 ? "" : "  ";
    if (shown > 1) lines.emplace_back("another thread:");
    for (const std::string& frame : thread->user) lines.push_back(indent + frame);
    if (!thread->user.empty() && thread->library.size() > kMaxLibraryFrames) {
      thread->library.resize(kMaxLibraryFrames);
    }
    for (const std::string& frame : thread->library) {
      lines.push_back(absl::StrCat(indent, "inside ", frame));
    }
  }
  return absl::StrJoin(lines, "\n");
}

}  // namespace gradsync::internal
