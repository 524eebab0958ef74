// Tests that an ActivityTracker with a timeline takes its times from the GPU, on the CUDA double.
#include <atomic>
#include <string>

#include "client/control/activity_tracker.h"
#include "client/transport/device_timeline.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/members.h"

namespace gradsync::internal {
namespace {

TEST(TimelineTest, PhasesAndWaitsAreTheGpusAlthoughTheHostRunsAhead) {
  RunMembers(TransportOptions::Kind::kNccl, 1, [](Member& member) {
    CudaDouble& cuda = CudaDouble::Get();
    ActivityTracker tracker;
    tracker.UseTimeline(DeviceTimeline::Open(member.options.device, &cuda).value());
    const auto work = [&](v1::Phase phase, int milliseconds) {
      tracker.Enter(phase, member.stream);
      cuda.Enqueue(member.stream, [&cuda, milliseconds] { cuda.clock_ms += milliseconds; });
    };
    std::atomic<int> gate = 0;
    const auto hold = [&](int until) {
      cuda.Enqueue(member.stream, [&gate, until] { WaitUntil([&] { return gate >= until; }); });
    };
    const auto waits_at = [&](const std::string& description) {
      const v1::Wait wait = tracker.Heartbeat({}).wait();
      return wait.on_device() && wait.description() == description;
    };
    v1::Wait wait;
    wait.set_description("first");

    hold(1);
    work(v1::PHASE_OTHER, 1);
    work(v1::PHASE_FORWARD, 20);
    work(v1::PHASE_OTHER, 2);
    work(v1::PHASE_BACKWARD, 40);
    EXPECT_FALSE(tracker.EndBackward(wait, member.stream).has_value());
    hold(2);
    cuda.Enqueue(member.stream, [&cuda] { cuda.clock_ms += 500; });
    tracker.EndStep(member.stream);
    EXPECT_FALSE(tracker.Heartbeat({}).has_wait());
    gate = 1;
    WaitUntil([&] { return waits_at("first"); });

    work(v1::PHASE_OPTIMIZER, 5);
    wait.set_description("second");
    EXPECT_EQ(
        tracker.EndBackward(wait, member.stream).value_or(v1::PhaseTimes()).ShortDebugString(),
        "input_us: 1000 forward_us: 22000 backward_us: 40000");
    hold(3);
    tracker.EndStep(member.stream);
    gate = 2;
    WaitUntil([&] { return waits_at("second"); });
    EXPECT_EQ(
        tracker.EndBackward(wait, member.stream).value_or(v1::PhaseTimes()).ShortDebugString(),
        "optimizer_us: 5000");
    gate = 3;
    cuda.Synchronize(member.stream);
  });
}

}  // namespace
}  // namespace gradsync::internal
