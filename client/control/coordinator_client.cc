#include "client/control/coordinator_client.h"

#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "client/control/finding_output.h"
#include "client/control/finding_status.h"
#include "client/control/hello.h"
#include "common/policy.h"
#include "common/protocol.h"
#include "common/status_macros.h"
#include "common/text.h"

namespace gradsync::internal {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// How often a blocked caller checks for an interrupt.
constexpr milliseconds kPollInterval{50};
// How long a message that is not urgent waits for others to be written with it.
constexpr milliseconds kBatchDelay{2};
// How long ExplainFailure() waits for the coordinator's finding.
constexpr seconds kExplanationWait{5};
// How long Close() waits for the coordinator to end the stream. A normal goodbye gets longer,
// because the coordinator keeps that stream open until the other ranks no longer need this one.
constexpr seconds kGoodbyeWait{5};
constexpr seconds kErrorGoodbyeWait{2};

constexpr std::size_t kMaxQueuedMessages = 4096;

// The period of TickLoop().
constexpr milliseconds kTick{100};
// After the coordinator has been silent for this long, rank 0 prints a warning.
constexpr seconds kWarnAfterSilence{5};
// After a stream has been silent for this long, it is cancelled and another is opened.
constexpr seconds kRedialAfterSilence{10};
// By default, how long a dead coordinator is given to restart.
constexpr seconds kRestartTimeout{60};
constexpr seconds kRedialTimeout{1};
constexpr milliseconds kRedialPause{10};

// Whether the coordinator ended a stream on purpose, in which case it would refuse a new stream
// too.
bool IsRefusal(const absl::Status& end) {
  return absl::IsInvalidArgument(end) || absl::IsAlreadyExists(end) ||
         absl::IsFailedPrecondition(end) || absl::IsResourceExhausted(end) ||
         absl::IsUnauthenticated(end);
}

// Whether the rank is in a wait that the coordinator should hear of more often than once a second:
// a wait for a send or receive, a wait for an operation that may be unmatched, or any long wait.
bool HasUrgentWait(const v1::Heartbeat& heartbeat) {
  const v1::Wait& wait = heartbeat.wait();
  return wait.has_transfer() || wait.request() != 0 ||
         milliseconds(wait.waited_ms()) >= kHeartbeatInterval;
}

}  // namespace

absl::StatusOr<std::shared_ptr<CoordinatorClient>> CoordinatorClient::ForRank(
    const WorkerOptions& options, CoordinatorClientCallbacks callbacks) {
  GRADSYNC_ASSIGN_OR_RETURN(v1::AttachRequest hello,
                            RankHello(options, callbacks.stack != nullptr));
  // Without a launch id, rank 0 checks the findings file. With one, the process that made the id
  // has checked the file already, and a second check would be harmful: if the file system hangs, a
  // second process that touches the file waits for the first in a way that no signal ends, and so
  // can never exit.
  if (options.rank == 0 && options.launch_id == 0) {
    GRADSYNC_RETURN_IF_ERROR(CheckFindingsFile(options));
  }
  return Open(options, std::move(hello), std::move(callbacks));
}

absl::StatusOr<std::shared_ptr<CoordinatorClient>> CoordinatorClient::ForLauncher(
    const WorkerOptions& options, const std::map<int, int>& pids,
    CoordinatorClientCallbacks callbacks) {
  return Open(options, LauncherHello(options, pids), std::move(callbacks));
}

absl::StatusOr<std::shared_ptr<CoordinatorClient>> CoordinatorClient::Open(
    const WorkerOptions& options, v1::AttachRequest hello, CoordinatorClientCallbacks callbacks) {
  GRADSYNC_ASSIGN_OR_RETURN(auto channel, callbacks.dial(options, options.connect_timeout));
  auto client =
      OwnedByThisProcess(new CoordinatorClient(options, std::move(hello), std::move(callbacks)));
  const MutexLock lock(client->mutex_);
  client->channel_ = std::move(channel);
  client->Enqueue(client->hello_);
  client->reader_ = std::thread(&CoordinatorClient::ReadLoop, client.get());
  client->writer_ = std::thread(&CoordinatorClient::WriteLoop, client.get());
  client->ticker_ = std::thread(&CoordinatorClient::TickLoop, client.get());

  while (!client->welcomed_ && client->failure_.ok()) client->inbox_changed_.Wait(client->mutex_);
  if (!client->welcomed_) return client->failure_;
  return client;
}

CoordinatorClient::CoordinatorClient(WorkerOptions options, v1::AttachRequest hello,
                                     CoordinatorClientCallbacks callbacks)
    : options_(std::move(options)), callbacks_(std::move(callbacks)), hello_(std::move(hello)) {}

CoordinatorClient::~CoordinatorClient() { Close(); }

absl::Status CoordinatorClient::status() const {
  const MutexLock lock(mutex_);
  return failure_;
}

std::optional<Finding> CoordinatorClient::stop() const {
  const MutexLock lock(mutex_);
  const std::optional<v1::Finding>& stop = journal_.stop();
  return stop ? std::optional(PublicFinding(*stop)) : std::nullopt;
}

v1::Action CoordinatorClient::ActionFor(v1::FindingKind kind) const {
  const MutexLock lock(mutex_);
  return gradsync::ActionFor(hello_.hello().settings(), kind);
}

bool CoordinatorClient::AwaitFailure() {
  const MutexLock lock(mutex_);
  while (failure_.ok()) failed_.Wait(mutex_);
  return !was_healthy_at_close_;
}

absl::Status CoordinatorClient::CheckInterrupt() {
  GRADSYNC_RETURN_IF_ERROR(status());
  if (callbacks_.interrupt) Fail(callbacks_.interrupt());
  return status();
}

void CoordinatorClient::SetConcurrent(bool concurrent) {
  const MutexLock lock(mutex_);
  declared_concurrent_ = concurrent;
}

bool CoordinatorClient::concurrent() const {
  const MutexLock lock(mutex_);
  return declared_concurrent_.value_or(used_off_main_thread_);
}

void CoordinatorClient::Enqueue(v1::AttachRequest request, bool urgent) {
  if (ended_) return;
  const bool wakes = outbox_.empty() || (urgent && !outbox_is_urgent_);
  outbox_.push_back(std::move(request));
  outbox_is_urgent_ |= urgent;
  if (wakes) outbox_changed_.NotifyOne();
}

void CoordinatorClient::EnqueueHeartbeat(v1::Heartbeat heartbeat) {
  if (channel_ == nullptr) return;
  v1::AttachRequest request;
  journal_.AddMarks(heartbeat);
  *request.mutable_heartbeat() = std::move(heartbeat);
  Enqueue(std::move(request));
}

void CoordinatorClient::Send(v1::AttachRequest request) {
  const MutexLock lock(mutex_);
  if (closing_) return;
  journal_.Record(request);
  Enqueue(std::move(request));
}

void CoordinatorClient::Offer(v1::AttachRequest request) {
  const MutexLock lock(mutex_);
  if (closing_) return;
  journal_.Record(request);
  if (outbox_.size() < kMaxQueuedMessages) Enqueue(std::move(request), /*urgent=*/false);
}

v1::PeerTransfer CoordinatorClient::NoteTransfer(v1::PeerTransfer transfer) {
  v1::AttachRequest request;
  *request.mutable_peer_transfer() = std::move(transfer);
  const MutexLock lock(mutex_);
  journal_.Record(request);
  if (!closing_) Enqueue(request);
  return request.peer_transfer();
}

std::uint64_t CoordinatorClient::Submit(v1::Operation operation) {
  const MutexLock lock(mutex_);
  // A rank that has failed will move no data, so its peers must not be told that it has reached the
  // operation.
  if (!failure_.ok()) return 0;
  if (!declared_concurrent_) used_off_main_thread_ |= gettid() != getpid();
  operation.set_concurrent(declared_concurrent_.value_or(used_off_main_thread_));
  const bool urgent = IsAnswered(operation);
  v1::AttachRequest request;
  *request.mutable_operation() = std::move(operation);
  journal_.Record(request);
  const std::uint64_t number = request.operation().request();
  Enqueue(std::move(request), urgent);
  return number;
}

bool CoordinatorClient::is_congested() const {
  const MutexLock lock(mutex_);
  return outbox_.size() >= kMaxQueuedMessages;
}

absl::Status CoordinatorClient::AwaitRoom() {
  return AwaitCondition(written_, [&] {
    mutex_.AssumeHeld();
    return outbox_.size() < kMaxQueuedMessages;
  });
}

absl::Status CoordinatorClient::RequestStop(v1::AttachRequest request) {
  Send(std::move(request));
  return AwaitCondition(failed_, [] { return false; });
}

// A new stream does not repeat the request. The marks in the next pong end the wait then.
absl::Status CoordinatorClient::AwaitMatch(std::uint32_t handle, std::uint64_t request) {
  const auto is_matched = [&] {
    mutex_.AssumeHeld();
    return journal_.IsMatched(handle, request);
  };
  {
    const MutexLock lock(mutex_);
    if (!failure_.ok() || is_matched()) return failure_;
    v1::AttachRequest message;
    message.mutable_await_match()->set_group(handle);
    message.mutable_await_match()->set_request(request);
    Enqueue(std::move(message));
  }
  return AwaitCondition(inbox_changed_, is_matched);
}

absl::Status CoordinatorClient::AwaitCondition(ConditionVariable& changed,
                                               const std::function<bool()>& condition) {
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (changed.WaitFor(mutex_, kPollInterval, condition)) return failure_;
    }
    GRADSYNC_RETURN_IF_ERROR(CheckInterrupt());
  }
}

void CoordinatorClient::Flush() {
  const MutexLock lock(mutex_);
  if (!outbox_.empty() && !std::exchange(outbox_is_urgent_, true)) outbox_changed_.NotifyOne();
  written_.WaitFor(mutex_, kPollInterval, [&] {
    mutex_.AssumeHeld();
    return ended_ || channel_ == nullptr || (outbox_.empty() && !writing_);
  });
}

std::uint32_t CoordinatorClient::NewHandle() {
  const MutexLock lock(mutex_);
  return ++last_handle_;
}

void CoordinatorClient::ReleaseHandle(std::uint32_t handle) {
  const MutexLock lock(mutex_);
  if (!closing_) journal_.Disuse(handle);
}

absl::StatusOr<v1::Answer> CoordinatorClient::Await(std::uint64_t request,
                                                    const Poll& transport_health) {
  while (true) {
    {
      const MutexLock lock(mutex_);
      inbox_changed_.WaitFor(mutex_, kPollInterval, [&] {
        mutex_.AssumeHeld();
        return answers_.contains(request) || !failure_.ok();
      });
      if (!failure_.ok()) return failure_;
      if (auto answer = answers_.extract(request)) return std::move(answer.mapped());
    }
    GRADSYNC_RETURN_IF_ERROR(CheckInterrupt());
    if (transport_health) {
      if (const absl::Status health = transport_health(); !health.ok()) {
        return ExplainFailure(health);
      }
    }
  }
}

absl::Status CoordinatorClient::ExplainFailure(const absl::Status& transport_error,
                                               std::string_view call) {
  GRADSYNC_RETURN_IF_ERROR(status());
  v1::AttachRequest request;
  request.mutable_transport_failure()->set_error(
      PrintableExcerpt(std::string(transport_error.message())));
  request.mutable_transport_failure()->set_call(PrintableExcerpt(call));
  Send(std::move(request));

  const MutexLock lock(mutex_);
  inbox_changed_.WaitFor(mutex_, kExplanationWait, [&] {
    mutex_.AssumeHeld();
    return !failure_.ok();
  });
  FailLocked(transport_error);
  return failure_;
}

void CoordinatorClient::Subscribe(const void* key,
                                  std::function<void(const absl::Status&)> listener) {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) listener(failure_);
  listeners_[key] = std::move(listener);
}

void CoordinatorClient::Unsubscribe(const void* key) {
  const MutexLock lock(mutex_);
  listeners_.erase(key);
}

void CoordinatorClient::Close(std::string_view error, std::string_view device_problem,
                              bool unsupported) {
  std::call_once(close_once_, [&] {
    v1::AttachRequest request;
    request.mutable_goodbye()->set_error(PrintableExcerpt(error));
    request.mutable_goodbye()->set_device_problem(PrintableExcerpt(device_problem));
    request.mutable_goodbye()->set_unsupported(unsupported);
    bool summarise = false;
    {
      const MutexLock lock(mutex_);
      const bool normal = error.empty() && failure_.ok();
      journal_.Record(request);
      Enqueue(std::move(request));
      closing_ = true;
      was_healthy_at_close_ = failure_.ok();
      // Drop the listeners before failing, so that they do not abort the transports. A GPU may
      // still be working on the last step.
      listeners_.clear();
      FailLocked(absl::FailedPreconditionError("this rank has left its job"));
      inbox_changed_.WaitFor(mutex_, normal ? kGoodbyeWait : kErrorGoodbyeWait, [&] {
        mutex_.AssumeHeld();
        return ended_;
      });
      GiveUp(absl::OkStatus());
      summarise = normal && options_.summary && !journal_.stop();
    }
    reader_.join();
    writer_.join();
    ticker_.join();
    if (summarise) PrintToStderr(summary_.Text());
  });
}

void CoordinatorClient::ReadLoop() {
  while (true) {
    std::shared_ptr<Channel> channel;
    {
      const MutexLock lock(mutex_);
      channel = channel_;
    }
    for (v1::AttachResponse response; channel->Read(response); response = {}) {
      Receive(std::move(response));
    }
    if (!Reconnect(channel->Finish())) return;
  }
}

bool CoordinatorClient::Reconnect(const absl::Status& end) {
  const MutexLock lock(mutex_);
  channel_.reset();
  if (end.ok() && closing_) {
    GiveUp(end);
  } else if (absl::IsUnimplemented(end)) {
    GiveUp(absl::UnavailableError(
        absl::StrCat("the server at ", options_.coordinator, " is not a gradsync coordinator")));
  } else if (IsRefusal(end)) {
    GiveUp({end.code(), absl::StrCat("the coordinator at ", options_.coordinator,
                                     " refused this process: ", end.message())});
  } else if (!absl::IsCancelled(end)) {
    loss_reason_ = std::string(end.message());
  }
  while (!inbox_changed_.WaitFor(mutex_, kRedialPause, [&] {
    mutex_.AssumeHeld();
    return ended_;
  })) {
    absl::StatusOr<std::unique_ptr<Channel>> channel;
    {
      const MutexUnlock unlock(mutex_);
      channel = callbacks_.dial(options_, kRedialTimeout);
    }
    const bool refused = absl::StrContains(channel.status().message(), "Connection refused");
    ticks_refused_ = refused ? std::optional(ticks_refused_.value_or(0)) : std::nullopt;
    if (!channel.ok()) continue;
    channel_ = *std::move(channel);
    if (ended_) channel_->Cancel();
    silent_ticks_on_channel_ = 0;
    CountAttempt(hello_);
    outbox_ = journal_.Replay(hello_, std::move(outbox_));
    outbox_is_urgent_ = true;
    outbox_changed_.NotifyOne();
    return true;
  }
  return false;
}

void CoordinatorClient::Receive(v1::AttachResponse response) {
  if (response.has_notice()) ReceiveNotice(response.notice());
  const MutexLock lock(mutex_);
  silent_ticks_ = silent_ticks_on_channel_ = 0;
  if (response.has_welcome()) {
    welcomed_ = true;
    inbox_changed_.NotifyAll();
  } else if (response.has_answer() && journal_.OnAnswer(response.answer())) {
    const std::uint64_t request = response.answer().request();
    answers_[request] = std::move(*response.mutable_answer());
    inbox_changed_.NotifyAll();
  } else if (response.has_pong()) {
    for (v1::AttachRequest& close : journal_.OnPong(response.pong())) Enqueue(std::move(close));
    if (response.pong().prompt()) EnqueueHeartbeat(activity_.Heartbeat(kTick));
    inbox_changed_.NotifyAll();
  } else if (response.has_stack_request()) {
    // A request for a mere sample must not replace a pending request that is part of a diagnosis.
    if (!stack_wanted_ || stack_wanted_->sample()) stack_wanted_ = response.stack_request();
    tick_wanted_.NotifyOne();
  }
}

void CoordinatorClient::ReceiveNotice(const v1::Notice& notice) {
  const v1::Finding& finding = notice.finding();
  const bool stops = finding.severity() == v1::SEVERITY_STOP;
  // The coordinator repeats a stop on each new stream. Show it only once.
  if (stops && stop().has_value()) return;
  // Show the finding before any waiter wakes, because the waiter may then end the process.
  if (notice.print()) ShowFinding(notice, options_);
  if (options_.on_finding) options_.on_finding(PublicFinding(finding));
  if (!stops) return;
  const MutexLock lock(mutex_);
  journal_.OnStop(finding);
  FailLocked(StatusOf(finding));
}

void CoordinatorClient::WriteLoop() {
  const MutexLock lock(mutex_);
  while (true) {
    while (!ended_ && (channel_ == nullptr || outbox_.empty())) outbox_changed_.Wait(mutex_);
    outbox_changed_.WaitFor(mutex_, kBatchDelay, [&] {
      mutex_.AssumeHeld();
      return ended_ || outbox_is_urgent_;
    });
    if (ended_) return;
    if (channel_ == nullptr) continue;
    std::shared_ptr<Channel> channel = channel_;
    const std::vector<v1::AttachRequest> batch = std::exchange(outbox_, {});
    outbox_is_urgent_ = false;
    writing_ = true;
    {
      const MutexUnlock unlock(mutex_);
      for (const v1::AttachRequest& request : batch) {
        if (!channel->Write(request, &request != &batch.back())) break;
      }
      channel.reset();
    }
    writing_ = false;
    written_.NotifyAll();
  }
}

void CoordinatorClient::TickLoop() {
  Clock::time_point next_heartbeat = Clock::now() + kHeartbeatInterval;
  bool was_urgent = false;
  const MutexLock lock(mutex_);
  for (std::uint64_t tick = 0;; ++tick) {
    tick_wanted_.WaitFor(mutex_, kTick, [&] {
      mutex_.AssumeHeld();
      return ended_ || stack_wanted_.has_value();
    });
    if (ended_) return;
    WatchCoordinator();

    v1::Heartbeat heartbeat = activity_.Heartbeat(kTick);
    // A wait for an answer needs no extra heartbeats, because the coordinator knows that it has not
    // answered.
    const bool urgent = HasUrgentWait(heartbeat) && !journal_.awaits_answer();
    const bool changed = std::exchange(was_urgent, urgent) != urgent;
    if (changed || (urgent && tick % 2 == 0) || stack_wanted_ || Clock::now() >= next_heartbeat) {
      next_heartbeat = Clock::now() + kHeartbeatInterval - (kTick / 2);
      EnqueueHeartbeat(std::move(heartbeat));
    }
    const std::optional<v1::StackRequest> wanted = std::exchange(stack_wanted_, std::nullopt);
    if (!wanted || !callbacks_.stack) continue;
    const MutexUnlock unlock(mutex_);
    if (std::optional<v1::Stack> stack = callbacks_.stack(*wanted)) {
      stack->set_text(PrintableExcerpt(stack->text()));
      v1::AttachRequest request;
      *request.mutable_stack() = *std::move(stack);
      Send(std::move(request));
    }
  }
}

// Returns how much longer to wait for a silent coordinator; negative once the time is up. The
// default depends on what is wrong. A coordinator whose port refuses connections has died, and gets
// a short time to restart. One that is merely silent may be suspended along with its node, and
// PyTorch would wait for that node until its timeout, so this client does too.
milliseconds CoordinatorClient::ReconnectTimeLeft() const {
  // Even a healthy coordinator is silent between heartbeats, so that interval does not count.
  const milliseconds silence = (silent_ticks_ * kTick) - kHeartbeatInterval;
  if (options_.reconnect_timeout.count() > 0) return options_.reconnect_timeout - silence;
  if (ticks_refused_) return kRestartTimeout - (*ticks_refused_ * kTick);
  return std::max<milliseconds>({kRestartTimeout, options_.timeout, journal_.LongestTimeout()}) -
         silence;
}

void CoordinatorClient::WatchCoordinator() {
  if (ticks_refused_) ++*ticks_refused_;
  const milliseconds silence = ++silent_ticks_ * kTick;
  if (++silent_ticks_on_channel_ * kTick == kRedialAfterSilence && channel_ != nullptr) {
    channel_->Cancel();
  }
  if (silence < kHeartbeatInterval) return;
  const milliseconds time_left = ReconnectTimeLeft();
  if (silence != kWarnAfterSilence && time_left.count() >= 0) return;
  const std::string loss =
      absl::StrCat("lost the coordinator at ", options_.coordinator, " (", loss_reason_, ")");
  if (time_left.count() < 0) {
    GiveUp(absl::UnavailableError(
        absl::StrCat(loss, ", and it has not come back within ",
                     DescribeDuration(silence - kHeartbeatInterval - kTick))));
  } else if (hello_.has_hello() && options_.rank == 0 && failure_.ok()) {
    PrintToStderr(absl::StrCat("\n[gradsync] warning: rank 0 has ", loss,
                               ". Training pauses, and fails unless it is back within ",
                               DescribeDuration(time_left), ".\n"));
  }
}

void CoordinatorClient::GiveUp(const absl::Status& cause) {
  FailLocked(cause);
  ended_ = true;
  if (channel_ != nullptr) channel_->Cancel();
  inbox_changed_.NotifyAll();
  outbox_changed_.NotifyOne();
  tick_wanted_.NotifyOne();
}

void CoordinatorClient::Fail(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  FailLocked(cause);
}

void CoordinatorClient::FailLocked(const absl::Status& cause) {
  if (cause.ok() || !failure_.ok()) return;
  failure_ = cause;
  for (const auto& [key, listener] : listeners_) listener(cause);
  inbox_changed_.NotifyAll();
  failed_.NotifyAll();
}

}  // namespace gradsync::internal
