#include "client/control/coordinator_client.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <string>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "client/control/finding_output.h"
#include "client/control/finding_status.h"
#include "client/control/hello.h"
#include "client/control/local_findings.h"
#include "common/policy.h"
#include "common/protocol.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// How often a blocked caller checks for an interrupt.
constexpr milliseconds kPollInterval{50};
// How long ExplainFailure() waits for a finding: from the coordinator, and without that from the
// neighbours of a dead rank.
constexpr seconds kExplanationWait{5};
constexpr milliseconds kExplanationWaitAlone{500};
// How long Close() waits for the coordinator to end the stream. A normal goodbye gets longer,
// because the coordinator first compares this rank's last operations with the others'.
constexpr seconds kGoodbyeWait{5};
constexpr seconds kErrorGoodbyeWait{2};

// Whether the rank is in a wait that the coordinator should hear of more often than once a second:
// a wait for a send or receive, a wait for an operation that may be unmatched, or any long wait.
bool HasUrgentWait(const v1::Heartbeat& heartbeat) {
  const v1::Wait& wait = heartbeat.wait();
  return wait.has_transfer() || wait.request() != 0 ||
         milliseconds(wait.waited_ms()) >= kHeartbeatInterval;
}

}  // namespace

absl::StatusOr<std::shared_ptr<CoordinatorClient>> CoordinatorClient::ForRank(
    const WorkerOptions& options, Embedding embedding) {
  GRADSYNC_ASSIGN_OR_RETURN(v1::AttachRequest hello,
                            RankHello(options, embedding.stack != nullptr));
  // Without a launch id, rank 0 checks the findings file. With one, the process that made the id
  // has checked the file already, and a second check would be harmful: if the file system hangs, a
  // second process that touches the file waits for the first in a way that no signal ends, and so
  // can never exit.
  if (options.rank == 0 && options.launch_id == 0) {
    GRADSYNC_RETURN_IF_ERROR(CheckFindingsFile(options));
  }
  const v1::Settings& settings = hello.hello().settings();
  const VoteOptions vote{
      .rank = static_cast<std::uint32_t>(options.rank),
      .world_size = static_cast<std::uint32_t>(options.world_size),
      .policy = {.tolerates_mismatch = Tolerates(settings, v1::FINDING_KIND_OPERATION_MISMATCH),
                 .refuses_missing_gradients =
                     gradsync::ActionFor(settings, v1::FINDING_KIND_MISSING_GRADIENT) ==
                     v1::ACTION_STOP},
      .one_node = embedding.one_node,
      .has_store = embedding.has_store};
  auto client = OwnedByThisProcess(new CoordinatorClient(options, settings, std::move(embedding)));
  GRADSYNC_ASSIGN_OR_RETURN(client->vote_, VoteNode::Start(vote, *client));
  if (!vote.has_store) hello.mutable_hello()->set_vote_address(client->vote_->address());
  GRADSYNC_RETURN_IF_ERROR(client->Open(std::move(hello), /*needs_coordinator=*/!vote.has_store));
  if (!vote.has_store) client->vote_->With([](VoteRouter& router) { router.LinkToParent(); });
  return client;
}

absl::StatusOr<std::shared_ptr<CoordinatorClient>> CoordinatorClient::ForLauncher(
    const WorkerOptions& options, const std::map<int, int>& pids, Dialler dial) {
  auto client = OwnedByThisProcess(new CoordinatorClient(options, {}, {std::move(dial)}));
  GRADSYNC_RETURN_IF_ERROR(client->Open(LauncherHello(options, pids), /*needs_coordinator=*/false));
  return client;
}

CoordinatorClient::CoordinatorClient(WorkerOptions options, v1::Settings settings,
                                     Embedding embedding)
    : options_(std::move(options)),
      settings_(std::move(settings)),
      embedding_(std::move(embedding)),
      stream_(options_, embedding_.dial, *this) {}

absl::Status CoordinatorClient::Open(v1::AttachRequest hello, bool needs_coordinator) {
  const absl::Status status = stream_.Open(std::move(hello), needs_coordinator);
  if (status.ok()) {
    ticker_ = std::thread(&CoordinatorClient::TickLoop, this);
  } else {
    stream_.Join();
    Fail(status);
  }
  return status;
}

CoordinatorClient::~CoordinatorClient() { Close(); }

absl::Status CoordinatorClient::status() const {
  const MutexLock lock(mutex_);
  return failure_;
}

std::optional<Finding> CoordinatorClient::stop() const {
  const MutexLock lock(mutex_);
  return stop_ ? std::optional(PublicFinding(*stop_)) : std::nullopt;
}

v1::Action CoordinatorClient::ActionFor(v1::FindingKind kind) const {
  return gradsync::ActionFor(settings_, kind);
}

bool CoordinatorClient::AwaitFailure() {
  const MutexLock lock(mutex_);
  while (failure_.ok()) failed_.Wait(mutex_);
  return !was_healthy_at_close_;
}

absl::Status CoordinatorClient::CheckInterrupt() {
  GRADSYNC_RETURN_IF_ERROR(status());
  if (embedding_.interrupt) Fail(embedding_.interrupt());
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

std::uint64_t CoordinatorClient::Submit(v1::Operation operation) {
  {
    const MutexLock lock(mutex_);
    // A rank that has failed will move no data, so its peers must not be told that it has reached
    // the operation.
    if (!failure_.ok()) return 0;
    if (!declared_concurrent_) used_off_main_thread_ |= syscall(SYS_gettid) != getpid();
    operation.set_concurrent(declared_concurrent_.value_or(used_off_main_thread_));
  }
  return vote_->Cast(std::move(operation));
}

absl::Status CoordinatorClient::Await(std::uint32_t handle,
                                      absl::FunctionRef<bool(VoteRouter&)> is_done,
                                      const Poll& transport_health) {
  while (!vote_->Await(handle, kPollInterval, is_done)) {
    GRADSYNC_RETURN_IF_ERROR(CheckInterrupt());
    stream_.Hasten();  // The coordinator may have to explain this wait.
    if (transport_health) {
      if (const absl::Status health = transport_health(); !health.ok()) {
        return ExplainFailure(health);
      }
    }
  }
  return status();
}

bool CoordinatorClient::HasFailedSoon() {
  const MutexLock lock(mutex_);
  return failed_.WaitFor(mutex_, kPollInterval, [&] {
    mutex_.AssumeHeld();
    return !failure_.ok();
  });
}

absl::Status CoordinatorClient::RequestStop(v1::AttachRequest request) {
  const v1::Finding own = UpdateFinding(request, options_.rank);
  Send(std::move(request));
  Suspect(own);
  while (!HasFailedSoon()) GRADSYNC_RETURN_IF_ERROR(CheckInterrupt());
  return status();
}

absl::Status CoordinatorClient::ExplainFailure(const absl::Status& transport_error,
                                               std::string_view call) {
  GRADSYNC_RETURN_IF_ERROR(status());
  v1::AttachRequest request;
  request.mutable_transport_failure()->set_error(
      PrintableExcerpt(std::string(transport_error.message())));
  request.mutable_transport_failure()->set_call(PrintableExcerpt(call));
  Send(std::move(request));
  {
    const MutexLock lock(mutex_);
    pending_stop_.Block();
  }
  CheckPendingStop({});

  milliseconds alone{};
  for (milliseconds waited{}; waited < kExplanationWait && alone < kExplanationWaitAlone;
       waited += kPollInterval) {
    if (HasFailedSoon()) return status();
    if (!stream_.is_away()) continue;
    alone += kPollInterval;
    const auto failure =
        vote_->With([](VoteRouter& router) { return router.FirstFailure(std::nullopt); });
    if (!failure) continue;
    Suspect(RefusalFinding(*failure, options_.rank,
                           call.empty() ? "a transfer of tensors" : PrintableExcerpt(call)));
    CheckPendingStop({});
  }
  Fail(transport_error);
  return status();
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
    bool is_normal = false;
    {
      const MutexLock lock(mutex_);
      was_healthy_at_close_ = failure_.ok();
      is_normal = error.empty() && failure_.ok();
      // Drop the listeners before failing, so that they do not abort the transports. A GPU may
      // still be working on the last step.
      listeners_.clear();
      pending_stop_.Block();
    }
    Fail(absl::FailedPreconditionError("this rank has left its job"));
    stream_.Hasten();
    if (vote_ != nullptr) vote_->Close(is_normal);
    stream_.Close(std::move(request), is_normal ? kGoodbyeWait : kErrorGoodbyeWait);
    stream_.Join();
    {
      const MutexLock lock(mutex_);
      has_ended_ = true;
      tick_wanted_.NotifyOne();
    }
    if (ticker_.joinable()) ticker_.join();
    CheckPendingStop({});
    if (is_normal && options_.summary && !stop()) PrintToStderr(summary_.Text());
  });
}

// The stream and the vote

void CoordinatorClient::OnResponse(const v1::AttachResponse& response) {
  if (response.has_pong()) job_has_ranks_ = !response.pong().has_no_ranks();
  if (response.pong().has_slowest_rank()) activity_.NoteSlowest(response.pong().slowest_rank());
  if (response.has_notice()) {
    OnNotice(response.notice());
  } else if (response.pong().prompt()) {
    v1::Heartbeat heartbeat = activity_.Heartbeat(kTick);
    heartbeat.set_prompted(true);
    SendHeartbeat(std::move(heartbeat));
  } else if (response.has_peer_address() && vote_ != nullptr) {
    const v1::PeerAddress& peer = response.peer_address();
    vote_->With([&](VoteRouter& router) { router.ProvideAddress(peer.rank(), peer.address()); });
  } else if (response.has_stack_request()) {
    const MutexLock lock(mutex_);
    // A request for a mere sample must not replace a pending request that is part of a diagnosis.
    if (!stack_wanted_ || stack_wanted_->sample()) stack_wanted_ = response.stack_request();
    tick_wanted_.NotifyOne();
  }
}

void CoordinatorClient::WithResume(absl::FunctionRef<void(v1::Resume)> use) {
  if (vote_ == nullptr) return use({});
  vote_->With([&](VoteRouter& router) { use(router.Describe()); });
}

// The coordinator answers a query, so that must not wait for a batch.
void CoordinatorClient::OnReport(v1::AttachRequest message) {
  const bool is_urgent = message.has_address_query();
  stream_.Send(std::move(message), is_urgent);
}

void CoordinatorClient::OnDecided(std::uint32_t handle, std::uint64_t decided) {
  stream_.Mark(handle, decided);
}

void CoordinatorClient::OnRefused(const v1::Refusal& refusal, const v1::Operation& operation) {
  stream_.Hasten();
  Suspect(RefusalFinding(refusal, options_.rank, DescribeActivity(operation)));
}

void CoordinatorClient::OnPeerStop(const v1::Finding& finding) {
  const MutexLock lock(mutex_);
  pending_stop_.HearFromPeer(Completed(finding));
  has_news_of_stop_ = true;
  tick_wanted_.NotifyOne();
}

// Stops

v1::Finding CoordinatorClient::Completed(v1::Finding finding) const {
  finding.set_job(PrintableExcerpt(options_.job));
  if (!finding.has_step()) finding.set_step(activity_.steps());
  return finding;
}

void CoordinatorClient::OnNotice(const v1::Notice& notice) {
  const v1::Finding finding = Completed(notice.finding());
  const bool stops = finding.severity() == v1::SEVERITY_STOP;
  bool posts = true;
  if (stops) {
    const MutexLock lock(mutex_);
    // The coordinator repeats a stop on each new stream. Show it only once.
    if (pending_stop_.confirmed()) return;
    posts = !std::exchange(has_posted_stop_, true);
  }
  // Show the finding before any waiter wakes, because the waiter may then end the process.
  if (notice.print()) ShowFinding(notice, options_);
  if (vote_ == nullptr) posts &= notice.print();
  if (posts && options_.on_finding) options_.on_finding(PublicFinding(finding));
  if (!stops) return;
  {
    const MutexLock lock(mutex_);
    pending_stop_.Confirm(finding);
    if (vote_ == nullptr) pending_stop_.Block();
  }
  if (vote_ != nullptr) vote_->With([](VoteRouter& router) { router.RefuseFurtherOperations(); });
  CheckPendingStop({});
}

// The vote calls this under its lock, which failing needs too. So that is left to the ticker.
void CoordinatorClient::Suspect(const v1::Finding& finding) {
  const MutexLock lock(mutex_);
  pending_stop_.Suspect(Completed(finding));
  has_news_of_stop_ = true;
  tick_wanted_.NotifyOne();
}

void CoordinatorClient::CheckPendingStop(milliseconds elapsed) {
  const bool is_away = stream_.is_away();
  PendingStop::Due due;
  bool posts = false;
  {
    const MutexLock lock(mutex_);
    // A rank that has left needs nothing from the others, so only the coordinator's word counts.
    if (stop_ || (was_healthy_at_close_ && !pending_stop_.confirmed())) return;
    due = pending_stop_.Check(elapsed, is_away);
    stop_ = due.stop;
    posts = due.stop && !std::exchange(has_posted_stop_, true);
  }
  for (v1::AttachRequest& message : due.messages) Send(std::move(message));
  if (!due.stop) return;
  const v1::Finding& finding = *due.stop;
  if (!due.is_from_coordinator && is_away) ShowOwnStop(finding);
  if (posts && options_.on_finding) options_.on_finding(PublicFinding(finding));
  if (vote_ != nullptr) vote_->With([&](VoteRouter& router) { router.SpreadStop(finding); });
  Fail(StatusOf(finding));
}

// Rank 0 prints for the job, or rank 1 if rank 0 is the one that is gone.
void CoordinatorClient::ShowOwnStop(const v1::Finding& finding) {
  const bool is_first_gone = (finding.kind() == v1::FINDING_KIND_RANK_DIED ||
                              finding.kind() == v1::FINDING_KIND_RANK_LEFT) &&
                             !finding.culprits().empty() && finding.culprits(0).rank() == 0;
  if (finding.number() != 0 || options_.rank != (is_first_gone ? 1 : 0)) return;
  v1::Notice notice;
  *notice.mutable_finding() = finding;
  notice.mutable_finding()->set_count(1);
  notice.mutable_finding()->set_unix_ms(absl::ToUnixMillis(absl::Now()));
  ShowFinding(notice, options_);
}

void CoordinatorClient::Fail(const absl::Status& cause) {
  {
    const MutexLock lock(mutex_);
    if (cause.ok() || !failure_.ok()) return;
    failure_ = cause;
    for (const auto& [key, listener] : listeners_) listener(cause);
    failed_.NotifyAll();
  }
  if (vote_ != nullptr) vote_->Abort();
}

// The ticker

void CoordinatorClient::TickLoop() {
  Clock::time_point next_tick = Clock::now() + kTick;
  Clock::time_point next_heartbeat = Clock::now() + kHeartbeatInterval;
  bool was_urgent = false;
  std::uint64_t last_activity = 0;
  milliseconds waited{};
  for (std::uint64_t tick = 0;;) {
    std::optional<v1::StackRequest> stack_wanted;
    {
      const MutexLock lock(mutex_);
      tick_wanted_.WaitFor(mutex_, next_tick - Clock::now(), [&] {
        mutex_.AssumeHeld();
        return has_ended_ || has_news_of_stop_ || stack_wanted_.has_value();
      });
      if (has_ended_) return;
      has_news_of_stop_ = false;
      stack_wanted = std::exchange(stack_wanted_, std::nullopt);
    }
    const bool is_tick = Clock::now() >= next_tick;
    CheckPendingStop(is_tick ? kTick : milliseconds(0));
    v1::Heartbeat heartbeat = activity_.Heartbeat(kTick);
    if (stack_wanted) {
      SendHeartbeat(heartbeat);
      SendStack(*stack_wanted);
    }
    if (!is_tick) continue;
    next_tick = Clock::now() + kTick;
    ++tick;
    if (const auto reason = stream_.Tick();
        reason && vote_ != nullptr && options_.rank == 0 && status().ok()) {
      PrintToStderr(absl::StrCat("\n[gradsync] warning: the coordinator at ", options_.coordinator,
                                 " is away (", *reason,
                                 "). Training goes on, without its diagnosis until it is back.\n"));
    }

    const std::optional<std::uint32_t> voting_in =
        vote_ == nullptr ? std::nullopt : vote_->awaited_group();
    const bool has_moved =
        std::exchange(last_activity, heartbeat.activity()) != heartbeat.activity();
    waited = !has_moved && (voting_in || heartbeat.has_wait()) ? waited + kTick : milliseconds(0);
    if (waited.count() > 0 && stream_.is_away()) {
      v1::Wait wait = heartbeat.wait();
      if (voting_in) wait.set_group(*voting_in);
      JudgeWait(wait, waited);
    }

    // A wait for a vote needs no extra heartbeats, because the coordinator has its operation.
    const bool is_urgent = HasUrgentWait(heartbeat) && !voting_in;
    const bool changed = std::exchange(was_urgent, is_urgent) != is_urgent;
    if (changed || (is_urgent && tick % 2 == 0) || Clock::now() >= next_heartbeat) {
      next_heartbeat = Clock::now() + kHeartbeatInterval - (kTick / 2);
      SendHeartbeat(std::move(heartbeat));
    }
  }
}

void CoordinatorClient::SendHeartbeat(v1::Heartbeat heartbeat) {
  v1::AttachRequest request;
  v1::Heartbeat& sent = *request.mutable_heartbeat() = std::move(heartbeat);
  if (!sent.has_wait()) return Send(std::move(request));
  vote_->With([&](VoteRouter& router) {
    // A GPU runs behind the host, and can still be waiting in a group that has been closed.
    if (!router.TimeoutOf(sent.wait().group())) sent.clear_wait();
    Send(std::move(request));
  });
}

void CoordinatorClient::SendStack(const v1::StackRequest& request) {
  std::optional<v1::Stack> stack = embedding_.stack ? embedding_.stack(request) : std::nullopt;
  if (!stack) return;
  stack->set_text(PrintableExcerpt(stack->text()));
  v1::AttachRequest message;
  *message.mutable_stack() = *std::move(stack);
  Send(std::move(message));
}

// A transfer may take a moment to drain after a member has gone, and one between two other ranks
// does not need that member at all.
void CoordinatorClient::JudgeWait(const v1::Wait& wait, milliseconds waited) {
  const std::string activity = wait.description().empty() ? "an operation" : wait.description();
  vote_->With([&](VoteRouter& router) {
    const std::optional<v1::Refusal> failure = router.FirstFailure(wait.group());
    const std::optional<milliseconds> timeout = router.TimeoutOf(wait.group());
    if (failure && waited >= kHeartbeatInterval &&
        (!wait.has_transfer() ||
         (wait.transfer().has_peer() && wait.transfer().peer() == failure->members(0)))) {
      Suspect(RefusalFinding(*failure, options_.rank, activity));
    } else if (timeout && waited >= (timeout->count() > 0 ? *timeout : options_.timeout)) {
      Suspect(TimeoutFinding(waited, options_.rank, activity));
    }
  });
}

}  // namespace gradsync::internal
