// What the transports notice for the diagnostics: values that are not finite, fingerprints, and a
// GPU's times.
#include <atomic>
#include <cmath>
#include <memory>
#include <string>
#include <vector>

#include "client/observe/activity_tracker.h"
#include "client/transport/host/fingerprint.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/members.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

class NonFiniteFlagTest : public EachKind {};

TEST_P(NonFiniteFlagTest, IsSetOnlyOnTheMemberAndTensorWithTheValue) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    for (const DType dtype : kReducibleTypes) {
      if (!IsDifferentiable(dtype)) continue;
      TestTensors tensors(dtype, {{{40}, {1}}, {{4, 5}, {1, 4}}, {{9}, {1}}});
      const std::int64_t parts = IsComplex(dtype) ? 2 : 1;
      const std::int64_t bad = member.index == 0 ? (parts * 40) - 1 : parts * 47;
      const double value = member.index == 0 ? INFINITY : NAN;
      tensors.Fill([&](std::int64_t i) { return i == bad ? value : 65000; });
      const NonFiniteFlags flags = member.transport->NewAlarms(3).value();
      std::vector<Segment> segments = tensors.Segments();
      for (int i = 0; i < 3; ++i) segments[i].alarm = flags.get() + i;
      ASSERT_OK(member.Start(*slot, {.dtype = dtype, .count = tensors.count(), .mark = 9}, segments,
                             member.index == 0 ? 1 : 0.5));
      ASSERT_OK(member.Finish(*slot, segments));
      for (int i = 0; i < 3; ++i) {
        EXPECT_EQ(flags.get()[i], i == member.index ? 9 : 0) << NameOf(dtype) << ", tensor " << i;
      }
    }
  });
}

TEST_P(NonFiniteFlagTest, IsSetForAValueThatOverflowsTheNarrowType) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::vector<float> values(64, 65519);
    values[20] = member.index == 1 ? 65520 : 0;
    const NonFiniteFlags flag = member.transport->NewAlarms(1).value();
    const Segment all = {.data = values.data(), .count = 64, .alarm = flag.get()};
    ASSERT_OK(member.Run({.dtype = DType::kFloat16, .count = 64, .mark = 9, .narrowed = true},
                         {{&all, 1}}));
    EXPECT_EQ(*flag, member.index * 9);
  });
}

INSTANTIATE_TEST_SUITE_P(Transports, NonFiniteFlagTest, EachKind::Kinds(), EachKind::Name);

TEST(FingerprintTest, SeesASwapButNotTheStrides) {
  const auto of = [](const Shape& shape, bool swapped) {
    TestTensors tensor(DType::kComplex64, {shape});
    tensor.Fill([&](std::int64_t i) { return static_cast<double>(swapped ? 59 - i : i); });
    return FingerprintOnHost(DType::kComplex64, tensor.Segments()[0]);
  };
  const TensorFingerprint plain = of({{5, 6}, {6, 1}}, false);
  EXPECT_DOUBLE_EQ(plain.norm, std::sqrt(59.0 * 60 * 119 / 6));
  EXPECT_EQ(of({{5, 6}, {1, 5}}, false).projection, plain.projection);
  EXPECT_NE(of({{5, 6}, {6, 1}}, true).projection, plain.projection);
}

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
