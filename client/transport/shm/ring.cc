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
#include "client/transport/support/flat_array.h"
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
constexpr std::uint64_t kChunksPerMember = 4;
// A waiter spins for this long before it sleeps. That is about what it costs to sleep and be woken.
constexpr std::chrono::microseconds kLongestSpin{30};

std::int64_t ChunkBytesFor(int local_size) {
  return std::max(kChunkBytes, local_size * kPageBytes);
}

// How many elements of `transfer` go through a chunk in one round. All members must get the same
// number, so it depends only on fields on which they agree.
std::int64_t ElementsPerRound(const Transfer& transfer, int local_size) {
  const std::int64_t size = SizeOf(transfer.dtype);
  if (transfer.count > kShortTransferBytes / size) return ChunkBytesFor(local_size) / size;
  return std::max(kShortChunkBytes, local_size * kPageBytes) / size;
}

// Sleeps on the futex `word` until it is woken, for one poll interval at most. Returns at once if
// `word` no longer equals `expected`.
void Sleep(std::atomic<std::uint32_t>& word, std::uint32_t expected) {
  const timespec limit = {.tv_nsec = std::chrono::nanoseconds(kTransportPollInterval).count()};
  syscall(SYS_futex, &word, FUTEX_WAIT, expected, &limit, nullptr, 0);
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
bool CanFuse(const Transfer& transfer, const TransferTensors& tensors) {
  const auto same_range = [](const Segment& source, const Segment& destination) {
    return source.offset == destination.offset && source.count == destination.count;
  };
  return transfer.dtype == DType::kFloat32 && transfer.reduction == Reduction::kSum &&
         tensors.unpack_scale == 1 &&
         std::ranges::equal(tensors.sources, tensors.destinations, same_range);
}

}  // namespace

// One member's progress. It lies in shared memory, on the page before that member's chunks. Several
// processes use it, and any of them may die, so they synchronise through atomics, with no mutex.
struct Ring::MemberState {
  // For each stage, how many rounds the member has completed, over all transfers.
  std::array<std::atomic<std::uint64_t>, kStages> rounds_done;
  // For each chunk, DigestOf() the transfer whose data it holds. Written before the round is
  // published as packed, and read only afterwards.
  std::array<std::uint64_t, kChunksPerMember> digests;
  std::atomic<std::uint32_t> has_left;  // Set by Leave().
  // The futex on which other members sleep while they wait for this one, and how many are asleep.
  // Publish() makes the system call only if there are sleepers.
  alignas(kCacheLineBytes) std::atomic<std::uint32_t> futex;
  std::atomic<std::uint32_t> sleepers;
};

// The state of one call of Run().
struct Ring::Task {
  // WindowOf() gives the elements of the flat array that a round handles. In an all-reduce, each
  // member sums one share of those, which ShareOf() gives. Shares begin on cache lines.
  [[nodiscard]] Window WindowOf(std::uint64_t round) const {
    const auto begin = static_cast<std::int64_t>(round - first_round) * chunk;
    return {begin, std::min(begin + chunk, transfer.count), transfer.narrowed};
  }
  [[nodiscard]] Window ShareOf(int local_index, std::uint64_t round) const {
    const Window whole = WindowOf(round);
    const std::int64_t line = kCacheLineBytes / SizeOf(transfer.dtype);
    const std::int64_t share = DivideRoundingUp(whole.end - whole.begin, local_size * line) * line;
    const std::int64_t begin = std::min(whole.begin + (local_index * share), whole.end);
    return {begin, std::min(begin + share, whole.end), transfer.narrowed};
  }
  // The offset in bytes of `share` within a chunk.
  [[nodiscard]] std::int64_t OffsetOf(const Window& share, std::uint64_t round) const {
    return (share.begin - WindowOf(round).begin) * SizeOf(transfer.dtype);
  }

  Transfer transfer;
  TransferTensors tensors;  // Unpack() drops the segments that earlier rounds have completed.
  Thread thread;
  int local_size;
  std::int64_t chunk;  // Elements in each round.
  std::uint64_t digest;
  std::uint64_t first_round;
  std::uint64_t end_round;
  bool is_fused = local_size > 1 && CanFuse(transfer, tensors);
};

std::size_t Ring::BytesFor(int local_size) {
  return local_size * (kPageBytes + (kChunksPerMember * ChunkBytesFor(local_size)));
}

Ring::Ring(std::unique_ptr<Region> region, std::vector<int> members, int local_index,
           std::chrono::milliseconds timeout, std::shared_ptr<Monitor> monitor)
    : region_(std::move(region)),
      members_(std::move(members)),
      local_index_(local_index),
      chunk_bytes_(ChunkBytesFor(local_size())),
      timeout_(timeout),
      monitor_(std::move(monitor)) {}

Ring::MemberState& Ring::StateOf(int local_index) const {
  const std::size_t offset = local_index * (kPageBytes + (kChunksPerMember * chunk_bytes_));
  return *reinterpret_cast<MemberState*>(region_->data() + offset);
}

std::byte* Ring::ChunkOf(int local_index, std::uint64_t round) const {
  auto* const state = reinterpret_cast<std::byte*>(&StateOf(local_index));
  return state + kPageBytes + (round % kChunksPerMember * chunk_bytes_);
}

absl::Status Ring::Run(const Transfer& transfer, const TransferTensors& tensors, Thread thread) {
  const std::int64_t chunk = ElementsPerRound(transfer, local_size());
  const std::uint64_t first = rounds_;
  rounds_ += DivideRoundingUp(transfer.count, chunk);
  Task task{transfer, tensors, thread, local_size(), chunk, DigestOf(transfer), first, rounds_};
  for (std::uint64_t round = first; round < rounds_ + 2; ++round) {
    if (round < rounds_) GRADSYNC_RETURN_IF_ERROR(Pack(task, round));
    if (round > first && round <= rounds_) GRADSYNC_RETURN_IF_ERROR(Reduce(task, round - 1));
    if (round > first + 1) GRADSYNC_RETURN_IF_ERROR(Unpack(task, round - 2));
  }
  return absl::OkStatus();
}

absl::Status Ring::Pack(const Task& task, std::uint64_t round) {
  // The chunk can be reused only when every member has unpacked the round that it held before.
  for (int index = 0; index < local_size() && round >= kChunksPerMember; ++index) {
    GRADSYNC_RETURN_IF_ERROR(Await(task, index, kUnpacked, round - kChunksPerMember));
  }
  const Window window = task.WindowOf(round);
  const auto pack = [&](const Window& part) {
    PackOnHost(task.transfer.dtype, task.tensors.sources, task.tensors.pack_scale,
               ChunkOf(local_index_, round) + task.OffsetOf(part, round), task.transfer.mark, part);
  };
  if (task.is_fused) {
    const Window own = task.ShareOf(local_index_, round);
    pack({window.begin, own.begin});
    pack({own.end, window.end});
  } else {
    pack(window);
  }
  StateOf(local_index_).digests[round % kChunksPerMember] = task.digest;
  Publish(kPacked, round);
  return absl::OkStatus();
}

// Only one member sums each share, so every member gets the same bits. It accumulates the sum in
// the next member's chunk, on top of that member's values, so those cache lines cross between the
// two cores only once in each direction.
absl::Status Ring::Reduce(const Task& task, std::uint64_t round) {
  if (task.transfer.kind != Transfer::Kind::kAllReduce) return absl::OkStatus();
  const Window share = task.ShareOf(local_index_, round);
  const std::int64_t offset = task.OffsetOf(share, round);
  const int next = (local_index_ + 1) % local_size();
  GRADSYNC_RETURN_IF_ERROR(AwaitPacked(task, next, round));
  for (int distance = 1; distance < local_size() - (task.is_fused ? 1 : 0); ++distance) {
    const int index = (next + distance) % local_size();
    GRADSYNC_RETURN_IF_ERROR(AwaitPacked(task, index, round));
    ReduceOnHost(task.transfer.dtype, task.transfer.reduction, ChunkOf(index, round) + offset,
                 ChunkOf(next, round) + offset, share.end - share.begin);
  }
  if (task.is_fused) {
    FusedSumOnHost(task.tensors.sources, task.tensors.destinations, task.tensors.pack_scale,
                   ChunkOf(next, round) + offset, ChunkOf(local_index_, round) + offset,
                   task.transfer.mark, share);
  }
  Publish(kReduced, round);
  return absl::OkStatus();
}

absl::Status Ring::Unpack(Task& task, std::uint64_t round) {
  const Transfer& transfer = task.transfer;
  SkipTo(task.WindowOf(round).begin, task.tensors.sources);
  SkipTo(task.WindowOf(round).begin, task.tensors.destinations);
  for (int distance = task.is_fused ? 1 : 0; distance < local_size(); ++distance) {
    const int index = (local_index_ + distance) % local_size();
    Window part = task.WindowOf(round);
    const std::byte* from = ChunkOf(index, round);
    if (transfer.kind == Transfer::Kind::kAllReduce) {
      GRADSYNC_RETURN_IF_ERROR(Await(task, index, kReduced, round));
      part = task.ShareOf(index, round);
      from = ChunkOf((index + 1) % local_size(), round) + task.OffsetOf(part, round);
    } else if (transfer.kind == Transfer::Kind::kAllGather) {
      GRADSYNC_RETURN_IF_ERROR(AwaitPacked(task, index, round));
      part = {part.begin + (index * transfer.count), part.end + (index * transfer.count)};
    } else if (index == transfer.root) {
      GRADSYNC_RETURN_IF_ERROR(AwaitPacked(task, index, round));
    } else {
      continue;
    }
    UnpackOnHost(transfer.dtype, from, task.tensors.unpack_scale, task.tensors.destinations, part);
  }
  Publish(kUnpacked, round);
  return absl::OkStatus();
}

void Ring::Publish(Stage stage, std::uint64_t round) {
  MemberState& own = StateOf(local_index_);
  own.rounds_done[stage] = round + 1;
  if (own.sleepers > 0) WakeAll(own.futex);
}

void Ring::Leave() {
  StateOf(local_index_).has_left = 1;
  for (int index = 0; index < local_size(); ++index) WakeAll(StateOf(index).futex);
}

absl::Status Ring::AwaitPacked(const Task& task, int local_index, std::uint64_t round) {
  GRADSYNC_RETURN_IF_ERROR(Await(task, local_index, kPacked, round));
  if (StateOf(local_index).digests[round % kChunksPerMember] == task.digest) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(
      absl::StrFormat("member %d is at a different transfer", members_[local_index]));
}

absl::Status Ring::Await(const Task& task, int local_index, Stage stage, std::uint64_t round) {
  MemberState& state = StateOf(local_index);
  const auto is_done = [&] { return state.rounds_done[stage] > round; };
  if (is_done()) return absl::OkStatus();
  const Clock::time_point began = Clock::now();
  while (Clock::now() - began < kLongestSpin) {
    if (is_done()) return absl::OkStatus();
    hwy::Pause();
  }

  for (Clock::time_point next_poll = began + kTransportPollInterval;;) {
    ++state.sleepers;
    const std::uint32_t futex = state.futex;
    absl::Status status = monitor_->status();
    if (status.ok()) status = CheckPeers(task, /*probe=*/false);
    if (status.ok() && !is_done()) Sleep(state.futex, futex);
    --state.sleepers;
    if (is_done()) return absl::OkStatus();
    GRADSYNC_RETURN_IF_ERROR(status);

    const Clock::time_point now = Clock::now();
    if (now < next_poll) continue;
    next_poll = now + kTransportPollInterval;
    if (task.thread == Thread::kCaller) GRADSYNC_RETURN_IF_ERROR(monitor_->Poll());
    GRADSYNC_RETURN_IF_ERROR(CheckPeers(task, /*probe=*/true));
    if (now - began >= timeout_) {
      return absl::DeadlineExceededError(
          absl::StrFormat("waited %d ms for member %d", timeout_.count(), members_[local_index]));
    }
  }
}

absl::Status Ring::CheckPeers(const Task& task, bool probe) const {
  for (int index = 0; index < local_size(); ++index) {
    const MemberState& state = StateOf(index);
    const bool is_gone =
        index != local_index_ && (state.has_left != 0 || (probe && !region_->IsPresent(index)));
    if (is_gone && state.rounds_done[kUnpacked] < task.end_round) {
      return absl::UnavailableError(
          absl::StrFormat("lost the connection to member %d (shared memory)", members_[index]));
    }
  }
  return absl::OkStatus();
}

}  // namespace gradsync::internal
