// A job's findings: what the job has chosen to hear, with repeats folded.
#ifndef GRADSYNC_SERVER_CORE_BULLETIN_H_
#define GRADSYNC_SERVER_CORE_BULLETIN_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"

namespace gradsync::server {

// A detector's finding, with the severity that it has by default.
struct Report {
  v1::Finding finding;
  // Findings of one kind are repeats if they have the same key. Empty: never a repeat.
  std::string fold_key = {};
  // The job's policy for the kind replaces the severity. Otherwise it can only drop a finding that
  // does not stop the job.
  bool adjustable = true;
  bool quiet = false;  // As a note, it is not printed.
};

class Bulletin {
 public:
  // Records a finding, and returns what is to be delivered, if anything.
  std::optional<v1::Notice> Admit(Report report, const v1::Settings& settings);

  bool stopped() const { return stopped_; }
  // Only if stopped().
  const v1::Finding& stop() const { return kept_.back().finding; }

  // Fills in `status.findings`.
  void Describe(v1::JobStatus& status) const;

 private:
  struct Kept {
    v1::Finding finding;
    std::string fold_key;
  };

  // Counts a finding under `key`, which it replaces once the kind has too many.
  std::uint64_t Count(v1::FindingKind kind, std::string& key);

  std::deque<Kept> kept_;
  std::map<v1::FindingKind, std::map<std::string, std::uint64_t>> counts_;
  bool stopped_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_BULLETIN_H_
