// The models that a job's ranks have declared with `WatchedModel`.
#ifndef GRADSYNC_SERVER_CORE_STATE_WATCHED_MODELS_H_
#define GRADSYNC_SERVER_CORE_STATE_WATCHED_MODELS_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>

#include "gradsync/v1/watch.pb.h"

namespace gradsync::server {

// Holds one copy of each declaration, however many ranks have sent it. Memory is bounded: the
// oldest declarations are dropped first.
class WatchedModels {
 public:
  // `model` must have been validated. Does nothing if its id is known.
  void Add(const v1::WatchedModel& model);

  // Null if the id is not known.
  std::shared_ptr<const v1::WatchedModel> Find(std::uint64_t id) const;

 private:
  std::map<std::uint64_t, std::shared_ptr<const v1::WatchedModel>> by_id_;
  std::deque<std::uint64_t> oldest_first_;
  std::uint64_t bytes_ = 0;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_WATCHED_MODELS_H_
