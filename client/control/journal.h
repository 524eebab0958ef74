// What a process must remember so that it can resume on a new stream, even with a restarted
// coordinator that knows nothing of the job. See `Resume` in worker.proto.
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

// The client's protocol state, with no threads, clock or I/O. Its owner shows it every message that
// is sent or received. It forgets what no replay can need, so its size does not grow with the
// number of steps. Not thread-safe.
class Journal {
 public:
  // Records `message` before it is sent. Fills in the request number of an operation, and the count
  // of a peer transfer.
  void Record(v1::AttachRequest& message);

  // Records `answer`. Returns false if it is a duplicate, which the caller must ignore.
  bool OnAnswer(const v1::Answer& answer);
  // Forgets what every member is known to have. Returns a `CloseGroup` to send for each disused
  // group whose replay no member can need any more.
  std::vector<v1::AttachRequest> OnPong(const v1::Pong& pong);
  // Notes that this rank will submit no more operations in the group `handle`.
  void Disuse(std::uint32_t handle) { groups_[handle].disused = true; }
  void OnStop(const v1::Finding& finding) { stop_ = finding; }

  // Adds a `GroupMark` for each open group to `heartbeat`. Also removes the heartbeat's wait if its
  // group has been closed: a GPU runs behind the host, and can still be in such a wait.
  void AddMarks(v1::Heartbeat& heartbeat) const;
  // The longest timeout of any open group, or zero if there is none.
  [[nodiscard]] std::chrono::milliseconds LongestTimeout() const;
  // Whether the coordinator is known to have matched the operation `request` of the group `handle`.
  [[nodiscard]] bool IsMatched(std::uint32_t handle, std::uint64_t request) const;
  [[nodiscard]] bool awaits_answer() const { return !awaited_.empty(); }
  [[nodiscard]] const std::optional<v1::Finding>& stop() const { return stop_; }

  // Returns the messages that open a new stream, which stand for everything recorded so far.
  // `hello` is a rank's or a launcher's. `unsent` is the outbox of the lost stream; the evidence
  // in it, which the journal does not record, is included too.
  [[nodiscard]] std::vector<v1::AttachRequest> Replay(v1::AttachRequest hello,
                                                      std::vector<v1::AttachRequest> unsent) const;

 private:
  struct Group {
    v1::OpenGroup open;
    std::uint64_t known = 0;            // See `ResumedGroup.known`.
    std::deque<v1::Operation> pending;  // The operations from sequence number `known` on.
    std::map<std::uint64_t, v1::Answer> answers;
    std::map<std::uint32_t, v1::ResumedSet> sets;
    std::uint32_t last_set = 0;
    bool disused = false;
  };
  // The key by which peer transfers are counted: the group, whether it is a send, the peer, and the
  // tag modulo kTagClasses.
  using TransferKey = std::tuple<std::uint32_t, bool, std::optional<std::uint32_t>, std::uint32_t>;

  void Apply(const v1::Operation& operation, const v1::Answer& answer, Group& group);

  std::map<std::uint32_t, Group> groups_;           // By handle.
  std::map<std::uint64_t, std::uint32_t> awaited_;  // The handle of each unanswered request.
  std::map<TransferKey, v1::PeerTransfer> transfers_;
  std::vector<v1::AttachRequest> repeated_;  // Sent again, unchanged, on each new stream.
  std::deque<v1::AttachRequest> watched_;    // Likewise, the latest few `WatchedModel`s.
  std::optional<v1::AttachRequest> goodbye_;
  std::optional<v1::Finding> stop_;
  std::uint64_t last_request_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_CONTROL_JOURNAL_H_
