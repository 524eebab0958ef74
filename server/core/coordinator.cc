#include "server/core/coordinator.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/secrets.h"
#include "common/status_macros.h"
#include "common/text.h"
#include "server/core/job/job.h"
#include "server/core/job/status.h"
#include "server/core/state/validation.h"

namespace gradsync::server {
namespace {

// A longer gap between events means that the coordinator was suspended or starved. The ranks'
// messages are then waiting to be read, so the gap must not count as their silence.
constexpr Duration kLongestEventGap = std::chrono::milliseconds(500);
constexpr std::size_t kIdDigits = 12;

// Identifies a launch across its generations. Using a digest as the key means that the time a
// lookup takes reveals nothing about another job's secret.
std::string LaunchDigest(const v1::JobKey& key) {
  return Digest(
      absl::StrCat(key.launch_id(), "/", key.name().size(), "/", key.name(), key.secret()));
}

std::string DescribeJobKey(const v1::JobKey& key) {
  return absl::StrCat("job ", Quote(key.name()),
                      key.generation() == 0 ? "" : absl::StrCat(", generation ", key.generation()));
}

}  // namespace

Coordinator::Coordinator(std::string pid_space, const Limits& limits)
    : pid_space_(std::move(pid_space)), limits_(limits) {}

Coordinator::~Coordinator() = default;

void Coordinator::Expect(HistoryRecord interrupted) {
  HistoryRecord& kept = interrupted_[interrupted.key_digest];
  kept = std::move(interrupted);
}

void Coordinator::AdvanceClock(Time now) {
  clock_ += std::min(now - last_event_.value_or(now), kLongestEventGap);
  last_event_ = now;
}

Effects Coordinator::OnStreamOpened(StreamId stream, Time now) {
  AdvanceClock(now);
  awaiting_hello_[stream] = clock_;
  Effects effects;
  if (awaiting_hello_.size() > limits_.unregistered) {
    // A real rank says hello at once, so the oldest stream is the least likely to be a rank's.
    const StreamId oldest = awaiting_hello_.extract(awaiting_hello_.begin()).key();
    Refuse(
        oldest,
        absl::UnavailableError(absl::StrCat("more than ", limits_.unregistered,
                                            " streams have yet to say hello (--max-unregistered)")),
        effects);
  }
  return effects;
}

Effects Coordinator::OnMessage(StreamId stream, v1::AttachRequest message, Time now) {
  AdvanceClock(now);
  Effects effects;
  if (const auto found = jobs_by_stream_.find(stream); found != jobs_by_stream_.end()) {
    Job& job = *found->second;
    job.OnMessage(stream, std::move(message), clock_, effects);
    AfterJobEvent(job, effects);
  } else if (awaiting_hello_.erase(stream) > 0) {
    const absl::Status status = OnFirstMessage(stream, message, effects);
    if (!status.ok()) Refuse(stream, status, effects);
  }
  return effects;
}

template <typename Hello>
absl::StatusOr<Job*> Coordinator::JobFor(const Hello& hello, Effects& effects) {
  const v1::JobKey& key = hello.job();
  const bool returning = hello.attempt().number() > 0;
  bool restarts = false;
  if (const auto found = latest_by_launch_.find(LaunchDigest(key));
      found != latest_by_launch_.end()) {
    Job& latest = *found->second;
    const v1::JobKey& known = latest.key();
    const bool live = latest.has_streams();
    // Without a launch id, a rank that comes late to an ended job cannot be told from a new run of
    // the same name, so its hello starts a new job.
    if (live || key.launch_id() != 0 || returning) {
      if (key.generation() < known.generation()) {
        return absl::FailedPreconditionError(
            absl::StrCat("generation ", key.generation(), " of job ", Quote(key.name()),
                         " has been superseded by generation ", known.generation()));
      }
      if (key.generation() > known.generation()) {
        restarts = true;
        latest.Supersede(key.generation(), effects);
        if (live) AfterJobEvent(latest, effects);
      } else if (key.world_size() == known.world_size()) {
        if (live) return &latest;
        if (latest.Expects(hello)) {
          std::erase(ended_, latest.id());
          return &latest;
        }
      } else if (live) {
        return absl::FailedPreconditionError(
            absl::StrCat(DescribeJobKey(known), " has a world size of ", known.world_size(),
                         ", not ", key.world_size()));
      }
    }
  }
  GRADSYNC_RETURN_IF_ERROR(Admit(key, returning || restarts));
  effects.log.push_back(
      {absl::StrCat(DescribeJobKey(key), ": started, with ", Count(key.world_size(), "rank"))});
  return &StartJob(key, returning);
}

absl::Status Coordinator::Admit(const v1::JobKey& key, bool returning) const {
  if (limits_.needs_secret && key.launch_id() == 0 && key.secret().empty()) {
    return absl::FailedPreconditionError(
        "this coordinator keeps jobs apart, so a job needs a secret of its own; give all its ranks "
        "the same random GRADSYNC_JOB_SECRET, or start it with `gradsync run`");
  }
  std::uint64_t jobs = 0;
  std::uint64_t ranks = 0;
  for (const auto& [id, job] : jobs_) {
    if (!job->has_streams()) continue;
    // A returning job may share its name. Otherwise anyone could end a job by taking the name while
    // the coordinator restarts.
    if (!returning && job->key().name() == key.name()) {
      return absl::AlreadyExistsError(absl::StrCat("the name ", Quote(key.name()),
                                                   " is taken by another job on this coordinator"));
    }
    ++jobs;
    ranks += job->key().world_size();
  }
  if (jobs >= limits_.jobs) {
    return absl::ResourceExhaustedError(
        absl::StrCat("it serves ", Count(jobs, "job"), ", which is its limit (--max-jobs)"));
  }
  if (ranks + key.world_size() > limits_.ranks) {
    return absl::ResourceExhaustedError(
        absl::StrCat("it serves ", Count(ranks, "rank"), ", and ", key.world_size(),
                     " more would pass its limit of ", limits_.ranks, " (--max-ranks)"));
  }
  return absl::OkStatus();
}

Job& Coordinator::StartJob(const v1::JobKey& key, bool returning) {
  const std::uint64_t id = ++last_job_id_;
  const std::string launch = LaunchDigest(key);
  HistoryRecord origin{.key_digest = Digest(absl::StrCat(launch, "/", key.generation()))};
  const auto earlier = interrupted_.extract(origin.key_digest);
  if (earlier && (returning || key.launch_id() != 0)) {
    origin = earlier.mapped();
  } else {
    origin.job.set_id(Digest(absl::StrCat(launch, "/", unix_ms_, "/", id)).substr(0, kIdDigits));
    origin.job.set_started_unix_ms(unix_ms_);
  }
  jobs_[id] = std::make_unique<Job>(id, key, std::move(origin), unix_ms_);
  return *(latest_by_launch_[launch] = jobs_[id].get());
}

absl::Status Coordinator::OnFirstMessage(StreamId stream, const v1::AttachRequest& message,
                                         Effects& effects) {
  Job* job = nullptr;
  const std::uint64_t last_job_id = last_job_id_;
  if (message.has_hello()) {
    const v1::Hello& hello = message.hello();
    GRADSYNC_RETURN_IF_ERROR(ValidateHello(hello));
    GRADSYNC_ASSIGN_OR_RETURN(job, JobFor(hello, effects));
    const bool local = !pid_space_.empty() && hello.pid_space() == pid_space_;
    GRADSYNC_RETURN_IF_ERROR(job->Attach(stream, hello, local, clock_, effects));
  } else if (message.has_launcher_hello()) {
    GRADSYNC_RETURN_IF_ERROR(ValidateLauncherHello(message.launcher_hello()));
    GRADSYNC_ASSIGN_OR_RETURN(job, JobFor(message.launcher_hello(), effects));
    GRADSYNC_RETURN_IF_ERROR(job->Attach(stream, message.launcher_hello(), clock_, effects));
  } else {
    return Malformed("a stream must open with a hello");
  }
  jobs_by_stream_[stream] = job;
  if (job->id() > last_job_id) effects.records.push_back(job->NewRecord(clock_));
  AfterJobEvent(*job, effects);
  return absl::OkStatus();
}

void Coordinator::Refuse(StreamId stream, const absl::Status& reason, Effects& effects) {
  effects.closes.push_back({stream, reason});
  effects.log.push_back({absl::StrCat("refused a stream: ", reason.message())});
}

Effects Coordinator::OnUnparsable(StreamId stream, Time now) {
  AdvanceClock(now);
  Effects effects;
  const absl::Status problem = Malformed("the bytes do not parse as a gradsync.v1.AttachRequest");
  if (const auto found = jobs_by_stream_.find(stream); found != jobs_by_stream_.end()) {
    Job& job = *found->second;
    job.OnMalformed(stream, problem, clock_, effects);
    AfterJobEvent(job, effects);
  } else if (awaiting_hello_.erase(stream) > 0) {
    Refuse(stream, problem, effects);
  }
  return effects;
}

Effects Coordinator::OnStreamBroken(StreamId stream, Time now) {
  AdvanceClock(now);
  Effects effects;
  awaiting_hello_.erase(stream);
  if (const auto attached = jobs_by_stream_.extract(stream)) {
    attached.mapped()->OnStreamBroken(stream, clock_, effects);
    AfterJobEvent(*attached.mapped(), effects);
  }
  return effects;
}

Effects Coordinator::OnProcessGone(const ProcessProbe& probe, Time now) {
  AdvanceClock(now);
  Effects effects;
  if (const auto found = jobs_.find(probe.job); found != jobs_.end()) {
    Job& job = *found->second;
    const bool live = job.has_streams();
    job.OnProcessGone(probe.rank, clock_, effects);
    if (live) AfterJobEvent(job, effects);
  }
  return effects;
}

Effects Coordinator::OnTick(Time now) {
  AdvanceClock(now);
  Effects effects;
  std::erase_if(awaiting_hello_, [&](const auto& waiting) {
    if (clock_ - waiting.second < kHelloDeadline) return false;
    Refuse(waiting.first, Malformed("no hello came within ", kHelloDeadline.count(), " s"),
           effects);
    return true;
  });
  std::vector<Job*> live;
  for (const auto& [id, job] : jobs_) {
    if (job->has_streams()) live.push_back(job.get());
  }
  for (Job* job : live) {
    job->OnTick(clock_, effects);
    AfterJobEvent(*job, effects);
  }
  return effects;
}

void Coordinator::AfterJobEvent(Job& job, Effects& effects) {
  for (const Close& close : effects.closes) jobs_by_stream_.erase(close.stream);
  if (job.has_streams()) return;
  effects.log.push_back({absl::StrCat(DescribeJobKey(job.key()), ": ", StateName(job.state()))});
  effects.records.push_back(SnapshotOf(job));
  ended_.push_back(job.id());
  if (ended_.size() <= kEndedJobsKept) return;
  const auto oldest = jobs_.extract(ended_.front());
  ended_.pop_front();
  std::erase_if(latest_by_launch_,
                [&](const auto& entry) { return entry.second == oldest.mapped().get(); });
}

}  // namespace gradsync::server
