// The example trainer, as real processes that are killed and frozen.
#include <csignal>
#include <deque>
#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/api/process.h"

namespace gradsync::testing {
namespace {

using ::testing::ContainsRegex;
using ::testing::HasSubstr;

constexpr int kForEver = 1'000'000'000;

class TrainerTest : public ::testing::Test {
 protected:
  // Returns once every rank is training.
  void Start(const std::vector<int>& steps, const std::string& setting = "UNUSED=1") {
    for (std::size_t rank = 0; rank < steps.size(); ++rank) {
      ranks_.emplace_back(
          std::vector<std::string>{CPP_TRAINER, std::to_string(steps[rank])},
          std::vector<std::string>{
              "RANK=" + std::to_string(rank), "WORLD_SIZE=" + std::to_string(steps.size()),
              "GRADSYNC_COORDINATOR=" + daemon_.address() + "\r", "GRADSYNC_JOB=circle", setting});
    }
    for (const Process& rank : ranks_) ASSERT_THAT(rank.ReadLine(), HasSubstr("training"));
  }

  void ExpectStopped(int rank, const std::string& pattern) {
    const Process::Ending ending = ranks_[rank].Wait();
    EXPECT_EQ(ending.code, 1);
    EXPECT_THAT(ending.output, ContainsRegex("cpp_trainer: .*" + pattern));
    EXPECT_THAT(ending.output, ::testing::Not(HasSubstr("Sanitizer")));
  }

  Daemon daemon_;
  std::deque<Process> ranks_;
};

TEST_F(TrainerTest, Learns) {
  Start({400, 400, 400});
  for (Process& rank : ranks_) {
    const Process::Ending ending = rank.Wait();
    EXPECT_EQ(ending.code, 0) << ending.output;
    EXPECT_THAT(ending.output,
                ::testing::MatchesRegex(&rank == &ranks_[0]
                                            ? ".*400 steps on 3 ranks\n.*accuracy 9[0-9][.][0-9]%\n"
                                            : "rank [12]: after 400 steps[^\n]*\n"));
  }
}

TEST_F(TrainerTest, KilledRankIsNamed) {
  Start({kForEver, kForEver, kForEver});
  ranks_[1].Signal(SIGKILL);
  ExpectStopped(0, "rank-died.*rank 1 ");
  ExpectStopped(2, "rank-died.*rank 1 ");
}

TEST_F(TrainerTest, FrozenRankIsNamed) {
  Start({kForEver, kForEver}, "GRADSYNC_TIMEOUT=8");
  ranks_[0].Signal(SIGSTOP);
  ExpectStopped(1, "rank-silent.*rank 0 ");
}

TEST_F(TrainerTest, RankWithFewerStepsIsNamed) {
  Start({5, 5, 3});
  for (int rank = 0; rank < 3; ++rank) ExpectStopped(rank, "operation-mismatch.*rank 2 ");
}

TEST(TrainerSettingsTest, MissingOrMistypedOnesAreNamed) {
  const auto run_with = [](const std::string& setting) {
    return Process({CPP_TRAINER}, {setting, "RANK=0", "WORLD_SIZE=1", "GRADSYNC_JOB=circle",
                                   "GRADSYNC_COORDINATOR=127.0.0.1:1"})
        .Wait()
        .output;
  };
  EXPECT_THAT(run_with("GRADSYNC_JOB="), HasSubstr("GRADSYNC_JOB is not set"));
  EXPECT_THAT(run_with("RANK=first"), HasSubstr("RANK must be a whole number"));
  EXPECT_THAT(run_with("GRADSYNC_TIMEOUT=soon"), HasSubstr("GRADSYNC_TIMEOUT must be a duration"));
}

}  // namespace
}  // namespace gradsync::testing
