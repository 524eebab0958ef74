// Collectives among the members on one host, streamed through a small ring of shared memory.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "client/transport/monitor.h"
#include "client/transport/shm/region.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// A transfer goes in rounds of one chunk, which stays in the cache from its packing to its
// unpacking. So each tensor is read from memory once, and written once.
//
// Members are known by their seat. One thread at a time, but any may call Leave().
class Ring {
 public:
  static std::size_t BytesFor(int seats);

  // `members` gives each seat's number in the group, for errors.
  Ring(std::unique_ptr<Region> region, std::vector<int> members, int seat,
       std::chrono::milliseconds timeout, std::shared_ptr<Monitor> monitor);

  ~Ring() { Leave(); }

  enum class Thread : std::uint8_t { kCallers, kOwn };

  // Every seat runs the same transfers, whose root is a seat. A source that is also a destination
  // must not overlap itself.
  absl::Status Run(const Transfer& transfer, const Ends& ends, Thread thread);

  // Has the members that need more of this one fail, and has its own wait look at the monitor.
  void Leave();

 private:
  enum Stage : std::uint8_t { kPacked, kReduced, kUnpacked, kStages };
  struct Lane;
  struct Job;

  [[nodiscard]] int seats() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] Lane& LaneOf(int seat) const;
  [[nodiscard]] std::byte* ChunkOf(int seat, std::uint64_t round) const;

  absl::Status Pack(const Job& job, std::uint64_t round);
  absl::Status Reduce(const Job& job, std::uint64_t round);
  absl::Status Unpack(Job& job, std::uint64_t round);

  void Publish(Stage stage, std::uint64_t round);
  // Waits until `seat` has done `stage` of `round`.
  absl::Status Await(const Job& job, int seat, Stage stage, std::uint64_t round);
  absl::Status AwaitPacked(const Job& job, int seat, std::uint64_t round);
  // Fails if a member has gone before the end of `job`. Only a `probe` finds one that has died.
  [[nodiscard]] absl::Status CheckPeers(const Job& job, bool probe) const;

  const std::unique_ptr<Region> region_;
  const std::vector<int> members_;
  const int seat_;
  const std::int64_t chunk_bytes_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<Monitor> monitor_;
  std::uint64_t rounds_ = 0;  // Of all transfers so far.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_RING_H_
