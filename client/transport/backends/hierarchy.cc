#include "client/transport/backends/hierarchy.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "client/transport/support/backend.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// Runs `transfer` among the members of this host, on the whole array `flat`. `gives` says whether
// this member contributes its array, and `takes` whether it receives the result.
absl::Status RunOnHost(Ring& ring, const Transfer& transfer, std::byte* flat, bool gives,
                       bool takes) {
  const Segment whole = {.data = flat, .count = transfer.count};
  const Ends ends = {{&whole, gives ? 1U : 0U}, {&whole, takes ? 1U : 0U}};
  return ring.Run(transfer, ends, Ring::Thread::kOwn);
}

}  // namespace

Hierarchy::Hierarchy(const std::vector<std::vector<int>>& hosts, int member,
                     std::shared_ptr<Ring> ring)
    : hosts_(static_cast<int>(hosts.size())), member_(member), ring_(std::move(ring)) {
  for (int host = 0; host < hosts_; ++host) {
    places_.resize(std::max<std::size_t>(places_.size(), hosts[host].back() + 1));
    for (int seat = 0; seat < std::ssize(hosts[host]); ++seat) {
      places_[hosts[host][seat]] = {host, seat};
    }
  }
}

GlooJob Hierarchy::JobFor(const Transfer& transfer, std::shared_ptr<std::byte> flat) const {
  const auto [host, seat] = places_[member_];
  const std::int64_t bytes = ResultBytes(transfer, static_cast<int>(places_.size()));
  Transfer across{transfer.kind, transfer.dtype, transfer.count, transfer.reduction};
  // With one host, run exactly the given transfer on the ring. Other members may be running it
  // there directly, through Transport::Run(), and the two ways must match.
  if (hosts_ == 1) {
    const Segment own = {.data = flat.get() + ContributionOffset(transfer, member_),
                         .count = transfer.count};
    const Segment all = {.data = flat.get(), .count = bytes / SizeOf(transfer.dtype)};
    across.root = transfer.root;
    return {.flat = std::move(flat), .around = [=, ring = ring_](GlooJob::Collective /*none*/) {
              return ring->Run(across, {{&own, 1}, {&all, 1}}, Ring::Thread::kOwn);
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
    across.root = places_[transfer.root].host;
    inward->root = places_[transfer.root].seat;
    if (across.root != host) inward.reset();
    gives = transfer.root == member_;
  }

  const auto run = [=, ring = ring_, data = flat.get(),
                    is_first = seat == 0](GlooJob::Collective between_hosts) {
    if (inward) GRADSYNC_RETURN_IF_ERROR(RunOnHost(*ring, *inward, data, gives, is_first));
    GRADSYNC_RETURN_IF_ERROR(between_hosts());
    const Transfer outward{.kind = Transfer::Kind::kBroadcast, .count = bytes};
    return RunOnHost(*ring, outward, data, is_first, !is_first);
  };
  return {.transfer = across,
          .flat = std::move(flat),
          .around = [run, ring = ring_](GlooJob::Collective between_hosts) {
            absl::Status status = run(between_hosts);
            if (!status.ok()) ring->Leave();
            return status;
          }};
}

}  // namespace gradsync::internal
