#include "client/group_link.h"

#include <algorithm>
#include <set>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/process_owned.h"
#include "client/utf8.h"
#include "common/status_macros.h"

namespace gradsync::internal {

absl::StatusOr<std::shared_ptr<GroupLink>> GroupLink::Open(std::shared_ptr<Link> link,
                                                           std::string name, std::vector<int> ranks,
                                                           std::chrono::milliseconds timeout) {
  const WorkerOptions& job = link->options();
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (!distinct.contains(job.rank) || distinct.size() != ranks.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= job.world_size) {
    return absl::InvalidArgumentError(absl::StrCat("a group needs different ranks below ",
                                                   job.world_size, " that include ", job.rank,
                                                   ", not [", absl::StrJoin(ranks, ", "), "]"));
  }

  const std::shared_ptr<GroupLink> group = OwnedByThisProcess(new GroupLink);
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

void GroupLink::SetTimeout(std::chrono::milliseconds timeout) {
  v1::AttachRequest request;
  request.mutable_set_timeout()->set_group(handle_);
  request.mutable_set_timeout()->set_timeout_ms(timeout.count());
  link_->Send(std::move(request));
}

bool GroupLink::Precedes(const GroupLink& other) const {
  return std::tie(name_, ranks_) < std::tie(other.name_, other.ranks_);
}

std::uint64_t GroupLink::Submit(v1::Operation operation) {
  operation.set_group(handle_);
  return link_->Submit(std::move(operation));
}

absl::StatusOr<v1::Answer> GroupLink::Ask(v1::Operation operation) {
  return link_->Await(Submit(std::move(operation)));
}

absl::StatusOr<std::vector<std::string>> GroupLink::Exchange(std::string value) {
  v1::Operation operation;
  operation.mutable_exchange()->set_value(std::move(value));
  GRADSYNC_ASSIGN_OR_RETURN(const v1::Answer answer, Ask(std::move(operation)));
  const auto& values = answer.exchanged().values();
  return std::vector<std::string>(values.begin(), values.end());
}

v1::Wait GroupLink::WaitFor(std::string_view description) const {
  v1::Wait wait;
  wait.set_description(PrintableExcerpt(description));
  wait.set_group(handle_);
  wait.set_concurrent(link_->concurrent());
  return wait;
}

void GroupLink::Add(std::uint32_t id, const std::shared_ptr<Reducer>& set) {
  const std::scoped_lock lock(mutex_);
  sets_[id] = set;
}

void GroupLink::Release(std::uint32_t id) {
  {
    const std::scoped_lock lock(mutex_);
    sets_.erase(id);
  }
  v1::AttachRequest request;
  request.mutable_release_set()->set_group(handle_);
  request.mutable_release_set()->set_set(id);
  link_->Send(std::move(request));
}

std::map<std::uint32_t, std::shared_ptr<Reducer>> GroupLink::Sets() const {
  std::map<std::uint32_t, std::shared_ptr<Reducer>> live;
  const std::scoped_lock lock(mutex_);
  for (const auto& [id, set] : sets_) {
    if (auto strong = set.lock()) live.emplace(id, std::move(strong));
  }
  return live;
}

}  // namespace gradsync::internal
