#include "server/ctl/status_text.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/as_span.h"
#include "common/averaging.h"
#include "common/finding_text.h"
#include "common/rank_text.h"
#include "common/text.h"
#include "server/core/detectors/missing_gradients.h"
#include "server/core/job/status.h"

namespace gradsync::server {
namespace {

constexpr int kMaxRanksListedSingly = 8;
constexpr std::size_t kMaxGroupsListed = 24;
constexpr std::size_t kMaxNamesListed = 24;
constexpr std::size_t kLineWidth = 100;

// Groups items by a heading, and keeps the groups in the order in which their headings first
// appeared.
template <typename Item>
class Grouped {
 public:
  void Add(const std::string& heading, Item item) {
    const auto [position, added] = positions_.try_emplace(heading, groups_.size());
    if (added) groups_.emplace_back(heading, std::vector<Item>());
    groups_[position->second].second.push_back(std::move(item));
  }
  const std::vector<std::pair<std::string, std::vector<Item>>>& groups() const { return groups_; }

 private:
  std::map<std::string, std::size_t> positions_;
  std::vector<std::pair<std::string, std::vector<Item>>> groups_;
};

std::string DescribeActivity(const v1::RankStatus& rank) {
  // If the activity has several lines, those after the first are an error's text. Keep only the
  // last of them, which in a traceback is the error's message.
  std::string activity = rank.activity();
  while (activity.ends_with('\n')) activity.pop_back();
  if (const std::size_t first = activity.find('\n'); first != std::string::npos) {
    activity = activity.substr(0, first) + ": " + activity.substr(activity.rfind('\n') + 1);
  }
  if (rank.state() == v1::RANK_STATE_EXPECTED) return Printable(activity);
  return absl::StrCat(Count(rank.steps(), "step"), "; ", Printable(activity));
}

void AppendRanks(const v1::JobStatus& job, std::string& text) {
  if (job.ranks_size() > kMaxRanksListedSingly) {
    Grouped<std::uint32_t> alike;
    for (const v1::RankStatus& rank : job.ranks()) {
      alike.Add(DescribeActivity(rank), rank.process().rank());
    }
    for (const auto& [activity, ranks] : alike.groups()) {
      absl::StrAppend(&text, "  ", NameEveryRank(ranks), ": ", activity, "\n");
    }
    return;
  }
  for (const v1::RankStatus& rank : job.ranks()) {
    const v1::Process& process = rank.process();
    absl::StrAppend(&text, "  rank ", process.rank());
    if (!process.host().empty()) {
      absl::StrAppend(&text, " (", Printable(process.host()), ", pid ", process.pid(), ")");
    }
    absl::StrAppend(&text, ": ", DescribeActivity(rank), "\n");
  }
}

std::string DescribePlan(const v1::SetStatus& set) {
  std::vector<std::string> parts;
  for (const auto& [launch, noun] :
       {std::pair(v1::LAUNCH_EAGER, "eager bucket"), std::pair(v1::LAUNCH_HELD, "held bucket"),
        std::pair(v1::LAUNCH_DEFERRED, "deferred bucket")}) {
    std::uint64_t count = 0;
    std::uint64_t bytes = 0;
    for (const v1::BucketStatus& bucket : set.buckets()) {
      if (bucket.launch() != launch) continue;
      ++count;
      bytes += bucket.bytes();
    }
    if (count > 0)
      parts.push_back(absl::StrCat(Count(count, noun), " (", DescribeBytes(bytes), ")"));
  }
  return parts.empty() ? "no buckets" : absl::StrJoin(parts, ", ");
}

std::string DescribeRoute(const v1::SetStatus& set) {
  const v1::Route& route = set.route();
  if (route.shared_memory()) {
    return route.gloo() ? "shared memory, and Gloo between hosts" : "shared memory";
  }
  std::string text = set.backend() == v1::BACKEND_NCCL ? "NCCL" : "Gloo";
  if (!route.process_group().empty()) {
    text = absl::StrCat("the script's ", Printable(route.process_group()), " group");
  }
  if (route.obstacle().empty()) return text;
  return absl::StrCat(text, " (no shared memory: ", Printable(route.obstacle()), ")");
}

void AppendNames(const std::vector<std::string>& names, std::string& text) {
  const std::string indent = "       ";
  std::string line = indent;
  const std::size_t listed = std::min(names.size(), kMaxNamesListed);
  for (std::size_t i = 0; i < listed; ++i) {
    const std::string word = absl::StrCat(" ", names[i], i + 1 < names.size() ? "," : "");
    if (line != indent && line.size() + word.size() > kLineWidth) {
      absl::StrAppend(&text, std::exchange(line, indent), "\n");
    }
    line += word;
  }
  if (names.size() > listed) absl::StrAppend(&line, " and ", names.size() - listed, " more");
  absl::StrAppend(&text, line, "\n");
}

void AppendMissing(const v1::SetStatus& set, std::string& text) {
  if (set.missing_gradients().empty()) {
    if (set.steps() > 0) text += "    no gradient was ever missing\n";
    return;
  }
  absl::StrAppend(&text, "    ", Count(set.missing_gradients_size(), "parameter"),
                  " had no gradient:\n");
  const ModuleNames modules = ModulesOf(set);
  std::size_t groups = 0;
  std::size_t left_out = 0;
  for (const auto& [how, parameters, wasted_bytes] : ClusterMissingGradients(set)) {
    if (++groups > kMaxGroupsListed) {
      left_out += parameters.size();
      continue;
    }
    absl::StrAppend(&text, "      ", how);
    if (wasted_bytes > 0)
      absl::StrAppend(&text, "; ", DescribeBytes(wasted_bytes), " sent as zeros");
    text += "\n";
    AppendNames(modules.Fold(parameters), text);
  }
  if (left_out > 0) absl::StrAppend(&text, "      and ", left_out, " more, which --json lists\n");
}

std::string DescribeJob(const v1::JobStatus& job) {
  const v1::JobSummary& summary = job.summary();
  std::string text =
      absl::StrCat(NameJob(job.key().name(), job.key().generation(), summary.id()), ": ",
                   summary.signal() != 0 ? "ended by " + DescribeSignal(summary.signal())
                                         : StateName(job.state()),
                   ", ", Count(job.key().world_size(), "rank"));
  if (job.state() == v1::JOB_STATE_RUNNING && summary.has_since_last_step_ms()) {
    const std::chrono::milliseconds since(summary.since_last_step_ms());
    absl::StrAppend(&text, ", last step ", DescribeDuration(since), " ago");
  }
  return text;
}

void AppendParameterSet(const v1::SetStatus& set, std::string& text) {
  std::vector<std::uint32_t> ranks(set.ranks().begin(), set.ranks().end());
  std::ranges::sort(ranks);
  absl::StrAppend(&text, "  model ", Quote(set.name()), " on ", NameEveryRank(ranks), ": ",
                  Count(set.steps(), "step"), ", ", Count(set.parameter_count(), "parameter"), ", ",
                  DescribeBytes(set.bytes()), set.released() ? ", released" : "", "\n");
  if (!set.framework().empty()) {
    absl::StrAppend(&text, "    under ", Printable(set.framework()), "\n");
  } else {
    if (set.steps() > 0) {
      absl::StrAppend(&text, "    over ", DescribeRoute(set), DescribeAveraging(set.averaging()),
                      "\n");
    }
    absl::StrAppend(&text, "    plan ", set.plan_version(), ": ", DescribePlan(set), "\n");
  }
  AppendMissing(set, text);
}

}  // namespace

std::string RenderStatus(const v1::GetStatusResponse& status) {
  std::string text = status.pid() == 0 ? "history in " + Printable(status.address())
                                       : absl::StrCat("coordinator ", Printable(status.address()),
                                                      " (pid ", status.pid(), ")");
  absl::StrAppend(&text, ": ", Count(status.jobs_size(), "job"), "\n");
  for (const v1::JobStatus& job : status.jobs()) {
    absl::StrAppend(&text, "\n", DescribeJob(job), "\n");
    for (const v1::Gap& gap : job.gaps()) {
      absl::StrAppend(&text, "  gap in the record: ", Count(gap.steps(), "step"), " from step ",
                      gap.first_step(), "\n");
    }
    AppendRanks(job, text);
    for (const v1::SetStatus& set : job.sets()) AppendParameterSet(set, text);
    for (const v1::Finding& finding : job.findings()) {
      // Skip notes on missing gradients: the lines for each parameter set above say more.
      if (finding.kind() == v1::FINDING_KIND_MISSING_GRADIENT &&
          finding.severity() == v1::SEVERITY_NOTE) {
        continue;
      }
      text += RenderFinding(finding, "  ");
    }
  }
  return text;
}

std::string RenderFindings(const v1::ListFindingsResponse& list) {
  std::string text;
  std::string job_id;
  for (const v1::FindingRecord& finding : list.findings()) {
    if (std::exchange(job_id, finding.job_id()) != finding.job_id()) {
      absl::StrAppend(&text, NameJob(finding.job(), finding.generation(), job_id), "\n");
    }
    absl::StrAppend(&text, "  ", Printable(finding.time()), "\n", RenderFinding(finding, "    "));
  }
  return text.empty() ? "no findings\n" : text;
}

std::string RenderStacks(const v1::GetStacksResponse& stacks) {
  std::string text;
  for (const v1::Evidence& evidence : stacks.places()) {
    std::string lead = NameEveryRank(AsSpan(evidence.ranks())) + ": ";
    for (const std::string& line :
         std::vector<std::string>(absl::StrSplit(evidence.observation(), '\n'))) {
      absl::StrAppend(&text, std::exchange(lead, "  "), Printable(line), "\n");
    }
  }
  return text;
}

std::string NameJob(const std::string& name, std::uint32_t generation, const std::string& id) {
  return absl::StrCat("job ", Quote(name), " (", Printable(id),
                      generation > 0 ? absl::StrCat(", generation ", generation) : "", ")");
}

}  // namespace gradsync::server
