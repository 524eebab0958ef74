// A random but healthy job for the protocol's tests. A seed determines what each rank does.
#ifndef GRADSYNC_TESTS_PROTOCOL_SCRIPTED_JOB_H_
#define GRADSYNC_TESTS_PROTOCOL_SCRIPTED_JOB_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "client/vote/router.h"
#include "tests/dice.h"

namespace gradsync {

// One rank of that job. It uses two groups: number 0 has all ranks, and number 1 has ranks 0 and 1.
class ScriptedRank {
 public:
  // All ranks of one job must be given the same `seed`.
  ScriptedRank(std::uint32_t seed, std::uint32_t rank, std::uint32_t size);

  [[nodiscard]] bool is_finished() const { return next_ == script_.size(); }
  // Carries out the script's next line, unless that is an operation, which it returns. If the
  // previous operation is awaited, pass its answer to OnAnswer() first.
  std::optional<v1::Operation> Next(internal::VoteRouter& router);
  void OnAnswer(const v1::Answer& answer);

  // For each group, the answers that must be the same on all members, in order.
  const std::map<std::uint32_t, std::vector<std::string>>& answers() const { return answers_; }

 private:
  enum class Act : std::uint8_t {
    kOpen,
    kClose,
    kRegister,
    kRelease,
    kStep,
    kRedeclare,
    kJoin,
    kAnnounce,
    kCollective,
    kExchange,
  };
  struct Line {
    Act act;
    std::uint32_t group = 0;
  };

  void Write(Dice& shared, std::uint32_t size);
  v1::Step Step(Act act);

  std::uint32_t rank_;
  std::uint32_t size_;
  Dice own_;
  std::vector<Line> script_;
  std::size_t next_ = 0;
  std::uint32_t set_ = 0;
  std::uint64_t plan_version_ = 0;
  std::uint64_t steps_ = 0;
  std::string used_;  // The bitmap in the rank's last report.
  std::map<std::uint32_t, std::vector<std::string>> answers_;
};

// Fails the test unless the members of each group have had the same answers.
void ExpectOneHistory(const std::vector<ScriptedRank>& ranks);

}  // namespace gradsync

#endif  // GRADSYNC_TESTS_PROTOCOL_SCRIPTED_JOB_H_
