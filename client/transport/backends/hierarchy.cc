#include "client/transport/backends/hierarchy.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Runs `transfer` among the members of this host, on the whole array `flat`. `gives` says whether
// this member contributes its array, and `takes` whether it receives the result.
absl::Status RunWithinHost(Ring& ring, const Transfer& transfer, std::byte* flat, bool gives,
                           bool takes) {
  const Segment whole = {.data = flat, .count = transfer.count};
  const TransferTensors tensors = {{&whole, gives ? 1U : 0U}, {&whole, takes ? 1U : 0U}};
  return ring.Run(transfer, tensors, Ring::Thread::kWorker);
}

}  // namespace

Hierarchy::Hierarchy(const std::vector<std::vector<int>>& hosts, int member,
                     std::shared_ptr<Ring> ring)
    : host_count_(static_cast<int>(hosts.size())), member_(member), ring_(std::move(ring)) {
  for (int host = 0; host < host_count_; ++host) {
    locations_.resize(std::max<std::size_t>(locations_.size(), hosts[host].back() + 1));
    for (int local_index = 0; local_index < std::ssize(hosts[host]); ++local_index) {
      locations_[hosts[host][local_index]] = {host, local_index};
    }
  }
}

GlooTask Hierarchy::TaskFor(const Transfer& transfer, std::shared_ptr<std::byte> flat) const {
  const auto [host, local_index] = locations_[member_];
  const std::int64_t bytes = ResultBytes(transfer, static_cast<int>(locations_.size()));
  Transfer across{transfer.kind, transfer.dtype, transfer.count, transfer.reduction};
  // With one host, run exactly the given transfer on the ring. Other members may be running it
  // there directly, through Transport::Run(), and the two ways must match.
  if (host_count_ == 1) {
    const Segment own = {.data = flat.get() + ContributionOffset(transfer, member_),
                         .count = transfer.count};
    const Segment all = {.data = flat.get(), .count = bytes / SizeOf(transfer.dtype)};
    across.root = transfer.root;
    return {.flat = std::move(flat), .around = [=, ring = ring_](GlooTask::Collective /*none*/) {
              return ring->Run(across, {{&own, 1}, {&all, 1}}, Ring::Thread::kWorker);
            }};
  }
  if (transfer.kind == Transfer::Kind::kAllGather) {
    // Hosts may have unequal numbers of members, so an all-gather between hosts would have unequal
    // parts. Instead each member zeroes the others' parts, and the arrays are summed.
    std::byte* const own = flat.get() + ContributionOffset(transfer, member_);
    std::fill(flat.get(), own, std::byte{});
    std::fill(own + transfer.count, flat.get() + bytes, std::byte{});
    across = {.count = bytes};
  }
  // `inward` brings this host's data to its first member, and `across` runs between the hosts.
  std::optional<Transfer> inward = across;
  bool gives = true;
  if (transfer.kind == Transfer::Kind::kBroadcast) {
    across.root = locations_[transfer.root].host;
    inward->root = locations_[transfer.root].local_index;
    if (across.root != host) inward.reset();
    gives = transfer.root == member_;
  }

  const auto run = [=, ring = ring_, data = flat.get(),
                    is_first = local_index == 0](GlooTask::Collective between_hosts) {
    if (inward) GRADSYNC_RETURN_IF_ERROR(RunWithinHost(*ring, *inward, data, gives, is_first));
    GRADSYNC_RETURN_IF_ERROR(between_hosts());
    const Transfer outward{.kind = Transfer::Kind::kBroadcast, .count = bytes};
    return RunWithinHost(*ring, outward, data, is_first, !is_first);
  };
  return {.transfer = across,
          .flat = std::move(flat),
          .around = [run, ring = ring_](GlooTask::Collective between_hosts) {
            absl::Status status = run(between_hosts);
            if (!status.ok()) ring->Leave();
            return status;
          }};
}

}  // namespace gradsync::internal
