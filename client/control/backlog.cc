#include "client/control/backlog.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/protocol.h"

namespace gradsync::internal {
namespace {

// About what a queued message takes in memory beyond its encoded size.
constexpr std::size_t kOverheadBytes = 512;
constexpr std::size_t kBatchBytes = 1U << 20U;

// Whether the message tells of something that a rank has seen by itself, and so is still worth
// sending after a gap.
bool IsEvidence(const v1::AttachRequest& message) {
  return message.has_non_finite() || message.has_fingerprint() || message.has_data_parallel_use() ||
         message.has_replica_check() || message.has_batch_digest() ||
         message.has_repeated_order() || message.has_recovery();
}

bool IsRepeated(const v1::AttachRequest& message) {
  return message.has_rank_exit() || message.has_transport_failure() || message.has_device_claim() ||
         message.has_non_finite_update() || message.has_shutdown() ||
         message.has_unreduced_update() || message.has_address_query() || message.has_stop();
}

// The handle of the group that a message of either kind above is about, if any.
std::optional<std::uint32_t> GroupOf(const v1::AttachRequest& message) {
  if (message.has_non_finite()) return message.non_finite().group();
  if (message.has_fingerprint()) return message.fingerprint().group();
  if (message.has_replica_check()) return message.replica_check().group();
  if (message.has_batch_digest()) return message.batch_digest().group();
  if (message.has_device_claim()) return message.device_claim().group();
  if (message.has_non_finite_update()) return message.non_finite_update().group();
  return std::nullopt;
}

}  // namespace

void Backlog::Count(v1::PeerTransfer& transfer) {
  const auto peer = transfer.has_peer() ? std::optional(transfer.peer()) : std::nullopt;
  v1::PeerTransfer& latest =
      transfers_[{transfer.group(), transfer.send(), peer, transfer.tag() % kTagClasses}];
  transfer.set_count(latest.count() + 1);
  latest = transfer;
}

void Backlog::Remember(const v1::AttachRequest& message) {
  if (IsRepeated(message)) {
    repeated_.push_back(message);
  } else if (message.has_backward_record()) {
    watched_steps_ = std::max(watched_steps_, message.backward_record().steps());
  } else if (message.has_watched_model()) {
    watched_.push_back(message);
    if (watched_.size() > kMaxWatchedModels) watched_.pop_front();
  } else if (message.has_goodbye()) {
    goodbye_ = message;
  } else if (message.has_close_group()) {
    const std::uint32_t handle = message.close_group().group();
    std::erase_if(transfers_, [&](const auto& entry) { return entry.second.group() == handle; });
    std::erase_if(repeated_, [&](const auto& kept) { return GroupOf(kept) == handle; });
  }
}

void Backlog::Add(v1::AttachRequest message, Time now) {
  Remember(message);
  if (is_connected_ && bytes_ > kMaxBytes) Disconnect();
  // Evidence may fill only half of the queue, or it would leave a new stream no room.
  if (is_connected_ || (IsEvidence(message) && bytes_ < kMaxBytes / 2)) {
    Enqueue(std::move(message), now);
  }
}

void Backlog::Enqueue(v1::AttachRequest message, Time since) {
  const std::size_t bytes = kOverheadBytes + message.ByteSizeLong();
  bytes_ += bytes;
  queue_.push_back({std::move(message), since, bytes});
}

void Backlog::Mark(std::uint32_t handle, std::uint64_t decided) {
  if (is_connected_) marks_[handle] = decided;
}

std::vector<v1::AttachRequest> Backlog::Take(Time now) {
  std::vector<v1::AttachRequest> taken;
  if (hello_) taken.push_back(*std::move(hello_));
  hello_.reset();
  if (queue_.empty() && marks_.empty()) return taken;
  v1::Batch* batch = taken.emplace_back().mutable_batch();
  std::size_t batch_bytes = 0;
  for (auto& [message, since, bytes] : queue_) {
    if (batch_bytes > 0 && batch_bytes + bytes > kBatchBytes) {
      batch = taken.emplace_back().mutable_batch();
      batch_bytes = 0;
    }
    batch_bytes += bytes;
    message.set_age_us((now - since) / std::chrono::microseconds(1));
    *batch->add_messages() = std::move(message);
  }
  for (const auto& [handle, decided] : std::exchange(marks_, {})) {
    v1::GroupMark& mark = *batch->add_marks();
    mark.set_group(handle);
    mark.set_decided(decided);
  }
  queue_.clear();
  bytes_ = 0;
  return taken;
}

void Backlog::Disconnect() {
  is_connected_ = false;
  hello_.reset();
  marks_.clear();
  bytes_ = 0;
  for (Queued& queued : std::exchange(queue_, {})) {
    if (IsEvidence(queued.message) && bytes_ < kMaxBytes / 2) {
      Enqueue(std::move(queued.message), queued.since);
    }
  }
}

void Backlog::Connect(v1::AttachRequest hello, Time now) {
  std::set<std::uint32_t> open;
  if (hello.hello().has_resume()) {
    v1::Resume& resume = *hello.mutable_hello()->mutable_resume();
    for (const v1::ResumedGroup& group : resume.groups()) open.insert(group.open().handle());
    for (const auto& [key, transfer] : transfers_) *resume.add_transfers() = transfer;
    resume.set_steps(std::max(resume.steps(), watched_steps_));
  }
  is_connected_ = true;
  hello_ = std::move(hello);
  std::vector<Queued> evidence = std::exchange(queue_, {});
  bytes_ = 0;
  for (const v1::AttachRequest& message : watched_) Enqueue(message, now);
  for (Queued& queued : evidence) {
    const std::optional<std::uint32_t> handle = GroupOf(queued.message);
    if (!handle || open.contains(*handle)) Enqueue(std::move(queued.message), queued.since);
  }
  for (const v1::AttachRequest& message : repeated_) Enqueue(message, now);
  if (goodbye_) Enqueue(*goodbye_, now);
}

}  // namespace gradsync::internal
