// A job's findings so far. Applies the job's policies to each new finding, and counts repeats in
// place of listing them.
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
  // `earlier` is the job's summary from a previous coordinator, if it had any. The numbering of
  // findings continues from there.
  explicit FindingLog(const v1::JobSummary& earlier)
      : last_number_(earlier.findings()), headline_(earlier.headline()) {}

  // Records a finding, and returns the notice to deliver. Returns nothing if the job ignores the
  // finding or is already stopped. Of repeats, only the 1st, 10th, 100th... are delivered.
  std::optional<v1::Notice> Admit(FindingDraft draft, const v1::Settings& settings);

  bool stopped() const { return stopped_; }
  // The finding that stopped the job. Requires stopped().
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

  // The count for this kind and fold key. To bound memory, once a kind has too many keys, any new
  // `key` is replaced by a single shared key.
  Repeats& RepeatsOf(v1::FindingKind kind, std::string& key);

  std::deque<Kept> kept_;  // The latest findings, the oldest first.
  std::map<v1::FindingKind, std::map<std::string, Repeats>> repeats_;
  std::uint32_t last_number_;
  std::string headline_;
  bool stopped_ = false;
};

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_CORE_FINDINGS_FINDING_LOG_H_
