// What a process must hold on to, so that any coordinator can carry on with it.
#ifndef GRADSYNC_CLIENT_CONTROL_JOURNAL_H_
#define GRADSYNC_CLIENT_CONTROL_JOURNAL_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "gradsync/v1/worker.pb.h"

namespace gradsync::internal {

// The client's side of the protocol, with no threads, clock or I/O. It sees each message that goes
// out and each that comes in. Its size does not grow with the steps.
class Journal {
 public:
  // Notes a message before it is sent. Numbers an operation, and counts a peer transfer.
  void Record(v1::AttachRequest& message);

  // False for an answer that has come before.
  bool OnAnswer(const v1::Answer& answer);
  // Returns a `CloseGroup` for each disused group whose replay no member can need any more.
  std::vector<v1::AttachRequest> OnPong(const v1::Pong& pong);
  // The rank will give nothing more in this group.
  void Disuse(std::uint32_t handle) { groups_[handle].disused = true; }
  void OnStop(const v1::Finding& finding) { stop_ = finding; }

  // Also drops a wait in a group that has been closed, which a GPU can still be at.
  void AddMarks(v1::Heartbeat& heartbeat) const;
  // Of the open groups; zero if there is none.
  [[nodiscard]] std::chrono::milliseconds LongestTimeout() const;
  [[nodiscard]] bool awaits_answer() const { return !awaited_.empty(); }
  [[nodiscard]] const std::optional<v1::Finding>& stop() const { return stop_; }

  // The messages that open a new stream, in place of all that have been recorded. `hello` is a
  // rank's or a launcher's. Of the `unsent` ones, those that a replay does not cover are kept.
  [[nodiscard]] std::vector<v1::AttachRequest> Replay(v1::AttachRequest hello,
                                                      std::vector<v1::AttachRequest> unsent) const;

 private:
  struct Group {
    v1::OpenGroup open;
    std::uint64_t known = 0;
    std::deque<v1::Operation> pending;  // From place `known` on.
    std::map<std::uint64_t, v1::Answer> answers;
    std::map<std::uint32_t, v1::ResumedSet> sets;
    std::uint32_t last_set = 0;
    bool disused = false;
  };
  // The group, the direction, the peer and the class of the tag.
  using Channel = std::tuple<std::uint32_t, bool, std::optional<std::uint32_t>, std::uint32_t>;

  void Apply(const v1::Operation& operation, const v1::Answer& answer, Group& group);

  std::map<std::uint32_t, Group> groups_;           // By handle.
  std::map<std::uint64_t, std::uint32_t> awaited_;  // From request to handle.
  std::map<Channel, v1::PeerTransfer> transfers_;
  std::vector<v1::AttachRequest> repeated_;  // Sent again on each stream, as they are.
  std::optional<v1::AttachRequest> goodbye_;
  std::optional<v1::Finding> stop_;
  std::uint64_t last_request_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_JOURNAL_H_
