#include "client/transport/shm/ring.h"

#include <hwy/cache_control.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <ctime>
#include <utility>

#include "absl/strings/str_format.h"
#include "client/transport/host/pack.h"
#include "client/transport/host/reduce.h"
#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

constexpr std::int64_t kPageBytes = 4096;
constexpr std::int64_t kCacheLineBytes = 64;
// The usual size of a chunk. Smaller chunks make members wait for each other more often, and larger
// ones do not stay in the cache.
constexpr std::int64_t kChunkBytes = 256 << 10;
// A transfer of up to kShortTransferBytes fills only kShortChunkBytes of each chunk. That leaves
// room in the cache for the transfer's tensors as well.
constexpr std::int64_t kShortTransferBytes = 2 << 20;
constexpr std::int64_t kShortChunkBytes = 64 << 10;
// A member packs round n, reduces round n - 1 and unpacks round n - 2 in turn. So whatever it needs
// from the other members was due a whole round earlier, and it seldom has to wait.
constexpr std::uint64_t kChunksPerSeat = 4;
// A waiter spins for this long before it sleeps. That is about what it costs to sleep and be woken.
constexpr std::chrono::microseconds kLongestSpin{30};

std::int64_t ChunkBytesFor(int seats) { return std::max(kChunkBytes, seats * kPageBytes); }

// How many elements of `transfer` go through a chunk in one round. All members must get the same
// number, so it depends only on fields on which they agree.
std::int64_t ElementsPerRound(const Transfer& transfer, int seats) {
  const std::int64_t size = SizeOf(transfer.dtype);
  if (transfer.count > kShortTransferBytes / size) return ChunkBytesFor(seats) / size;
  return std::max(kShortChunkBytes, seats * kPageBytes) / size;
}

// Sleeps on the futex `word` until it is woken, for one poll interval at most. Returns at once if
// `word` no longer equals `expected`.
void Sleep(std::atomic<std::uint32_t>& word, std::uint32_t while_it_is) {
  const timespec limit = {.tv_nsec = std::chrono::nanoseconds(kTransportPollInterval).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, while_it_is, &limit, nullptr, 0);
}

void WakeAll(std::atomic<std::uint32_t>& word) {
  ++word;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

// Drops from the front of `segments` those that lie wholly before `element` of the flat array.
void SkipTo(std::int64_t element, std::span<const Segment>& segments) {
  while (!segments.empty() && segments.front().offset + segments.front().count <= element) {
    segments = segments.subspan(1);
  }
}

// Whether a member can use FusedSumOnHost() for the share that it sums. It then reads that share
// straight from its tensors and writes the result straight back, without packing it first.
bool CanFold(const Transfer& transfer, const Ends& ends) {
  const auto same_place = [](const Segment& source, const Segment& destination) {
    return source.offset == destination.offset && source.count == destination.count;
  };
  return transfer.dtype == DType::kFloat32 && transfer.reduction == Reduction::kSum &&
         ends.unpack_scale == 1 && std::ranges::equal(ends.sources, ends.destinations, same_place);
}

}  // namespace

// One member's progress. It lies in shared memory, on the page before that member's chunks. Several
// processes use it, and any of them may die, so it has only atomics and no mutex.
struct Ring::Lane {
  // For each stage, how many rounds the member has completed, over all transfers.
  std::array<std::atomic<std::uint64_t>, kStages> rounds_done;
  // For each chunk, DigestOf() the transfer whose data it holds. Written before the round is
  // published as packed, and read only afterwards.
  std::array<std::uint64_t, kChunksPerSeat> digests;
  std::atomic<std::uint32_t> left;  // Set by Leave().
  // The futex on which other members sleep while they wait for this one, and how many are asleep.
  // Publish() makes the system call only if there are sleepers.
  alignas(kCacheLineBytes) std::atomic<std::uint32_t> bell;
  std::atomic<std::uint32_t> sleepers;
};

// The state of one call of Run().
struct Ring::Job {
  // WindowOf() gives the elements of the flat array that a round handles. In an all-reduce, each
  // member sums one share of those, which ShareOf() gives. Shares begin on cache lines.
  [[nodiscard]] Window WindowOf(std::uint64_t round) const {
    const auto begin = static_cast<std::int64_t>(round - first_round) * chunk;
    return {begin, std::min(begin + chunk, transfer.count), transfer.narrowed};
  }
  [[nodiscard]] Window ShareOf(int seat, std::uint64_t round) const {
    const Window whole = WindowOf(round);
    const std::int64_t line = kCacheLineBytes / SizeOf(transfer.dtype);
    const std::int64_t share = DivideRoundingUp(whole.end - whole.begin, seats * line) * line;
    const std::int64_t begin = std::min(whole.begin + (seat * share), whole.end);
    return {begin, std::min(begin + share, whole.end), transfer.narrowed};
  }
  // The offset in bytes of `share` within a chunk.
  [[nodiscard]] std::int64_t OffsetOf(const Window& share, std::uint64_t round) const {
    return (share.begin - WindowOf(round).begin) * SizeOf(transfer.dtype);
  }

  Transfer transfer;
  Ends ends;  // Unpack() drops the segments that earlier rounds have completed.
  Thread thread;
  int seats;
  std::int64_t chunk;  // Elements in each round.
  std::uint64_t digest;
  std::uint64_t first_round;
  std::uint64_t end_round;
  bool folds = seats > 1 && CanFold(transfer, ends);
};

std::size_t Ring::BytesFor(int seats) {
  return seats * (kPageBytes + (kChunksPerSeat * ChunkBytesFor(seats)));
}

Ring::Ring(std::unique_ptr<Region> region, std::vector<int> members, int seat,
           std::chrono::milliseconds timeout, std::shared_ptr<Monitor> monitor)
    : region_(std::move(region)),
      members_(std::move(members)),
      seat_(seat),
      chunk_bytes_(ChunkBytesFor(seats())),
      timeout_(timeout),
      monitor_(std::move(monitor)) {}

Ring::Lane& Ring::LaneOf(int seat) const {
  const std::size_t offset = seat * (kPageBytes + (kChunksPerSeat * chunk_bytes_));
  return *reinterpret_cast<Lane*>(region_->data() + offset);
}

std::byte* Ring::ChunkOf(int seat, std::uint64_t round) const {
  auto* const lane = reinterpret_cast<std::byte*>(&LaneOf(seat));
  return lane + kPageBytes + (round % kChunksPerSeat * chunk_bytes_);
}

absl::Status Ring::Run(const Transfer& transfer, const Ends& ends, Thread thread) {
  const std::int64_t chunk = ElementsPerRound(transfer, seats());
  const std::uint64_t first = rounds_;
  rounds_ += DivideRoundingUp(transfer.count, chunk);
  Job job{transfer, ends, thread, seats(), chunk, DigestOf(transfer), first, rounds_};
  for (std::uint64_t round = first; round < rounds_ + 2; ++round) {
    if (round < rounds_) GRADSYNC_RETURN_IF_ERROR(Pack(job, round));
    if (round > first && round <= rounds_) GRADSYNC_RETURN_IF_ERROR(Reduce(job, round - 1));
    if (round > first + 1) GRADSYNC_RETURN_IF_ERROR(Unpack(job, round - 2));
  }
  return absl::OkStatus();
}

absl::Status Ring::Pack(const Job& job, std::uint64_t round) {
  // The chunk can be reused only when every member has unpacked the round that it held before.
  for (int seat = 0; seat < seats() && round >= kChunksPerSeat; ++seat) {
    GRADSYNC_RETURN_IF_ERROR(Await(job, seat, kUnpacked, round - kChunksPerSeat));
  }
  const Window window = job.WindowOf(round);
  const auto pack = [&](const Window& part) {
    PackOnHost(job.transfer.dtype, job.ends.sources, job.ends.pack_scale,
               ChunkOf(seat_, round) + job.OffsetOf(part, round), job.transfer.mark, part);
  };
  if (job.folds) {
    const Window own = job.ShareOf(seat_, round);
    pack({window.begin, own.begin});
    pack({own.end, window.end});
  } else {
    pack(window);
  }
  LaneOf(seat_).digests[round % kChunksPerSeat] = job.digest;
  Publish(kPacked, round);
  return absl::OkStatus();
}

// Only one member sums each share, so every member gets the same bits. It accumulates the sum in
// the next member's chunk, on top of that member's values, so those cache lines cross between the
// two cores only once in each direction.
absl::Status Ring::Reduce(const Job& job, std::uint64_t round) {
  if (job.transfer.kind != Transfer::Kind::kAllReduce) return absl::OkStatus();
  const Window share = job.ShareOf(seat_, round);
  const std::int64_t offset = job.OffsetOf(share, round);
  const int next = (seat_ + 1) % seats();
  GRADSYNC_RETURN_IF_ERROR(AwaitPacked(job, next, round));
  for (int distance = 1; distance < seats() - (job.folds ? 1 : 0); ++distance) {
    const int seat = (next + distance) % seats();
    GRADSYNC_RETURN_IF_ERROR(AwaitPacked(job, seat, round));
    ReduceOnHost(job.transfer.dtype, job.transfer.reduction, ChunkOf(seat, round) + offset,
                 ChunkOf(next, round) + offset, share.end - share.begin);
  }
  if (job.folds) {
    FoldOnHost(job.ends.sources, job.ends.destinations, job.ends.pack_scale,
               ChunkOf(next, round) + offset, ChunkOf(seat_, round) + offset, job.transfer.mark,
               share);
  }
  Publish(kReduced, round);
  return absl::OkStatus();
}

absl::Status Ring::Unpack(Job& job, std::uint64_t round) {
  const Transfer& transfer = job.transfer;
  SkipTo(job.WindowOf(round).begin, job.ends.sources);
  SkipTo(job.WindowOf(round).begin, job.ends.destinations);
  for (int distance = job.folds ? 1 : 0; distance < seats(); ++distance) {
    const int seat = (seat_ + distance) % seats();
    Window part = job.WindowOf(round);
    const std::byte* from = ChunkOf(seat, round);
    if (transfer.kind == Transfer::Kind::kAllReduce) {
      GRADSYNC_RETURN_IF_ERROR(Await(job, seat, kReduced, round));
      part = job.ShareOf(seat, round);
      from = ChunkOf((seat + 1) % seats(), round) + job.OffsetOf(part, round);
    } else if (transfer.kind == Transfer::Kind::kAllGather) {
      GRADSYNC_RETURN_IF_ERROR(AwaitPacked(job, seat, round));
      part = {part.begin + (seat * transfer.count), part.end + (seat * transfer.count)};
    } else if (seat == transfer.root) {
      GRADSYNC_RETURN_IF_ERROR(AwaitPacked(job, seat, round));
    } else {
      continue;
    }
    UnpackOnHost(transfer.dtype, from, job.ends.unpack_scale, job.ends.destinations, part);
  }
  Publish(kUnpacked, round);
  return absl::OkStatus();
}

void Ring::Publish(Stage stage, std::uint64_t round) {
  Lane& own = LaneOf(seat_);
  own.rounds_done[stage] = round + 1;
  if (own.sleepers > 0) WakeAll(own.bell);
}

void Ring::Leave() {
  LaneOf(seat_).left = 1;
  for (int seat = 0; seat < seats(); ++seat) WakeAll(LaneOf(seat).bell);
}

absl::Status Ring::AwaitPacked(const Job& job, int seat, std::uint64_t round) {
  GRADSYNC_RETURN_IF_ERROR(Await(job, seat, kPacked, round));
  if (LaneOf(seat).digests[round % kChunksPerSeat] == job.digest) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("member %d is at a different transfer", members_[seat]));
}

absl::Status Ring::Await(const Job& job, int seat, Stage stage, std::uint64_t round) {
  Lane& lane = LaneOf(seat);
  const auto is_done = [&] { return lane.rounds_done[stage] > round; };
  if (is_done()) return absl::OkStatus();
  const Clock::time_point began = Clock::now();
  while (Clock::now() - began < kLongestSpin) {
    if (is_done()) return absl::OkStatus();
    hwy::Pause();
  }

  for (Clock::time_point next_poll = began + kTransportPollInterval;;) {
    ++lane.sleepers;
    const std::uint32_t bell = lane.bell;
    absl::Status status = monitor_->status();
    if (status.ok()) status = CheckPeers(job, /*probe=*/false);
    if (status.ok() && !is_done()) Sleep(lane.bell, bell);
    --lane.sleepers;
    if (is_done()) return absl::OkStatus();
    GRADSYNC_RETURN_IF_ERROR(status);

    const Clock::time_point now = Clock::now();
    if (now < next_poll) continue;
    next_poll = now + kTransportPollInterval;
    if (job.thread == Thread::kCallers) GRADSYNC_RETURN_IF_ERROR(monitor_->Poll());
    GRADSYNC_RETURN_IF_ERROR(CheckPeers(job, /*probe=*/true));
    if (now - began >= timeout_) {
      return absl::DeadlineExceededError(
          absl::StrFormat("waited %d ms for member %d", timeout_.count(), members_[seat]));
    }
  }
}

absl::Status Ring::CheckPeers(const Job& job, bool probe) const {
  for (int seat = 0; seat < seats(); ++seat) {
    const Lane& lane = LaneOf(seat);
    const bool is_gone = seat != seat_ && (lane.left != 0 || (probe && !region_->IsPresent(seat)));
    if (is_gone && lane.rounds_done[kUnpacked] < job.end_round) {
      return absl::UnavailableError(
          absl::StrFormat("lost the connection to member %d (shared memory)", members_[seat]));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsync::internal
