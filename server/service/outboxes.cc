#include "server/service/outboxes.h"

#include <algorithm>
#include <utility>

namespace gradsync::server {
namespace {

// Encodes the messages of one event, encoding the part that consecutive messages share only once.
// This relies on protobuf parsing two concatenated messages as their merger.
class Encoder {
 public:
  EncodedResponse Encode(const Send& send) {
    if (send.shared == nullptr) return {send.message.SerializeAsString()};
    if (std::exchange(shared_, send.shared.get()) != send.shared.get()) {
      bytes_ = std::make_shared<std::string>(shared_->SerializeAsString());
    }
    return {send.message.SerializeAsString(), bytes_};
  }

 private:
  const v1::AttachResponse* shared_ = nullptr;
  std::shared_ptr<const std::string> bytes_;
};

}  // namespace

void Outboxes::Add(StreamId stream, std::shared_ptr<Outbox> outbox) {
  open_[stream] = std::move(outbox);
}

std::vector<StreamId> Outboxes::streams() const {
  std::vector<StreamId> streams;
  streams.reserve(open_.size());
  for (const auto& [stream, outbox] : open_) streams.push_back(stream);
  return streams;
}

Outboxes::Touched Outboxes::Deliver(const Effects& effects) {
  Touched touched;
  Encoder encoder;
  for (const Send& send : effects.sends) {
    const auto found = open_.find(send.stream);
    if (found == open_.end()) continue;
    Pass(found->second, {encoder.Encode(send), send.message.has_notice() ? latest_ : 0}, touched);
  }
  for (const Close& close : effects.closes) {
    if (const auto closed = open_.extract(close.stream)) {
      Pass(closed.mapped(), {close.status}, touched);
    }
  }
  return touched;
}

Outboxes::Touched Outboxes::Release(Ticket ticket) {
  released_ = std::max(released_, ticket);
  Touched touched;
  for (auto& [outbox, items] : std::exchange(held_, {})) {
    for (Item& item : items) Pass(outbox, std::move(item), touched);
  }
  return touched;
}

void Outboxes::Pass(const std::shared_ptr<Outbox>& outbox, Item item, Touched& touched) {
  if (item.awaited > released_ || held_.contains(outbox)) {
    held_[outbox].push_back(std::move(item));
    return;
  }
  touched.push_back(outbox);
  if (auto* const message = std::get_if<EncodedResponse>(&item.content)) {
    outbox->Enqueue(std::move(*message));
  } else {
    outbox->EnqueueClose(std::get<absl::Status>(std::move(item.content)));
  }
}

}  // namespace gradsync::server
