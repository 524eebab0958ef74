#include "client/control/group_client.h"

#include <algorithm>
#include <optional>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::size_t kMaxPendingOperations = 1U << 16U;

}  // namespace

absl::StatusOr<std::shared_ptr<GroupClient>> GroupClient::Open(
    std::shared_ptr<CoordinatorClient> coordinator, std::string name, std::vector<int> ranks,
    std::chrono::milliseconds timeout) {
  const WorkerOptions& job = coordinator->options();
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(job.rank) || distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= job.world_size) {
    return absl::InvalidArgumentError(absl::StrCat("a group needs different ranks below ",
                                                   job.world_size, " that include ", job.rank,
                                                   ", not [", absl::StrJoin(ranks, ", "), "]"));
  }

  std::shared_ptr<GroupClient> group = OwnedByThisProcess(new GroupClient);
  group->member_ = static_cast<int>(std::ranges::find(ranks, job.rank) - ranks.begin());
  group->handle_ = coordinator->vote().With([&](VoteRouter& router) {
    return router.Open(AsUtf8(name), {ranks.begin(), ranks.end()}, timeout);
  });
  group->coordinator_ = std::move(coordinator);
  group->name_ = std::move(name);
  group->ranks_ = std::move(ranks);
  return group;
}

GroupClient::~GroupClient() {
  coordinator_->vote().With([&](VoteRouter& router) { router.Release(handle_); });
}

void GroupClient::SetTimeout(std::chrono::milliseconds timeout) {
  coordinator_->vote().With([&](VoteRouter& router) { router.SetTimeout(handle_, timeout); });
}

bool GroupClient::Precedes(const GroupClient& other) const {
  return std::tie(name_, ranks_) < std::tie(other.name_, other.ranks_);
}

std::uint64_t GroupClient::Submit(v1::Operation operation) {
  operation.set_group(handle_);
  return coordinator_->Submit(std::move(operation));
}

absl::StatusOr<v1::Answer> GroupClient::Await(std::uint64_t request, const Poll& transport_health) {
  std::optional<v1::Answer> answer;
  const auto take = [&](VoteRouter& router) {
    answer = router.TakeAnswer(request);
    return answer.has_value();
  };
  GRADSYNC_RETURN_IF_ERROR(coordinator_->Await(handle_, take, transport_health));
  return std::move(answer).value_or(v1::Answer());
}

absl::Status GroupClient::AwaitMatch(std::uint64_t request) {
  return coordinator_->Await(
      handle_, [&](VoteRouter& router) { return router.IsDecided(handle_, request); });
}

bool GroupClient::is_far_ahead() const {
  return coordinator_->vote().With(
      [&](VoteRouter& router) { return router.PendingIn(handle_) >= kMaxPendingOperations; });
}

absl::Status GroupClient::AwaitOthers() {
  return coordinator_->Await(handle_, [&](VoteRouter& router) {
    return router.PendingIn(handle_) < kMaxPendingOperations;
  });
}

absl::StatusOr<v1::Answer> GroupClient::Ask(v1::Operation operation) {
  return Await(Submit(std::move(operation)));
}

absl::StatusOr<v1::Exchanged> GroupClient::Exchange(std::string value) {
  v1::Operation operation;
  operation.mutable_exchange()->set_value(std::move(value));
  GRADSYNC_ASSIGN_OR_RETURN(v1::Answer answer, Ask(std::move(operation)));
  return std::move(*answer.mutable_exchanged());
}

v1::Wait GroupClient::WaitFor(std::string_view description) const {
  v1::Wait wait;
  wait.set_description(PrintableExcerpt(description));
  wait.set_group(handle_);
  wait.set_concurrent(coordinator_->concurrent());
  return wait;
}

void GroupClient::ReleaseSet(std::uint32_t id) {
  coordinator_->vote().With([&](VoteRouter& router) { router.ReleaseSet(handle_, id); });
}

}  // namespace gradsync::internal
