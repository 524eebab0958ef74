// Tests which differences between the ranks' arguments to a collective stop a job.

#include <gtest/gtest.h>

#include <string>
#include <utility>
#include <vector>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

// The stop after ranks 0 and 2 make the `usual` call, and rank 1 the `odd` one.
std::string StopAfter(const std::string& usual, const std::string& odd,
                      const std::string& policies = "") {
  Harness harness;
  FakeJob job(harness, {.policies = policies});
  for (const std::uint32_t rank : {0, 1, 2}) {
    job.Operate(rank, "framework_collective { blocking: true " + (rank == 1 ? odd : usual) + " }");
  }
  EXPECT_EQ(job.inbox(0).answers.empty(), !job.Stop().empty());
  return job.Stop();
}

TEST(ArgumentsTest, OnlyWhatIsWrongIsRejected) {
  const std::string six = "dtype: 'float32' sends: 6 receives: 6 ";
  for (const auto& [usual, odd] : std::vector<std::pair<std::string, std::string>>{
           {six + "call_site: 'a' description: '[6]'",
            six + "call_site: 'b' description: '[2, 3]'"},
           {six, "dtype: 'float32' sends: 6"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: [1, 2, 3] }"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: 6 }"},
           {"dtype: 'int64' sends: [1, 0, 1] receives: [1, 0, 1]", "sends: 0 receives: 0"},
           {"sends: 2 receives: [2, 5, 2]", "sends: 5 receives: [2, 5, 2]"}}) {
    EXPECT_EQ(StopAfter(usual, odd), "") << usual << " against " << odd;
  }
  for (const auto& [usual, odd] : std::vector<std::pair<std::string, std::string>>{
           {"signature: 'all_reduce (sum)'", "signature: 'all_reduce (max)'"},
           {six, "dtype: 'int32' sends: 6 receives: 6"},
           {six, "dtype: 'float32' sends: 5 receives: 5"},
           {six + "common_shape { sizes: [2, 3] }", six + "common_shape { sizes: [3, 2] }"},
           {"sends: 2 receives: 2", "sends: [3, 2, 1] receives: 2"}}) {
    EXPECT_EQ(StopAfter(usual, odd), "operation-mismatch 1") << usual << " against " << odd;
    EXPECT_EQ(StopAfter(usual, odd, "operation-mismatch=warn"), "");
  }
}

TEST(ArgumentsTest, NoPolicyLetsAStepMeetACollective) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .policies = "operation-mismatch=ignore"});
  job.Register();
  job.Operate(0, job.Step());
  job.Operate(1, "framework_collective {}");
  EXPECT_EQ(job.Stop(), "operation-mismatch 1");
}

}  // namespace
}  // namespace gradsync::server
