#include "client/link.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdio>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/finding_status.h"
#include "client/process_owned.h"
#include "client/utf8.h"
#include "common/finding_text.h"
#include "common/protocol.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::chrono::milliseconds kPollInterval{50};
constexpr std::chrono::seconds kExplanationWait{5};
constexpr std::chrono::seconds kGoodbyeWait{2};
constexpr int kMaxUnansweredHeartbeats = 60;

v1::JobKey KeyOf(const WorkerOptions& options) {
  v1::JobKey key;
  key.set_name(PrintableExcerpt(options.job));
  key.set_launch_id(options.launch_id);
  key.set_generation(options.generation);
  key.set_world_size(options.world_size);
  return key;
}

v1::Process LocalProcess(int rank, int pid) {
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), HOST_NAME_MAX);
  v1::Process process;
  process.set_rank(rank);
  process.set_host(PrintableExcerpt(host.data()));
  process.set_pid(pid);
  return process;
}

// One write, so that other processes' output cannot split the report.
void Print(const v1::Finding& finding) {
  const std::string text = "\n" + RenderFinding(finding);
  std::fwrite(text.data(), 1, text.size(), stderr);
}

}  // namespace

absl::StatusOr<std::shared_ptr<Link>> Link::ForRank(const WorkerOptions& options, Poll interrupt) {
  if (options.rank < 0 || options.rank >= options.world_size) {
    return absl::InvalidArgumentError(
        absl::StrCat("rank ", options.rank, " is not in a job of ", options.world_size, " ranks"));
  }
  if (options.timeout.count() <= 0)
    return absl::InvalidArgumentError("the timeout must be positive");
  v1::AttachRequest request;
  v1::Hello& hello = *request.mutable_hello();
  hello.set_protocol_version(kProtocolVersion);
  *hello.mutable_job() = KeyOf(options);
  *hello.mutable_process() = LocalProcess(options.rank, getpid());
  hello.set_pid_space(PidSpace());
  hello.set_timeout_ms(options.timeout.count());
  return Open(options, std::move(request), std::move(interrupt));
}

absl::StatusOr<std::shared_ptr<Link>> Link::ForLauncher(const WorkerOptions& options,
                                                        const std::map<int, int>& pids) {
  v1::AttachRequest request;
  v1::LauncherHello& hello = *request.mutable_launcher_hello();
  hello.set_protocol_version(kProtocolVersion);
  *hello.mutable_job() = KeyOf(options);
  for (const auto& [rank, pid] : pids) *hello.add_processes() = LocalProcess(rank, pid);
  return Open(options, std::move(request), {});
}

absl::StatusOr<std::shared_ptr<Link>> Link::Open(const WorkerOptions& options,
                                                 v1::AttachRequest hello, Poll interrupt) {
  GRADSYNC_ASSIGN_OR_RETURN(auto channel,
                            DialCoordinator(options.coordinator, options.connect_timeout));
  const auto link = OwnedByThisProcess(new Link(options, std::move(channel), std::move(interrupt)));
  link->outbox_.push_back(std::move(hello));
  link->reader_ = std::thread(&Link::ReadLoop, link.get());
  link->writer_ = std::thread(&Link::WriteLoop, link.get());

  std::unique_lock lock(link->mutex_);
  link->inbox_changed_.wait(lock, [&] { return link->welcomed_ || !link->failure_.ok(); });
  if (!link->welcomed_) return link->failure_;
  return link;
}

Link::Link(WorkerOptions options, std::unique_ptr<Channel> channel, Poll interrupt)
    : options_(std::move(options)),
      channel_(std::move(channel)),
      interrupt_(std::move(interrupt)) {}

Link::~Link() { Close(); }

absl::Status Link::status() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

absl::Status Link::CheckInterrupt() {
  GRADSYNC_RETURN_IF_ERROR(status());
  if (interrupt_) Fail(interrupt_());
  return status();
}

void Link::Send(v1::AttachRequest request) {
  {
    const std::scoped_lock lock(mutex_);
    if (closing_ || ended_) return;
    outbox_.push_back(std::move(request));
  }
  outbox_changed_.notify_one();
}

std::uint32_t Link::NewHandle() {
  const std::scoped_lock lock(mutex_);
  return ++last_handle_;
}

std::uint64_t Link::Submit(v1::Operation operation) {
  std::unique_lock lock(mutex_);
  const std::uint64_t number = ++last_request_;
  // A failed rank will move no data, so its peers must not be told that it has arrived.
  if (!failure_.ok()) return number;
  lock.unlock();
  operation.set_request(number);
  v1::AttachRequest request;
  *request.mutable_operation() = std::move(operation);
  Send(std::move(request));
  return number;
}

absl::StatusOr<v1::Answer> Link::Await(std::uint64_t request, const Poll& transport_health) {
  while (true) {
    {
      std::unique_lock lock(mutex_);
      inbox_changed_.wait_for(lock, kPollInterval,
                              [&] { return answers_.contains(request) || !failure_.ok(); });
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

absl::Status Link::ExplainFailure(const absl::Status& transport_error) {
  GRADSYNC_RETURN_IF_ERROR(status());
  v1::AttachRequest request;
  request.mutable_transport_failure()->set_error(
      PrintableExcerpt(std::string(transport_error.message())));
  Send(std::move(request));

  std::unique_lock lock(mutex_);
  inbox_changed_.wait_for(lock, kExplanationWait, [&] { return !failure_.ok(); });
  FailLocked(transport_error);
  return failure_;
}

void Link::Subscribe(const void* key, std::function<void(const absl::Status&)> listener) {
  const std::scoped_lock lock(mutex_);
  if (!failure_.ok()) listener(failure_);
  listeners_[key] = std::move(listener);
}

void Link::Unsubscribe(const void* key) {
  const std::scoped_lock lock(mutex_);
  listeners_.erase(key);
}

void Link::Close(std::string_view error) {
  std::call_once(close_once_, [&] {
    std::unique_lock lock(mutex_);
    outbox_.emplace_back().mutable_goodbye()->set_error(PrintableExcerpt(error));
    closing_ = true;
    // Leaving is no reason to abort transports: a GPU may still be working on the last step.
    listeners_.clear();
    FailLocked(absl::FailedPreconditionError("this rank has left its job"));
    outbox_changed_.notify_one();
    inbox_changed_.wait_for(lock, kGoodbyeWait, [&] { return ended_; });
    lock.unlock();
    channel_->Cancel();
    reader_.join();
    writer_.join();
  });
}

void Link::ReadLoop() {
  for (v1::AttachResponse response; channel_->Read(response); response = {}) {
    Receive(std::move(response));
  }
  const absl::Status end = channel_->Finish();
  const std::scoped_lock lock(mutex_);
  ended_ = true;
  if (end.ok() || absl::IsUnavailable(end) || absl::IsCancelled(end)) {
    FailLocked(absl::UnavailableError(
        absl::StrCat("lost the coordinator at ", options_.coordinator, " (", end.message(), ")")));
  } else if (absl::IsUnimplemented(end)) {
    FailLocked(absl::UnavailableError(
        absl::StrCat("the server at ", options_.coordinator, " is not a gradsync coordinator")));
  } else {
    FailLocked({end.code(), absl::StrCat("the coordinator at ", options_.coordinator,
                                         " refused this process: ", end.message())});
  }
  inbox_changed_.notify_all();
  outbox_changed_.notify_one();
}

void Link::Receive(v1::AttachResponse response) {
  // Before any waiter wakes, as its process may then exit.
  if (response.notice().print()) Print(response.notice().finding());

  const std::scoped_lock lock(mutex_);
  unanswered_heartbeats_ = 0;
  if (response.has_welcome()) {
    welcomed_ = true;
  } else if (response.has_answer()) {
    const std::uint64_t request = response.answer().request();
    answers_[request] = std::move(*response.mutable_answer());
  } else if (response.notice().finding().severity() == v1::SEVERITY_STOP) {
    FailLocked(StatusOf(response.notice().finding()));
  }
  inbox_changed_.notify_all();
}

void Link::WriteLoop() {
  std::vector<v1::AttachRequest> batch;
  Clock::time_point next_heartbeat = Clock::now() + kHeartbeatInterval;
  while (true) {
    {
      std::unique_lock lock(mutex_);
      outbox_changed_.wait_until(lock, next_heartbeat, [&] { return !outbox_.empty() || ended_; });
      if (ended_) return;
      if (Clock::now() >= next_heartbeat) {
        next_heartbeat = Clock::now() + kHeartbeatInterval;
        if (!closing_) *outbox_.emplace_back().mutable_heartbeat() = progress_.Heartbeat();
        if (++unanswered_heartbeats_ > kMaxUnansweredHeartbeats) {
          FailLocked(absl::UnavailableError(absl::StrCat(
              "the coordinator at ", options_.coordinator, " has not answered ",
              kMaxUnansweredHeartbeats, " heartbeats in a row: it is frozen or cut off")));
        }
      }
      batch.swap(outbox_);
    }
    for (const v1::AttachRequest& request : batch) {
      if (!channel_->Write(request, &request != &batch.back())) return;
    }
    batch.clear();
  }
}

void Link::Fail(const absl::Status& cause) {
  const std::scoped_lock lock(mutex_);
  FailLocked(cause);
}

void Link::FailLocked(const absl::Status& cause) {
  if (cause.ok() || !failure_.ok()) return;
  failure_ = cause;
  for (const auto& [key, listener] : listeners_) listener(cause);
  inbox_changed_.notify_all();
}

}  // namespace gradsync::internal
