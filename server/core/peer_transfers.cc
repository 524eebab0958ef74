#include "server/core/peer_transfers.h"

namespace gradsync::server {
namespace {

using Counts = std::map<std::uint32_t, std::uint64_t>;

// Takes one from a count, and returns whether there was one to take.
bool Take(Counts& counts, std::uint32_t rank) {
  const auto found = counts.find(rank);
  if (found == counts.end()) return false;
  if (--found->second == 0) counts.erase(found);
  return true;
}

bool Take(std::map<std::uint32_t, Counts>& counts, std::uint32_t outer, std::uint32_t inner) {
  const auto found = counts.find(outer);
  if (found == counts.end() || !Take(found->second, inner)) return false;
  if (found->second.empty()) counts.erase(found);
  return true;
}

}  // namespace

void PeerTransfers::Send(std::uint32_t sender, std::uint32_t receiver) {
  if (Take(receives_from_, sender, receiver) || Take(receives_from_any_, receiver)) {
    Take(open_, receiver);
  } else {
    ++sends_to_[receiver][sender];
    ++open_[sender];
  }
}

void PeerTransfers::Receive(std::uint32_t receiver, std::optional<std::uint32_t> sender) {
  if (const auto sends = sends_to_.find(receiver); !sender && sends != sends_to_.end()) {
    sender = sends->second.begin()->first;
  }
  if (sender && Take(sends_to_, receiver, *sender)) {
    Take(open_, *sender);
    return;
  }
  ++(sender ? receives_from_[*sender][receiver] : receives_from_any_[receiver]);
  ++open_[receiver];
}

std::vector<std::uint32_t> PeerTransfers::WaitingFor(std::uint32_t rank) const {
  std::vector<std::uint32_t> waiting;
  for (const auto* transfers : {&sends_to_, &receives_from_}) {
    const auto found = transfers->find(rank);
    if (found == transfers->end()) continue;
    for (const auto& [peer, count] : found->second) waiting.push_back(peer);
  }
  return waiting;
}

}  // namespace gradsync::server
