#include "client/control/coordinator_stream.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/control/hello.h"
#include "common/protocol.h"

namespace gradsync::internal {
namespace {

using namespace std::chrono_literals;

constexpr auto kLongestFlush = 50ms;
// The coordinator counts as away after the first time without a stream, which lets a job's own
// coordinator restart, or after the second time of silence.
constexpr auto kAwayWithoutStream = 1s;
constexpr auto kAwayAfterSilence = 3s;
// The user is told this much later.
constexpr auto kTellAfterAway = 2s;
// After a stream has been silent for this long, it is cancelled and another is opened.
constexpr auto kRedialAfterSilence = 10s;
constexpr auto kRedialTimeout = 500ms;
constexpr auto kRedialPause = 10ms;
constexpr auto kRedialPauseAfterRefusal = 5s;

// Whether the coordinator ended a stream on purpose, in which case it would refuse a new one too.
bool IsRefusal(const absl::Status& end) {
  return absl::IsInvalidArgument(end) || absl::IsAlreadyExists(end) ||
         absl::IsFailedPrecondition(end) || absl::IsResourceExhausted(end) ||
         absl::IsUnauthenticated(end) || absl::IsUnimplemented(end);
}

// Whether the refusal is about this process, and not about what the coordinator can serve.
bool IsDismissal(const absl::Status& end) {
  return absl::IsFailedPrecondition(end) && !absl::StrContains(end.message(), "protocol version") &&
         !absl::StrContains(end.message(), "needs a secret");
}

}  // namespace

CoordinatorStream::CoordinatorStream(const WorkerOptions& options, Dialler dial, Owner& owner)
    : options_(options), dial_(std::move(dial)), owner_(owner) {}

absl::Status CoordinatorStream::Open(v1::AttachRequest hello, bool is_required) {
  absl::StatusOr<std::unique_ptr<Channel>> channel = dial_(options_, options_.connect_timeout);
  if (!channel.ok() && (is_required || !IsUnreachable(channel.status()))) return channel.status();
  const MutexLock lock(mutex_);
  hello_ = std::move(hello);
  if (channel.ok()) {
    channel_ = *std::move(channel);
    backlog_.Connect(hello_, std::chrono::steady_clock::now());
    is_urgent_ = true;
  } else {
    lost_ticks_ = (kAwayWithoutStream + kTellAfterAway) / kTick;
    loss_reason_ = "it cannot be reached";
    is_opening_ = false;
  }
  reader_ = std::thread(&CoordinatorStream::ReadLoop, this);
  writer_ = std::thread(&CoordinatorStream::WriteLoop, this);
  const bool is_answered = changed_.WaitFor(mutex_, options_.connect_timeout, [&] {
    mutex_.AssumeHeld();
    return !is_opening_;
  });
  is_opening_ = false;
  if (is_answered || !is_required) return refusal_;
  return absl::UnavailableError(
      absl::StrCat("the coordinator at ", options_.coordinator, " does not answer"));
}

void CoordinatorStream::AfterQueuing(bool had_unsent, bool is_urgent) {
  if (channel_ != nullptr && !backlog_.is_connected() && had_unsent) {
    loss_reason_ = "it reads too slowly";
    channel_->Cancel();
  }
  if (!backlog_.has_unsent()) return;
  if (!had_unsent || (is_urgent && !is_urgent_)) queued_.NotifyOne();
  is_urgent_ |= is_urgent;
}

void CoordinatorStream::Send(v1::AttachRequest message, bool is_urgent) {
  const MutexLock lock(mutex_);
  if (has_ended_ || (is_closing_ && !message.has_heartbeat())) return;
  const bool had_unsent = backlog_.has_unsent();
  backlog_.Add(std::move(message), std::chrono::steady_clock::now());
  AfterQueuing(had_unsent, is_urgent || backlog_.bytes() > Backlog::kMaxBytes / 16);
}

v1::PeerTransfer CoordinatorStream::SendTransfer(v1::PeerTransfer transfer) {
  {
    const MutexLock lock(mutex_);
    backlog_.Count(transfer);
  }
  v1::AttachRequest message;
  *message.mutable_peer_transfer() = transfer;
  Send(std::move(message), /*is_urgent=*/false);
  return transfer;
}

void CoordinatorStream::Mark(std::uint32_t handle, std::uint64_t decided) {
  const MutexLock lock(mutex_);
  const bool had_unsent = backlog_.has_unsent();
  backlog_.Mark(handle, decided);
  AfterQueuing(had_unsent, /*is_urgent=*/false);
}

void CoordinatorStream::Hasten() {
  const MutexLock lock(mutex_);
  AfterQueuing(backlog_.has_unsent(), /*is_urgent=*/true);
}

void CoordinatorStream::Flush() {
  const MutexLock lock(mutex_);
  AfterQueuing(backlog_.has_unsent(), /*is_urgent=*/true);
  if (writes_ended_ < overdue_write_) return;
  const std::uint64_t wanted = writes_begun_ + (backlog_.has_unsent() ? 1 : 0);
  const auto is_written = [&] {
    mutex_.AssumeHeld();
    return has_ended_ || !backlog_.is_connected() || writes_ended_ >= wanted;
  };
  if (!changed_.WaitFor(mutex_, kLongestFlush, is_written)) overdue_write_ = wanted;
}

void CoordinatorStream::WriteLoop() {
  const MutexLock lock(mutex_);
  while (true) {
    while (!has_ended_ && !backlog_.has_unsent()) queued_.Wait(mutex_);
    queued_.WaitFor(mutex_, BatchDelay(options_.world_size), [&] {
      mutex_.AssumeHeld();
      return has_ended_ || is_urgent_;
    });
    if (has_ended_) return;
    if (!backlog_.has_unsent()) continue;
    std::shared_ptr<Channel> channel = channel_;
    std::vector<v1::AttachRequest> messages = backlog_.Take(std::chrono::steady_clock::now());
    is_urgent_ = false;
    ++writes_begun_;
    {
      const MutexUnlock unlock(mutex_);
      for (const v1::AttachRequest& message : messages) {
        if (!channel->Write(message, &message != &messages.back())) break;
      }
      messages.clear();
      channel.reset();
    }
    ++writes_ended_;
    changed_.NotifyAll();
  }
}

void CoordinatorStream::ReadLoop() {
  std::shared_ptr<Channel> channel;
  {
    const MutexLock lock(mutex_);
    channel = channel_;
  }
  if (channel == nullptr) channel = Redial(kRedialPause);
  while (channel != nullptr) {
    for (v1::AttachResponse response; channel->Read(response); response = {}) {
      owner_.OnResponse(response);
      const MutexLock lock(mutex_);
      silent_ticks_ = silent_ticks_on_channel_ = 0;
      if (!response.has_welcome()) continue;
      lost_ticks_.reset();
      loss_reason_.clear();
      is_opening_ = false;
      changed_.NotifyAll();
    }
    const std::chrono::milliseconds pause = OnEnd(channel->Finish());
    channel.reset();
    channel = Redial(pause);
  }
}

std::chrono::milliseconds CoordinatorStream::OnEnd(const absl::Status& end) {
  const absl::Status refusal =
      absl::IsUnimplemented(end)
          ? absl::UnavailableError(absl::StrCat("the server at ", options_.coordinator,
                                                " is not a gradsync coordinator"))
          : absl::Status(end.code(), absl::StrCat("the coordinator at ", options_.coordinator,
                                                  " refused this process: ", end.message()));
  {
    const MutexLock lock(mutex_);
    channel_.reset();
    backlog_.Disconnect();
    is_urgent_ = false;
    lost_ticks_ = lost_ticks_.value_or(0);
    if (!absl::IsCancelled(end)) loss_reason_ = std::string(end.message());
    const bool was_opening = IsRefusal(end) && std::exchange(is_opening_, false);
    if (was_opening) refusal_ = refusal;
    if (was_opening || IsDismissal(end) || (is_closing_ && (end.ok() || IsRefusal(end)))) End();
  }
  if (IsDismissal(end)) owner_.OnDismissed(refusal);
  return IsRefusal(end) ? kRedialPauseAfterRefusal : kRedialPause;
}

std::shared_ptr<Channel> CoordinatorStream::Redial(std::chrono::milliseconds pause) {
  while (true) {
    {
      const MutexLock lock(mutex_);
      if (changed_.WaitFor(mutex_, pause, [&] {
            mutex_.AssumeHeld();
            return has_ended_;
          })) {
        return nullptr;
      }
    }
    absl::StatusOr<std::unique_ptr<Channel>> dialled = dial_(options_, kRedialTimeout);
    if (!dialled.ok()) continue;
    std::shared_ptr<Channel> channel = *std::move(dialled);
    owner_.WithResume([&](v1::Resume resume) {
      const MutexLock lock(mutex_);
      channel_ = channel;
      if (has_ended_) channel_->Cancel();
      silent_ticks_on_channel_ = 0;
      CountAttempt(hello_);
      v1::AttachRequest hello = hello_;
      if (hello.has_hello()) *hello.mutable_hello()->mutable_resume() = std::move(resume);
      backlog_.Connect(std::move(hello), std::chrono::steady_clock::now());
      AfterQueuing(/*had_unsent=*/false, /*is_urgent=*/true);
    });
    return channel;
  }
}

std::optional<std::string> CoordinatorStream::Tick() {
  const MutexLock lock(mutex_);
  ++silent_ticks_;
  if (lost_ticks_) ++*lost_ticks_;
  if (++silent_ticks_on_channel_ * kTick == kRedialAfterSilence && channel_ != nullptr) {
    channel_->Cancel();
  }
  if (is_closing_) changed_.NotifyAll();
  const bool is_due = lost_ticks_.value_or(0) * kTick >= kAwayWithoutStream + kTellAfterAway ||
                      silent_ticks_ * kTick >= kAwayAfterSilence + kTellAfterAway;
  if (!is_due || is_closing_ || std::exchange(has_told_of_loss_, true)) return std::nullopt;
  return loss_reason_.empty() ? "it does not answer: it is frozen or cut off" : loss_reason_;
}

bool CoordinatorStream::IsAway() const {
  return has_ended_ || lost_ticks_.value_or(0) * kTick >= kAwayWithoutStream ||
         silent_ticks_ * kTick >= kAwayAfterSilence;
}

bool CoordinatorStream::is_away() const {
  const MutexLock lock(mutex_);
  return IsAway();
}

void CoordinatorStream::Close(v1::AttachRequest goodbye, std::chrono::milliseconds limit) {
  const MutexLock lock(mutex_);
  // The coordinator may end the stream as soon as it has read the goodbye.
  is_closing_ = true;
  const bool had_unsent = backlog_.has_unsent();
  backlog_.Add(std::move(goodbye), std::chrono::steady_clock::now());
  AfterQueuing(had_unsent, /*is_urgent=*/true);
  changed_.WaitFor(mutex_, limit, [&] {
    mutex_.AssumeHeld();
    return IsAway() || !reader_.joinable();
  });
  End();
}

void CoordinatorStream::End() {
  has_ended_ = true;
  if (channel_ != nullptr) channel_->Cancel();
  changed_.NotifyAll();
  queued_.NotifyOne();
}

void CoordinatorStream::Join() {
  {
    const MutexLock lock(mutex_);
    End();
  }
  if (reader_.joinable()) reader_.join();
  if (writer_.joinable()) writer_.join();
}

}  // namespace gradsync::internal
