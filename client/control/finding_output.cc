#include "client/control/finding_output.h"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "client/base/utf8.h"
#include "common/bounded_wait.h"
#include "common/finding_text.h"
#include "common/json.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

absl::Status Append(const std::string& path, const std::string& text) {
  std::FILE* const file = std::fopen(path.c_str(), "ae");
  if (file != nullptr) {
    const bool written = std::fwrite(text.data(), 1, text.size(), file) == text.size();
    if (std::fclose(file) == 0 && written) return absl::OkStatus();
  }
  return absl::InvalidArgumentError(absl::StrCat("cannot write the findings file ", Printable(path),
                                                 ": ", std::generic_category().message(errno)));
}

// Append(), which does not let a hung file system hold up the job. It waits for a second at most,
// and not at all while an earlier append is still blocked. The text is written whenever the file
// system comes back.
absl::Status AppendBounded(const std::string& path, const std::string& text) {
  static std::atomic<int> blocked_appends = 0;
  const bool is_hung = blocked_appends++ > 0;
  auto appended = RunDetached([path, text] {
    absl::Status status = Append(path, text);
    --blocked_appends;
    return status;
  });
  if (is_hung) return absl::OkStatus();
  if (IsReadyWithin(appended, kLongestWaitForDisk)) return appended.get();
  PrintToStderr(
      absl::StrCat("gradsync: the findings file ", Printable(path), " does not answer\n"));
  return absl::OkStatus();
}

}  // namespace

void PrintToStderr(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

absl::Status CheckFindingsFile(const WorkerOptions& options) {
  return options.findings_file.empty() ? absl::OkStatus()
                                       : AppendBounded(options.findings_file, "");
}

void ShowFinding(const v1::Notice& notice, const WorkerOptions& options) {
  // Start with a newline, because a progress bar may have left its line unfinished.
  if (!notice.quiet()) PrintToStderr(absl::StrCat("\n", RenderFinding(notice.finding())));
  if (options.findings_file.empty()) return;
  const v1::FindingRecord record =
      RecordOf(notice.finding(), PrintableExcerpt(options.job), options.generation);
  const absl::Status status = AppendBounded(options.findings_file, AsJson(record) + "\n");
  if (!status.ok()) PrintToStderr(absl::StrCat("gradsync: ", status.message(), "\n"));
}

}  // namespace gradsync::internal
