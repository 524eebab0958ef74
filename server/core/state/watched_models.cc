#include "server/core/state/watched_models.h"

#include "common/protocol.h"

namespace gradsync::server {
namespace {

constexpr std::size_t kWatchedModelsKept = 1024;

}  // namespace

void WatchedModels::Add(const v1::WatchedModel& model) {
  if (by_id_.contains(model.id())) return;
  by_id_[model.id()] = std::make_shared<v1::WatchedModel>(model);
  oldest_first_.push_back(model.id());
  bytes_ += model.ByteSizeLong();
  while (by_id_.size() > kWatchedModelsKept || bytes_ > kMaxMessageBytes) {
    bytes_ -= by_id_.extract(oldest_first_.front()).mapped()->ByteSizeLong();
    oldest_first_.pop_front();
  }
}

std::shared_ptr<const v1::WatchedModel> WatchedModels::Find(std::uint64_t id) const {
  const auto found = by_id_.find(id);
  return found == by_id_.end() ? nullptr : found->second;
}

}  // namespace gradsync::server
