#include "client/control/group_client.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/base/process_owned.h"
#include "client/base/utf8.h"
#include "common/status_macros.h"

namespace gradsync::internal {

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
  group->handle_ = coordinator->NewHandle();
  group->member_ = static_cast<int>(std::ranges::find(ranks, job.rank) - ranks.begin());
  v1::AttachRequest request;
  v1::OpenGroup& open = *request.mutable_open_group();
  open.set_handle(group->handle_);
  open.set_name(AsUtf8(name));
  open.set_timeout_ms(timeout.count());
  if (std::ssize(ranks) != job.world_size || !std::ranges::is_sorted(ranks)) {
    open.mutable_ranks()->Add(ranks.begin(), ranks.end());
  }
  coordinator->Send(std::move(request));

  group->coordinator_ = std::move(coordinator);
  group->name_ = std::move(name);
  group->ranks_ = std::move(ranks);
  return group;
}

void GroupClient::SetTimeout(std::chrono::milliseconds timeout) {
  v1::AttachRequest request;
  request.mutable_set_timeout()->set_group(handle_);
  request.mutable_set_timeout()->set_timeout_ms(timeout.count());
  coordinator_->Send(std::move(request));
}

bool GroupClient::Precedes(const GroupClient& other) const {
  return std::tie(name_, ranks_) < std::tie(other.name_, other.ranks_);
}

std::uint64_t GroupClient::Submit(v1::Operation operation) {
  operation.set_group(handle_);
  return coordinator_->Submit(std::move(operation));
}

absl::StatusOr<v1::Answer> GroupClient::Ask(v1::Operation operation) {
  return coordinator_->Await(Submit(std::move(operation)));
}

absl::StatusOr<std::vector<std::string>> GroupClient::Exchange(std::string value) {
  v1::Operation operation;
  operation.mutable_exchange()->set_value(std::move(value));
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, Ask(std::move(operation)));
  const auto& values = answer.exchanged().values();
  return std::vector<std::string>(values.begin(), values.end());
}

v1::Wait GroupClient::WaitFor(std::string_view description) const {
  v1::Wait wait;
  wait.set_description(PrintableExcerpt(description));
  wait.set_group(handle_);
  wait.set_concurrent(coordinator_->concurrent());
  return wait;
}

void GroupClient::ReleaseSet(std::uint32_t id) {
  v1::AttachRequest request;
  request.mutable_release_set()->set_group(handle_);
  request.mutable_release_set()->set_set(id);
  coordinator_->Send(std::move(request));
}

}  // namespace gradsync::internal
