// The balance of the framework's sends and receives between each pair of ranks.
#ifndef GRADSYNC_SERVER_CORE_PEER_TRANSFERS_H_
#define GRADSYNC_SERVER_CORE_PEER_TRANSFERS_H_

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

namespace gradsync::server {

// Holds only the transfers that the other side has not begun.
class PeerTransfers {
 public:
  void Send(std::uint32_t sender, std::uint32_t receiver);
  // Without a `sender`, the receive absorbs one send from anyone.
  void Receive(std::uint32_t receiver, std::optional<std::uint32_t> sender);

  // The ranks with a send to `rank`, or a receive from it, that it has not begun.
  std::vector<std::uint32_t> WaitingFor(std::uint32_t rank) const;
  // Whether `rank` has any transfer that the other side has not begun.
  bool IsWaiting(std::uint32_t rank) const { return open_.contains(rank); }
  bool IsWaitingForAnyone(std::uint32_t rank) const { return receives_from_any_.contains(rank); }

 private:
  // By rank. No entry is zero, and no inner map is empty.
  using Counts = std::map<std::uint32_t, std::uint64_t>;

  std::map<std::uint32_t, Counts> sends_to_;       // Receiver, then sender.
  std::map<std::uint32_t, Counts> receives_from_;  // Sender, then receiver.
  Counts receives_from_any_;
  Counts open_;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_PEER_TRANSFERS_H_
