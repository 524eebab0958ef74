// Collectives among the members on one host, streamed through shared memory.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/transport/shm/region.h"
#include "client/transport/support/monitor.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// Each member owns a small ring buffer of chunks in the shared memory. A transfer proceeds in
// rounds of one chunk: every member packs a chunk, sums its share of all members' chunks if the
// transfer is an all-reduce, and unpacks the result. A chunk stays in the cache from packing to
// unpacking, so each tensor is read from main memory once and written once.
//
// Here a member is identified by its *local index*: its position among the members of its host.
// Calls come from one thread at a time, except that any thread may call Leave().
class Ring {
 public:
  // The size of the Region that a ring of `local_size` members needs.
  static std::size_t BytesFor(int local_size);

  // `members` maps each local index to that member's number in the group, which error messages use.
  Ring(std::unique_ptr<Region> region, std::vector<int> members, int local_index,
       std::chrono::milliseconds timeout, std::shared_ptr<Monitor> monitor);

  ~Ring() { Leave(); }

  // Which thread calls Run(): the transport's caller, or its worker. Only the caller's thread runs
  // TransportOptions::poll while it waits.
  enum class Thread : std::uint8_t { kCaller, kWorker };

  // Runs `transfer` and blocks until this member's destinations hold the result. All members of the
  // host must run the same transfers in the same order. The root of a broadcast is given as a local
  // index. If a tensor is both a source and a destination, no two of its elements may share memory.
  absl::Status Run(const Transfer& transfer, const TransferTensors& tensors, Thread thread);

  // Marks this member as gone and wakes all waiters. Peers that still need its data fail, and a
  // local waiter sees any failure that is recorded in the monitor.
  void Leave();

 private:
  enum Stage : std::uint8_t { kPacked, kReduced, kUnpacked, kStages };
  struct MemberState;
  struct Task;

  [[nodiscard]] int local_size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] MemberState& StateOf(int local_index) const;
  [[nodiscard]] std::byte* ChunkOf(int local_index, std::uint64_t round) const;

  absl::Status Pack(const Task& task, std::uint64_t round);
  absl::Status Reduce(const Task& task, std::uint64_t round);
  absl::Status Unpack(Task& task, std::uint64_t round);

  // Announces that this member has completed `stage` of `round`.
  void Publish(Stage stage, std::uint64_t round);
  // Waits until the member at `local_index` has completed `stage` of `round`.
  absl::Status Await(const Task& task, int local_index, Stage stage, std::uint64_t round);
  // Await() for kPacked, which also fails if that member packed a different transfer.
  absl::Status AwaitPacked(const Task& task, int local_index, std::uint64_t round);
  // Fails if a peer has gone before completing `task`. Without `probe`, this notices only peers
  // that called Leave(). With `probe`, it makes a system call for each peer, and also notices those
  // that died.
  [[nodiscard]] absl::Status CheckPeers(const Task& task, bool probe) const;

  const std::unique_ptr<Region> region_;
  const std::vector<int> members_;
  const int local_index_;
  const std::int64_t chunk_bytes_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<Monitor> monitor_;
  std::uint64_t rounds_ = 0;  // The number of rounds in all transfers so far.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_
