// A job's findings: what the job has chosen to hear, with repeats folded.
#ifndef GRADSYNC_SERVER_CORE_FINDINGS_FINDING_LOG_H_
#define GRADSYNC_SERVER_CORE_FINDINGS_FINDING_LOG_H_

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <string>

#include "gradsync/v1/admin.pb.h"
#include "gradsync/v1/worker.pb.h"
#include "server/core/base/finding_draft.h"

namespace gradsync::server {

class FindingLog {
 public:
  // Carries on from `earlier`, if the job has been with another coordinator.
  explicit FindingLog(const v1::JobSummary& earlier)
      : last_number_(earlier.findings()), headline_(earlier.headline()) {}

  // Records a finding, and returns what is to be delivered, if anything.
  std::optional<v1::Notice> Admit(FindingDraft draft, const v1::Settings& settings);

  bool stopped() const { return stopped_; }
  // Only if stopped().
  const v1::Finding& stop() const { return kept_.back().finding; }

  // Fills in `status.findings`.
  void Describe(v1::JobStatus& status) const;
  // Fills in `summary.findings` and `summary.headline`.
  void Describe(v1::JobSummary& summary) const;

 private:
  struct Kept {
    v1::Finding finding;
    std::string fold_key;
  };

  struct Repeats {
    std::uint32_t number = 0;
    std::uint64_t count = 0;
  };

  // Those under `key`, which it replaces once the kind has too many.
  Repeats& RepeatsOf(v1::FindingKind kind, std::string& key);

  std::deque<Kept> kept_;
  std::map<v1::FindingKind, std::map<std::string, Repeats>> repeats_;
  std::uint32_t last_number_;
  std::string headline_;
  bool stopped_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_FINDING_LOG_H_
