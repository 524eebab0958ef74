#include "server/ctl/trace.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/finding_text.h"
#include "common/json.h"

namespace gradsync::server {
namespace {

using NamedTimes = std::array<std::pair<const char*, std::uint64_t>, 4>;

// A member's mean time in each phase. A step is timed from one verdict to the next, so the
// optimizer comes first.
NamedTimes PhasesOf(const v1::StepSpan& span, int member) {
  const auto at = [&](const auto& times) { return member < times.size() ? times[member] : 0; };
  return {{{"optimizer", at(span.optimizer_us())},
           {"input", at(span.input_us())},
           {"forward", at(span.forward_us())},
           {"backward", at(span.backward_us())}}};
}

class TraceWriter {
 public:
  void AddGroup(const v1::Timeline& timeline) {
    ++process_;
    AddEvent("M", "process_name", 0,
             absl::StrCat(R"("args":{"name":)", AsJsonString("group " + timeline.group()), "}"));
    for (const std::uint32_t rank : timeline.ranks()) {
      AddEvent("M", "thread_name", ThreadOf(rank),
               absl::StrCat(R"("args":{"name":"rank )", rank, R"("})"));
    }
    // Only recent steps are kept individually. Draw the earlier ones from the overview, which has
    // the means of spans of steps.
    const std::uint64_t first_recent = timeline.recent().empty()
                                           ? std::numeric_limits<std::uint64_t>::max()
                                           : timeline.recent(0).first_step();
    std::uint64_t now = 0;
    for (const v1::StepSpan& span : timeline.overview()) {
      if (span.first_step() >= first_recent) continue;
      now += AddSpan(timeline, span, std::min(span.steps(), first_recent - span.first_step()), now);
    }
    for (const v1::StepSpan& span : timeline.recent())
      now += AddSpan(timeline, span, span.steps(), now);
    end_ = std::max(end_, now);
  }

  void AddFinding(const v1::FindingRecord& finding) {
    AddEvent("i", finding.kind(), 0,
             absl::StrCat(R"("s":"g","ts":)", end_, R"(,"args":)", AsJson(finding)));
  }

  std::string Finish() const {
    return absl::StrCat(R"({"displayTimeUnit":"ms","traceEvents":[)", events_, "\n]}\n");
  }

 private:
  // The trace's thread id for `rank` in the current group. Perfetto treats thread 0 as the
  // kernel's, and needs thread ids to be unique across processes.
  std::uint64_t ThreadOf(std::uint32_t rank) const {
    return (process_ * std::uint64_t{1'000'000}) + rank;
  }

  // Draws the first `steps` steps of `span` as one slice for each rank, from the time `start`.
  // Returns the slice's length in microseconds.
  std::uint64_t AddSpan(const v1::Timeline& timeline, const v1::StepSpan& span, std::uint64_t steps,
                        std::uint64_t start) {
    std::uint64_t step_us = span.step_us();
    for (int member = 0; member < timeline.ranks_size(); ++member) {
      std::uint64_t busy = 0;
      for (const auto& [name, us] : PhasesOf(span, member)) busy += us;
      step_us = std::max(step_us, busy);
    }
    const std::uint64_t length = step_us * steps;
    const std::string title = steps == 1
                                  ? absl::StrCat("step ", span.first_step())
                                  : absl::StrCat("steps ", span.first_step(), "-",
                                                 span.first_step() + steps - 1, ", added up");
    for (int member = 0; member < timeline.ranks_size(); ++member) {
      const std::uint64_t thread = ThreadOf(timeline.ranks(member));
      AddSlice(title, thread, start, length);
      std::uint64_t now = start;
      for (const auto& [name, us] : PhasesOf(span, member)) {
        AddSlice(name, thread, now, us * steps);
        now += us * steps;
      }
      AddSlice("wait", thread, now, start + length - now);
    }
    return length;
  }

  void AddSlice(const std::string& name, std::uint64_t thread, std::uint64_t start,
                std::uint64_t length) {
    if (length > 0)
      AddEvent("X", name, thread, absl::StrCat(R"("ts":)", start, R"(,"dur":)", length));
  }

  // `name` is not escaped for JSON, so it must not come from a user. `rest` holds the event's other
  // fields, as JSON.
  void AddEvent(const char* type, const std::string& name, std::uint64_t thread,
                const std::string& rest) {
    absl::StrAppend(&events_, events_.empty() ? "\n" : ",\n", R"({"ph":")", type, R"(","name":")",
                    name, R"(","pid":)", process_, R"(,"tid":)", thread, ",", rest, "}");
  }

  std::string events_;
  std::uint32_t process_ = 0;
  std::uint64_t end_ = 0;
};

}  // namespace

std::string RenderTrace(const v1::GetJobResponse& detail) {
  TraceWriter writer;
  for (const v1::Timeline& timeline : detail.timelines()) writer.AddGroup(timeline);
  const v1::JobKey& key = detail.job().key();
  for (const v1::Finding& finding : detail.job().findings()) {
    writer.AddFinding(RecordOf(finding, key.name(), key.generation()));
  }
  return writer.Finish();
}

}  // namespace gradsync::server
