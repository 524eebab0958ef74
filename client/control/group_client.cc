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
    std::shared_ptr<CoordinatorClient> link, std::string name, std::vector<int> ranks,
    std::chrono::milliseconds timeout) {
  const WorkerOptions& job = link->options();
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(job.rank) || distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= job.world_size) {
    return absl::InvalidArgumentError(absl::StrCat("a group needs different ranks below ",
                                                   job.world_size, " that include ", job.rank,
                                                   ", not [", absl::StrJoin(ranks, ", "), "]"));
  }

  const std::shared_ptr<GroupClient> group = OwnedByThisProcess(new GroupClient);
  group->handle_ = link->NewHandle();
  group->member_ = static_cast<int>(std::ranges::find(ranks, job.rank) - ranks.begin());
  v1::AttachRequest request;
  v1::OpenGroup& open = *request.mutable_open_group();
  open.set_handle(group->handle_);
  open.set_name(AsUtf8(name));
  open.set_timeout_ms(timeout.count());
  if (std::ssize(ranks) != job.world_size || !std::ranges::is_sorted(ranks)) {
    open.mutable_ranks()->Add(ranks.begin(), ranks.end());
  }
  link->Send(std::move(request));

  group->link_ = std::move(link);
  group->name_ = std::move(name);
  group->ranks_ = std::move(ranks);
  return group;
}

void GroupClient::SetTimeout(std::chrono::milliseconds timeout) {
  v1::AttachRequest request;
  request.mutable_set_timeout()->set_group(handle_);
  request.mutable_set_timeout()->set_timeout_ms(timeout.count());
  link_->Send(std::move(request));
}

bool GroupClient::Precedes(const GroupClient& other) const {
  return std::tie(name_, ranks_) < std::tie(other.name_, other.ranks_);
}

std::uint64_t GroupClient::Submit(v1::Operation operation) {
  operation.set_group(handle_);
  return link_->Submit(std::move(operation));
}

absl::StatusOr<v1::Answer> GroupClient::Ask(v1::Operation operation) {
  return link_->Await(Submit(std::move(operation)));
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
  wait.set_concurrent(link_->concurrent());
  return wait;
}

void GroupClient::Add(std::uint32_t id, const std::shared_ptr<Reducer>& set) {
  const std::scoped_lock lock(mutex_);
  sets_[id] = set;
}

void GroupClient::Release(std::uint32_t id) {
  {
    const std::scoped_lock lock(mutex_);
    sets_.erase(id);
  }
  v1::AttachRequest request;
  request.mutable_release_set()->set_group(handle_);
  request.mutable_release_set()->set_set(id);
  link_->Send(std::move(request));
}

std::map<std::uint32_t, std::shared_ptr<Reducer>> GroupClient::Sets() const {
  std::map<std::uint32_t, std::shared_ptr<Reducer>> live;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (auto strong = set.lock()) live.emplace(id, std::move(strong));
  }
  return live;
}

}  // namespace gradsync::internal
