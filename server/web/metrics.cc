#include "server/web/metrics.h"

#include <prometheus/metric_family.h>
#include <prometheus/text_serializer.h>

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "common/finding_text.h"
#include "common/text.h"

namespace gradsync::server {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;
using prometheus::MetricType;

constexpr std::size_t kMaxLabelBytes = 100;

// Collects metrics. Begin() starts a metric, and Add() adds a sample to the metric last begun.
class Families {
 public:
  Families& Begin(const std::string& name, MetricType type, const char* help) {
    families_.push_back({"gradsync_" + name, help, type});
    return *this;
  }

  template <typename Number>
  void Add(Number value, Labels labels = {}) {
    prometheus::ClientMetric& metric = families_.back().metric.emplace_back();
    metric.label = std::move(labels);
    metric.counter.value = metric.gauge.value = static_cast<double>(value);
  }

  std::string Text() const { return prometheus::TextSerializer().Serialize(families_); }

 private:
  std::vector<prometheus::MetricFamily> families_;
};

void AddCounters(const Counters& counters, Families& families) {
  families.Begin("findings_total", MetricType::Counter, "Findings delivered to jobs.");
  for (int kind = v1::FindingKind_MIN + 1; kind <= v1::FindingKind_MAX; ++kind) {
    for (const auto severity : {v1::SEVERITY_NOTE, v1::SEVERITY_WARNING, v1::SEVERITY_STOP}) {
      families.Add(counters.findings[kind][severity].load(),
                   {{"kind", std::string(KindName(static_cast<v1::FindingKind>(kind)))},
                    {"severity", SeverityName(severity)}});
    }
  }
  families.Begin("refusals_total", MetricType::Counter, "Calls and connections turned away.");
  for (std::size_t reason = 0; reason < kRefusalNames.size(); ++reason) {
    families.Add(counters.refusals[reason].load(), {{"reason", kRefusalNames[reason]}});
  }
  families
      .Begin("stream_pauses_total", MetricType::Counter, "Pauses of streams that sent too much.")
      .Add(counters.pauses.load());
}

void AddJobs(std::vector<v1::JobSummary> jobs, Families& families) {
  std::ranges::stable_sort(jobs, std::greater(), &v1::JobSummary::world_size);
  jobs.resize(std::min(jobs.size(), kMaxJobsInMetrics));
  const auto each = [&](const char* name, MetricType type, const char* help, auto measure) {
    families.Begin(name, type, help);
    for (const v1::JobSummary& job : jobs) {
      families.Add(std::invoke(measure, job),
                   {{"id", job.id()}, {"name", Printable(Clip(job.name(), kMaxLabelBytes))}});
    }
  };
  each("job_ranks", MetricType::Gauge, "A job's world size.", &v1::JobSummary::world_size);
  each("job_silent_ranks", MetricType::Gauge, "A job's ranks that are frozen or cut off.",
       &v1::JobSummary::silent_ranks);
  each("job_steps_total", MetricType::Counter, "A job's steps.", &v1::JobSummary::steps);
  each("job_resumed_step", MetricType::Gauge, "The step of the snapshot that a job resumed from.",
       &v1::JobSummary::resumed_step);
  each("job_lost_seconds", MetricType::Gauge, "The time that a job lost before it resumed.",
       [](const v1::JobSummary& job) { return static_cast<double>(job.lost_ms()) / 1e3; });
  each("job_step_seconds", MetricType::Gauge, "The mean time of a job's last few steps.",
       [](const v1::JobSummary& job) { return job.step_us() / 1e6; });
  each("job_wait_seconds", MetricType::Gauge,
       "How much of a step the average rank waits for the slowest.",
       [](const v1::JobSummary& job) { return job.wait_us() / 1e6; });
}

}  // namespace

std::string RenderMetrics(std::span<const v1::JobSummary> jobs, const Counters& counters,
                          bool history_is_failing) {
  std::vector<v1::JobSummary> live;
  std::uint64_t ranks = 0;
  for (const v1::JobSummary& job : jobs) {
    if (!job.live()) continue;
    live.push_back(job);
    ranks += job.world_size();
  }
  Families families;
  families.Begin("jobs", MetricType::Gauge, "Live jobs.").Add(live.size());
  families.Begin("ranks", MetricType::Gauge, "The ranks of all live jobs.").Add(ranks);
  families.Begin("history_failing", MetricType::Gauge, "1 while history cannot be written.")
      .Add(history_is_failing);
  AddCounters(counters, families);
  AddJobs(std::move(live), families);
  return families.Text();
}

}  // namespace gradsync::server
