// What a process holds for the coordinator: the messages that it has yet to send, and the few that
// it must repeat on a new stream. See `Resume` in worker.proto.
#ifndef GRADSYNC_CLIENT_CONTROL_BACKLOG_H_
#define GRADSYNC_CLIENT_CONTROL_BACKLOG_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// Has no threads, clock or I/O. Its size is bounded, however long the coordinator is away or slow.
// Not thread-safe.
class Backlog {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // The most that the unsent messages may take, apart from the latest one.
  static constexpr std::size_t kMaxBytes = 16U << 20U;

  // Queues `message`. Without a stream, only evidence for detectors is queued. If the queue is
  // full, the stream is taken to be lost, because no operation may be missing from one.
  void Add(v1::AttachRequest message, Time now);
  // Fills in the `count` of a transfer that is about to be added.
  void Count(v1::PeerTransfer& transfer);
  // As in `GroupMark`.
  void Mark(std::uint32_t handle, std::uint64_t decided);

  // Removes all that is queued, and returns it as the messages to write.
  std::vector<v1::AttachRequest> Take(Time now);

  // Notes that the stream is lost, and drops what a `Resume` makes needless.
  void Disconnect();
  // Begins a stream with `hello`. If that has a `Resume`, adds to it what only the backlog knows.
  void Connect(v1::AttachRequest hello, Time now);

  [[nodiscard]] bool is_connected() const { return is_connected_; }
  [[nodiscard]] bool has_unsent() const {
    return is_connected_ && (hello_ || !queue_.empty() || !marks_.empty());
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  struct Queued {
    v1::AttachRequest message;
    Time since;
    std::size_t bytes;
  };
  // The key by which peer transfers are counted: the group, whether it is a send, the peer, and the
  // tag modulo kTagClasses.
  using TransferKey = std::tuple<std::uint32_t, bool, std::optional<std::uint32_t>, std::uint32_t>;

  // Keeps what a new stream needs of `message`.
  void Remember(const v1::AttachRequest& message);
  void Enqueue(v1::AttachRequest message, Time since);

  bool is_connected_ = false;
  std::optional<v1::AttachRequest> hello_;  // Until it has been taken.
  std::vector<Queued> queue_;
  std::size_t bytes_ = 0;
  std::map<std::uint32_t, std::uint64_t> marks_;  // The unsent ones, by handle.

  std::map<TransferKey, v1::PeerTransfer> transfers_;
  std::vector<v1::AttachRequest> repeated_;  // Sent again, unchanged, on each new stream.
  std::deque<v1::AttachRequest> watched_;    // Likewise, the latest few `WatchedModel`s.
  std::optional<v1::AttachRequest> goodbye_;
  std::uint64_t watched_steps_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_BACKLOG_H_
