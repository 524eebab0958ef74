// Tests which rank and step are blamed for NaN or infinity.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Not;
using ::testing::SizeIs;
using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

class NonFiniteTest : public testing::Test {
 protected:
  void See(std::uint32_t rank, int step, const std::string& parameter) {
    job_.Send(rank, absl::StrCat("non_finite { model: 'Net' step: ", step, " parameters: '",
                                 parameter, "' parameter_count: 1 }"));
  }

  Harness harness_;
  FakeJob job_{harness_, {}};
};

TEST_F(NonFiniteTest, EarliestStepIsReportedInAnyOrderAndItsSpreadIsNot) {
  See(0, 8, "body");
  See(1, 7, "head");
  harness_.Run(1s);
  See(2, 8, "body");
  harness_.Run(1s);
  EXPECT_THAT(job_.Printed(), ElementsAre(AllOf(HasSubstr("rank 1 had NaN"), HasSubstr("step 7"),
                                                HasSubstr("head"), Not(HasSubstr("body")))));
  for (const std::uint32_t rank : {0, 1, 2}) See(rank, 20, "body");
  harness_.Run(1s);
  EXPECT_THAT(job_.Printed().back(), HasSubstr("every rank had"));
}

TEST_F(NonFiniteTest, IsReportedBeforeTheJobEnds) {
  See(1, 7, "head");
  job_.Send(0, "goodbye {}");
  EXPECT_THAT(job_.Printed(), SizeIs(1));
}

TEST(NonFiniteUpdateTest, StopNamesTheOriginThoughItsMessageWasQuietAndCameSecond) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(0, "non_finite_update { model: 'Net' step: 8 outcome: UPDATE_OUTCOME_PREVENTED }");
  job.Send(2, "non_finite { model: 'Net' step: 7 parameters: 'b' quiet: true }");
  job.Send(2, "non_finite_update { model: 'Net' step: 7 outcome: UPDATE_OUTCOME_APPLIED }");
  harness.Run(1s);
  EXPECT_EQ(job.Stop(), "non-finite 2");
  EXPECT_THAT(job.Printed(), ElementsAre(HasSubstr("spoiled from step 7 on")));
}

}  // namespace
}  // namespace gradsync::server
