#include "client/transport/gloo/collectives.h"

#include <algorithm>
#include <cstdint>
#include <deque>
#include <span>

#include "client/transport/host/reduce.h"
#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// An all-reduce works in rounds. In a round, a member receives about kRoundBytes from all its peers
// together, and adds that up while the messages of the next round are in flight.
constexpr std::int64_t kRoundBytes = 1 << 20;
constexpr std::int64_t kRoundsInFlight = 2;
constexpr std::int64_t kSmallestPieceBytes = 64 << 10;

// Each member owns one shard of the flat array. A collective first sends each shard's data to the
// shard's owner, which then sends the finished shard to the other members.
enum class Phase : std::uint8_t { kToOwner, kFromOwner };

// The message tag for one phase of `transfer`. Members that disagree about a transfer get different
// tags, so they wait for each other until the timeout. With equal tags they would exchange messages
// of unequal lengths, on which Gloo ends the process. The top bit keeps these tags apart from those
// that Mesh itself uses.
std::uint64_t TagOf(const Transfer& transfer, Phase phase) {
  return (DigestOf(transfer) * 2) | static_cast<std::uint64_t>(phase) | (std::uint64_t{1} << 63);
}

// Cuts `whole` into slices of `length` bytes, and returns slice number `index`. The last slice may
// be shorter, and those beyond the end are empty.
std::span<std::byte> Slice(std::span<std::byte> whole, std::int64_t index, std::int64_t length) {
  const std::size_t begin = std::min<std::size_t>(index * length, whole.size());
  return whole.subspan(begin, std::min<std::size_t>(length, whole.size() - begin));
}

// Opens a channel over `memory` to every peer. The list starts at the next member, so that the
// members do not all address the same peer at once.
std::deque<PeerChannel> OpenChannels(Mesh& mesh, std::span<std::byte> memory) {
  std::deque<PeerChannel> channels;
  for (int distance = 1; distance < mesh.size(); ++distance) {
    channels.emplace_back(mesh, (mesh.member() + distance) % mesh.size(), memory);
  }
  return channels;
}

absl::Status Drain(std::deque<PeerChannel>& channels) {
  for (PeerChannel& channel : channels) GRADSYNC_RETURN_IF_ERROR(channel.Drain());
  return absl::OkStatus();
}

// Only a shard's owner adds that shard up, so every member gets the same bits. Each round handles
// one piece of every shard. `scratch` receives the peers' operands for this member's shard.
absl::Status AllReduce(Mesh& mesh, const Transfer& transfer, std::span<std::byte> flat,
                       std::vector<std::byte>& scratch) {
  const std::int64_t element = SizeOf(transfer.dtype);
  const std::int64_t peers = mesh.size() - 1;
  const std::int64_t shard_bytes = DivideRoundingUp(transfer.count, mesh.size()) * element;
  const std::int64_t piece_bytes =
      std::min(shard_bytes, std::max(kRoundBytes / peers, kSmallestPieceBytes) / element * element);
  const std::int64_t rounds = DivideRoundingUp(shard_bytes, piece_bytes);
  scratch.resize(std::max<std::size_t>(scratch.size(), kRoundsInFlight * peers * piece_bytes));

  const auto piece = [&](int owner, std::int64_t round) {
    return Slice(Slice(flat, owner, shard_bytes), round, piece_bytes);
  };
  const auto operand = [&](std::int64_t channel, std::int64_t round) {
    return Slice(scratch, (round % kRoundsInFlight * peers) + channel, piece_bytes)
        .first(piece(mesh.member(), round).size());
  };
  const std::uint64_t to_owner = TagOf(transfer, Phase::kToOwner);
  const std::uint64_t from_owner = TagOf(transfer, Phase::kFromOwner);
  std::deque<PeerChannel> results = OpenChannels(mesh, flat);
  std::deque<PeerChannel> operands = OpenChannels(mesh, scratch);
  const auto open_round = [&](std::int64_t round) {
    for (std::int64_t i = 0; i < peers; ++i) {
      operands[i].Receive(to_owner, operand(i, round));
      // The result is received into the memory that is being sent. That is safe, because the owner
      // cannot send its result before it has received the whole piece.
      results[i].Receive(from_owner, piece(results[i].peer(), round));
      results[i].Send(to_owner, piece(results[i].peer(), round));
    }
  };

  for (std::int64_t round = 0; round < kRoundsInFlight; ++round) open_round(round);
  for (std::int64_t round = 0; round < rounds; ++round) {
    const std::span<std::byte> own = piece(mesh.member(), round);
    for (std::int64_t i = 0; i < peers && !own.empty(); ++i) {
      GRADSYNC_RETURN_IF_ERROR(operands[i].AwaitReceived(round + 1));
      ReduceOnHost(transfer.dtype, transfer.reduction, operand(i, round).data(), own.data(),
                   std::ssize(own) / element);
    }
    for (PeerChannel& channel : results) channel.Send(from_owner, own);
    open_round(round + kRoundsInFlight);
  }
  return Drain(results);
}

// The root sends each member that member's shard, and then the members send their shards to each
// other. So the root sends each byte at most twice, whatever the number of members.
absl::Status Broadcast(Mesh& mesh, const Transfer& transfer, std::span<std::byte> flat) {
  const std::int64_t shard_bytes = DivideRoundingUp(transfer.count, mesh.size());
  const std::span<std::byte> own = Slice(flat, mesh.member(), shard_bytes);
  const bool is_root = mesh.member() == transfer.root;
  const std::uint64_t to_owner = TagOf(transfer, Phase::kToOwner);
  const std::uint64_t from_owner = TagOf(transfer, Phase::kFromOwner);
  std::deque<PeerChannel> channels = OpenChannels(mesh, flat);
  for (PeerChannel& channel : channels) {
    if (is_root) channel.Send(to_owner, Slice(flat, channel.peer(), shard_bytes));
    if (channel.peer() == transfer.root) channel.Receive(to_owner, own);
  }
  if (!is_root) GRADSYNC_RETURN_IF_ERROR(Drain(channels));
  for (PeerChannel& channel : channels) {
    if (!is_root) channel.Receive(from_owner, Slice(flat, channel.peer(), shard_bytes));
    if (channel.peer() != transfer.root) channel.Send(from_owner, own);
  }
  return Drain(channels);
}

absl::Status AllGather(Mesh& mesh, const Transfer& transfer, std::span<std::byte> flat) {
  const std::uint64_t from_owner = TagOf(transfer, Phase::kFromOwner);
  std::deque<PeerChannel> channels = OpenChannels(mesh, flat);
  for (PeerChannel& channel : channels) {
    channel.Receive(from_owner, Slice(flat, channel.peer(), transfer.count));
    channel.Send(from_owner, Slice(flat, mesh.member(), transfer.count));
  }
  return Drain(channels);
}

}  // namespace

absl::Status RunCollective(Mesh& mesh, const Transfer& transfer, std::byte* flat,
                           std::vector<std::byte>& scratch) {
  if (mesh.size() == 1 || transfer.count == 0) return absl::OkStatus();
  const std::span<std::byte> array(flat, ResultBytes(transfer, mesh.size()));
  if (transfer.kind == Transfer::Kind::kBroadcast) return Broadcast(mesh, transfer, array);
  if (transfer.kind == Transfer::Kind::kAllGather) return AllGather(mesh, transfer, array);
  return AllReduce(mesh, transfer, array, scratch);
}

}  // namespace gradsync::internal
