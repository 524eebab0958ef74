// What the core asks its caller to do after an event. The core itself does no I/O.
#ifndef GRADSYNC_SERVER_CORE_BASE_EFFECTS_H_
#define GRADSYNC_SERVER_CORE_BASE_EFFECTS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::server {

// Names the stream of one rank or launcher. The caller chooses the ids, in increasing order, and
// never uses an id twice.
using StreamId = std::uint64_t;

// A message to write to a stream.
struct Send {
  // `message` with `shared` merged in, which is what the stream is to receive.
  [[nodiscard]] v1::AttachResponse Whole() const {
    v1::AttachResponse whole = message;
    if (shared != nullptr) whole.MergeFrom(*shared);
    return whole;
  }

  StreamId stream;
  v1::AttachResponse message;
  // The part of a message that is the same for many streams. Their Sends share it, so that
  // it is copied and encoded only once. May be null.
  std::shared_ptr<const v1::AttachResponse> shared;
};

// Ends a stream with `status`, once all messages sent to the stream have been written.
struct Close {
  StreamId stream;
  absl::Status status;
};

// Asks whether a process whose pid the coordinator can see still exists. If the process is gone,
// the caller passes the probe to Coordinator::OnProcessGone().
struct ProcessProbe {
  std::uint64_t job;
  std::uint32_t rank;
  std::uint32_t pid;
};

// An entry for a job's stored history: the job's summary, and perhaps a finding or a full snapshot.
struct HistoryRecord {
  v1::JobSummary job;
  // A digest of the job's key, by which a restarted coordinator recognises the job.
  std::string key_digest;
  std::optional<v1::Finding> finding;
  std::optional<v1::GetJobResponse> detail;
};

// An entry for the daemon's log.
struct LogEntry {
  std::string text;  // One or more lines, with no final newline.
  v1::Severity severity = v1::SEVERITY_NOTE;
};

// All that must be done after one event. The caller carries out the fields in their order.
struct Effects {
  // Appends an empty message for `stream`, and returns the message for filling in.
  v1::AttachResponse& SendTo(StreamId stream) {
    return sends.emplace_back(Send{.stream = stream}).message;
  }

  // The records come first, so that a finding is never shown to a rank and then lost from history.
  std::vector<HistoryRecord> records;
  std::vector<Send> sends;
  std::vector<Close> closes;
  std::vector<ProcessProbe> probes;
  std::vector<LogEntry> log;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_EFFECTS_H_
