#include "server/service/dispatcher.h"

#include <spdlog/spdlog.h>

#include <chrono>
#include <utility>
#include <vector>

#include "common/protocol.h"
#include "server/os/process.h"

namespace gradsync::server {
namespace {

spdlog::level::level_enum LevelOf(v1::Severity severity) {
  if (severity == v1::SEVERITY_STOP) return spdlog::level::err;
  return severity == v1::SEVERITY_WARNING ? spdlog::level::warn : spdlog::level::info;
}

absl::Status ShuttingDown() { return absl::UnavailableError("the coordinator is shutting down"); }

}  // namespace

Dispatcher::Dispatcher(const Limits& limits, RecordSink record_sink)
    : record_sink_(std::move(record_sink)), core_(PidSpace(), limits) {}

void Dispatcher::Expect(HistoryRecord interrupted) {
  const MutexLock lock(mutex_);
  core_.Expect(std::move(interrupted));
}

template <typename Event>
void Dispatcher::Apply(Event event) {
  Effects effects;
  Outboxes::Touched touched;
  std::function<void()> await_storage;
  Outboxes::Ticket ticket = 0;
  {
    const MutexLock lock(mutex_);
    core_.SetDate(std::chrono::system_clock::now().time_since_epoch() /
                  std::chrono::milliseconds(1));
    effects = event(core_, std::chrono::steady_clock::now());
    if (record_sink_ && !effects.records.empty()) {
      await_storage = record_sink_(std::move(effects.records));
    }
    if (await_storage) ticket = outboxes_.HoldFindings();
    touched = outboxes_.Deliver(effects);
  }
  for (const std::shared_ptr<Outbox>& outbox : touched) outbox->Flush();
  if (await_storage) {
    await_storage();
    SendHeldFindings(ticket);
  }
  for (const LogEntry& entry : effects.log) spdlog::log(LevelOf(entry.severity), "{}", entry.text);
  for (const ProcessProbe& probe : effects.probes) Probe(probe);
}

void Dispatcher::SendHeldFindings(Outboxes::Ticket ticket) {
  Outboxes::Touched touched;
  {
    const MutexLock lock(mutex_);
    touched = outboxes_.Release(ticket);
  }
  for (const std::shared_ptr<Outbox>& outbox : touched) outbox->Flush();
}

void Dispatcher::Probe(const ProcessProbe& probe) {
  if (ProcessIsGone(probe.pid))
    Apply([&](Coordinator& core, Time now) { return core.OnProcessGone(probe, now); });
}

StreamId Dispatcher::Open(std::shared_ptr<Outbox> outbox) {
  StreamId stream = 0;
  Apply([&](Coordinator& core, Time now) {
    mutex_.AssumeHeld();
    stream = ++last_stream_;
    outboxes_.Add(stream, std::move(outbox));
    return shut_down_ ? Effects{.closes = {{stream, ShuttingDown()}}}
                      : core.OnStreamOpened(stream, now);
  });
  spdlog::debug("stream {} opened", stream);
  return stream;
}

void Dispatcher::OnMessage(StreamId stream, v1::AttachRequest message) {
  Apply(
      [&](Coordinator& core, Time now) { return core.OnMessage(stream, std::move(message), now); });
}

void Dispatcher::OnUnparsable(StreamId stream) {
  Apply([&](Coordinator& core, Time now) { return core.OnUnparsable(stream, now); });
}

void Dispatcher::OnBroken(StreamId stream) {
  spdlog::debug("stream {} ended", stream);
  Apply([&](Coordinator& core, Time now) {
    mutex_.AssumeHeld();
    Effects effects = shut_down_ ? Effects() : core.OnStreamBroken(stream, now);
    effects.closes.push_back({stream, absl::CancelledError("the stream ended without a goodbye")});
    return effects;
  });
}

void Dispatcher::Tick() {
  Apply([&](Coordinator& core, Time now) { return core.OnTick(now); });
}

void Dispatcher::ShutDown() {
  Apply([&](Coordinator& /*core*/, Time /*now*/) {
    mutex_.AssumeHeld();
    shut_down_ = true;
    Effects effects;
    for (const StreamId stream : outboxes_.streams())
      effects.closes.push_back({stream, ShuttingDown()});
    return effects;
  });
}

void Dispatcher::Snapshot() {
  for (const v1::JobSummary& job :
       Inspect([](const Coordinator& core) { return core.Summaries(""); })) {
    if (!job.live()) continue;
    Apply([&](Coordinator& core, Time /*now*/) {
      Effects effects;
      if (auto record = core.Snapshot(job.id()); record.ok())
        effects.records.push_back(*std::move(record));
      return effects;
    });
  }
}

absl::StatusOr<v1::JobSummary> Dispatcher::Abort(const std::string& id, const std::string& reason) {
  absl::StatusOr<v1::JobSummary> outcome;
  Apply([&](Coordinator& core, Time /*now*/) {
    Effects effects;
    outcome = core.Abort(id, reason, effects);
    return effects;
  });
  return outcome;
}

absl::Status Dispatcher::RequestStacks(const std::string& id) {
  absl::Status outcome;
  Apply([&](Coordinator& core, Time /*now*/) {
    Effects effects;
    outcome = core.RequestStacks(id, effects);
    return effects;
  });
  return outcome;
}

}  // namespace gradsync::server
