// Tests the findings for ranks that have no GPU of their own.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;

TEST(DeviceTest, OneGpuMayServeSeveralGroupsButOneMemberOfEach) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(0, "device_claim { gpu: 'x' description: 'on cuda:0' }");
  job.Send(0, "device_claim { gpu: 'x' }");
  job.Send(1, "open_group { handle: 1 ranks: [1, 2] }");
  job.Send(1, "device_claim { group: 1 gpu: 'x' }");
  job.Send(1, "device_claim { gpu: 'y' }");
  EXPECT_EQ(job.Findings(), "");
  job.Send(2, "device_claim { gpu: 'x' }");
  EXPECT_EQ(job.Stop(), "bad-device 0 2");
  EXPECT_THAT(job.Findings(), HasSubstr("on cuda:0"));
}

TEST(DeviceTest, RankWithoutAGpuStopsTheJobAtOnce) {
  Harness harness;
  FakeJob job(harness, {});
  job.Send(2, "goodbye { error: 'invalid device ordinal' device_problem: 'it sees 2 GPUs' }");
  EXPECT_EQ(job.Stop(), "bad-device 2");
  EXPECT_THAT(job.Findings(), AllOf(HasSubstr("it sees 2 GPUs"), HasSubstr("invalid device")));
}

}  // namespace
}  // namespace gradsync::server
