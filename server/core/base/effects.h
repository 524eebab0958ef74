// What the core asks its caller to do.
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

// Chosen by the caller, and never used twice.
using StreamId = std::uint64_t;

struct Send {
  [[nodiscard]] v1::AttachResponse Whole() const {
    v1::AttachResponse whole = message;
    if (rest_of_answer != nullptr) whole.mutable_answer()->MergeFrom(*rest_of_answer);
    return whole;
  }

  StreamId stream;
  v1::AttachResponse message;
  // What many streams are sent alike, so that it is copied and encoded only once. May be null.
  std::shared_ptr<const v1::Answer> rest_of_answer;
};

// Ends a stream, once all that was sent to it has been written.
struct Close {
  StreamId stream;
  absl::Status status;
};

// Asks whether a process in the coordinator's own pid space still exists. If it does not, the
// caller hands this back to Coordinator::OnProcessGone().
struct ProcessProbe {
  std::uint64_t job;
  std::uint32_t rank;
  std::uint32_t pid;
};

// News of a job, for its history.
struct Record {
  v1::JobSummary job;
  std::string fingerprint;  // Of the job's key, by which a later coordinator knows it again.
  std::optional<v1::Finding> finding;
  std::optional<v1::GetJobResponse> detail;
};

// The outcome of one event. To be carried out in the order of the fields.
struct Effects {
  // Adds a message, to be filled in.
  v1::AttachResponse& SendTo(StreamId stream) {
    return sends.emplace_back(Send{.stream = stream}).message;
  }

  std::vector<Record> records;  // First, so that no finding is shown and then lost.
  std::vector<Send> sends;
  std::vector<Close> closes;
  std::vector<ProcessProbe> probes;
  std::vector<std::string> log;  // Entries of one or more lines, without a final newline.
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BASE_EFFECTS_H_
