#include "server/core/state/peer_transfers.h"

#include <algorithm>

#include "common/protocol.h"

namespace gradsync::server {
namespace {

std::uint64_t Excess(std::uint64_t count, std::uint64_t over) {
  return count - std::min(count, over);
}

}  // namespace

std::uint64_t PeerTransfers::Inbox::Surplus() const {
  std::uint64_t surplus = 0;
  for (const auto& [sender, pair] : by_sender) {
    surplus += Excess(pair.send.count(), pair.receive.count());
  }
  return surplus;
}

bool PeerTransfers::Inbox::IsSendOpen(std::uint32_t sender, std::uint64_t count) const {
  const auto pair = by_sender.find(sender);
  const std::uint64_t received = pair == by_sender.end() ? 0 : pair->second.receive.count();
  return Excess(count, received) > receives_from_any;
}

PeerTransfers::Key PeerTransfers::KeyOf(std::uint32_t rank, const Group& group,
                                        const v1::PeerTransfer& transfer) {
  return {transfer.send() ? transfer.peer() : rank, &group, transfer.tag() % kTagClasses};
}

std::optional<TransferSizeMismatch> PeerTransfers::Note(std::uint32_t rank, const Group& group,
                                                        const v1::PeerTransfer& transfer) {
  const Key key = KeyOf(rank, group, transfer);
  Inbox& inbox = inboxes_[key];
  if (!transfer.has_peer()) {
    inbox.receives_from_any = std::max(inbox.receives_from_any, transfer.count());
    return std::nullopt;
  }
  const std::uint32_t sender = transfer.send() ? rank : transfer.peer();
  Pair& pair = inbox.by_sender[sender];
  v1::PeerTransfer& latest = transfer.send() ? pair.send : pair.receive;
  if (transfer.count() <= latest.count()) return std::nullopt;
  latest = transfer;

  const auto& [send, receive] = pair;
  const bool partners = inbox.receives_from_any == 0 && send.count() == receive.count() &&
                        send.tag() == receive.tag();
  const bool fits =
      receive.exact() ? send.bytes() == receive.bytes() : send.bytes() <= receive.bytes();
  if (!partners || fits) return std::nullopt;
  return TransferSizeMismatch{sender, std::get<0>(key), send, receive};
}

bool PeerTransfers::IsOpen(std::uint32_t rank, const Group& group,
                           const v1::PeerTransfer& transfer) const {
  const auto found = inboxes_.find(KeyOf(rank, group, transfer));
  if (found == inboxes_.end()) return false;
  const Inbox& inbox = found->second;
  if (transfer.send()) return inbox.IsSendOpen(rank, transfer.count());
  if (!transfer.has_peer()) return transfer.count() > inbox.Surplus();
  const auto pair = inbox.by_sender.find(transfer.peer());
  return pair != inbox.by_sender.end() && transfer.count() > pair->second.send.count();
}

void PeerTransfers::Forget(const Group& group) {
  std::erase_if(inboxes_, [&](const auto& entry) { return std::get<1>(entry.first) == &group; });
}

}  // namespace gradsync::server
