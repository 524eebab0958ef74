#include "server/ctl/job_table.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "common/text.h"
#include "server/core/job/status.h"
#include "server/ctl/status_text.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kMaxNameColumnBytes = 40;
constexpr std::size_t kMaxHeadlineBytes = 80;

using Row = std::array<std::string, 10>;

std::string DescribeStepTime(const v1::JobSummary& job) {
  return job.step_us() == 0 ? "-" : DescribeDuration(std::chrono::microseconds(job.step_us()));
}

std::string DescribeWaitShare(const v1::JobSummary& job) {
  if (job.step_us() == 0) return "-";
  return absl::StrCat(std::uint64_t{std::min(job.wait_us(), job.step_us())} * 100 / job.step_us(),
                      "%");
}

Row RowOf(const v1::JobSummary& job) {
  return {
      Printable(job.id()),
      Printable(Clip(job.name(), kMaxNameColumnBytes)) +
          (job.generation() > 0 ? absl::StrCat(" #", job.generation()) : ""),
      StateName(job.state()),
      absl::StrCat(job.world_size()),
      DescribeDate(job.started_unix_ms()),
      DescribeDuration(std::chrono::milliseconds(job.last_seen_unix_ms() - job.started_unix_ms())),
      absl::StrCat(job.steps()),
      DescribeStepTime(job),
      DescribeWaitShare(job),
      Printable(Clip(job.headline(), kMaxHeadlineBytes))};
}

std::size_t CharactersIn(const std::string& utf8) {
  return std::ranges::count_if(utf8, [](unsigned char byte) { return (byte & 0xC0U) != 0x80U; });
}

}  // namespace

std::string RenderJobs(const v1::ListJobsResponse& list) {
  if (list.jobs().empty()) return "no jobs\n";
  std::vector<Row> rows = {
      {"ID", "NAME", "STATE", "RANKS", "STARTED", "RAN", "STEPS", "STEP", "WAIT", "LAST PROBLEM"}};
  for (const v1::JobSummary& job : list.jobs()) rows.push_back(RowOf(job));
  std::array<std::size_t, std::tuple_size_v<Row>> widths = {};
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i)
      widths[i] = std::max(widths[i], CharactersIn(row[i]));
  }
  std::string text;
  for (const Row& row : rows) {
    for (std::size_t i = 0; i < row.size(); ++i) {
      absl::StrAppend(&text, row[i], std::string(widths[i] + 2 - CharactersIn(row[i]), ' '));
    }
    absl::StripTrailingAsciiWhitespace(&text);
    text += "\n";
  }
  return text;
}

std::string RenderProgress(const v1::JobSummary& job) {
  std::string text = absl::StrCat(DescribeDate(job.last_seen_unix_ms()), " ",
                                  NameJob(job.name(), job.generation(), job.id()), ": ",
                                  StateName(job.state()), ", ", Count(job.steps(), "step"));
  if (job.step_us() > 0) {
    absl::StrAppend(&text, ", ", DescribeStepTime(job), " each, ", DescribeWaitShare(job),
                    " waiting");
  }
  if (job.silent_ranks() > 0)
    absl::StrAppend(&text, ", ", Count(job.silent_ranks(), "silent rank"));
  return text + "\n";
}

}  // namespace gradsync::server
