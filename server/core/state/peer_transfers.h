// The framework's point-to-point sends and receives, counted for each pair of ranks. The counts
// show whether a rank that waits at a transfer has a partner.
#ifndef GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_
#define GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

#include "gradsync/v1/observation.pb.h"

namespace gradsync::server {

class Group;

// A send and its receive, whose sizes do not fit. `sender` and `receiver` are ranks.
struct TransferSizeMismatch {
  std::uint32_t sender;
  std::uint32_t receiver;
  v1::PeerTransfer send;
  v1::PeerTransfer receive;
};

// Each message has a running total, so noting the same transfer twice changes nothing. A receive
// from any source is never assigned to a particular send.
class PeerTransfers {
 public:
  // Notes that `rank` has begun a validated `transfer`. Returns a mismatch if the transfer's
  // partner is known for certain and their sizes do not fit.
  std::optional<TransferSizeMismatch> Note(std::uint32_t rank, const Group& group,
                                           const v1::PeerTransfer& transfer);

  // Whether the partner of `rank`'s transfer has certainly not begun.
  bool IsOpen(std::uint32_t rank, const Group& group, const v1::PeerTransfer& transfer) const;

  // Drops the counts of a group that is about to be destroyed.
  void Forget(const Group& group);

 private:
  // The latest send and the latest receive between one sender and one receiver.
  struct Pair {
    v1::PeerTransfer send;
    v1::PeerTransfer receive;
  };
  // The transfers to one receiver, within one group and one class of tags.
  struct Inbox {
    // How many sends have no receive that names their sender.
    std::uint64_t Surplus() const;
    // Whether the sender's `count`th send has no receive, even if all receives from any source took
    // that sender's sends.
    bool IsSendOpen(std::uint32_t sender, std::uint64_t count) const;

    std::map<std::uint32_t, Pair> by_sender;
    std::uint64_t receives_from_any = 0;
  };
  // The receiver's rank, the group, and the class of tags.
  using Key = std::tuple<std::uint32_t, const Group*, std::uint32_t>;

  static Key KeyOf(std::uint32_t rank, const Group& group, const v1::PeerTransfer& transfer);

  std::map<Key, Inbox> inboxes_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_
