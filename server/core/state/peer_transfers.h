// The framework's sends and receives, counted for each pair of ranks.
#ifndef GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_
#define GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <tuple>

#include "gradsync/v1/observation.pb.h"

namespace gradsync::server {

class Group;

// A send, and the receive that it does not fit.
struct TransferSizeMismatch {
  std::uint32_t sender;
  std::uint32_t receiver;
  v1::PeerTransfer send;
  v1::PeerTransfer receive;
};

// Counts are totals, so noting a transfer again changes nothing. Which send a receive from any
// source took is never guessed.
class PeerTransfers {
 public:
  // `rank` has begun `transfer`, which is valid.
  std::optional<TransferSizeMismatch> Note(std::uint32_t rank, const Group& group,
                                           const v1::PeerTransfer& transfer);

  // Whether the other side of `rank`'s transfer has certainly not begun.
  bool IsOpen(std::uint32_t rank, const Group& group, const v1::PeerTransfer& transfer) const;

  void Forget(const Group& group);

 private:
  // The latest of each side.
  struct Pair {
    v1::PeerTransfer send;
    v1::PeerTransfer receive;
  };
  // What comes to one receiver, in one group and class of tags.
  struct Inbox {
    // Sends that no receive from their sender has matched.
    std::uint64_t Surplus() const;
    bool IsSendOpen(std::uint32_t sender, std::uint64_t count) const;

    std::map<std::uint32_t, Pair> by_sender;
    std::uint64_t receives_from_any = 0;
  };
  using Key = std::tuple<std::uint32_t, const Group*, std::uint32_t>;

  static Key KeyOf(std::uint32_t rank, const Group& group, const v1::PeerTransfer& transfer);

  std::map<Key, Inbox> inboxes_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_STATE_PEER_TRANSFERS_H_
