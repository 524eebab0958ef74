// Tests of what is particular to the NCCL and staged transports. They run on the doubles.
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <memory>
#include <vector>

#include "client/transport/factory/connect_transport.h"
#include "client/transport/gpu/kernel_table.h"
#include "client/transport/nccl/api.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/gpu/kernel_comparison.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/members.h"
#include "tests/client/transport/harness/nccl_double.h"
#include "tests/client/transport/harness/shared_memory.h"

namespace gradsync::internal {
namespace {

using Kind = TransportOptions::Kind;
using absl::StatusCode;
using testing::Each;
using testing::HasSubstr;

constexpr Transfer kFloats = {.dtype = DType::kFloat32, .count = 100};

CudaDouble& Cuda() { return CudaDouble::Get(); }

// A tensor of floats in the CUDA double's memory, so that the double checks the order of its uses.
class WatchedTensor {
 public:
  explicit WatchedTensor(const Member& member) {
    CudaContext original = Cuda().CurrentContext();
    EXPECT_OK(Cuda().SetDevice(member.options.device));
    data_ = static_cast<float*>(Cuda().MallocPinned(kFloats.count * sizeof(float)).value());
    Cuda().SetCurrentContext(original);
  }

  void Fill(Stream stream, float value) const {
    Cuda().Enqueue(stream, [data = data_, value] {
      Cuda().Touch(data, 1);
      std::fill_n(data, kFloats.count, value);
    });
  }

  std::vector<float> Read(Stream stream) const {
    std::vector<float> values;
    Cuda().Enqueue(stream, [&] {
      Cuda().Touch(data_, 1);
      values.assign(data_, data_ + kFloats.count);
    });
    Cuda().Synchronize(stream);
    return values;
  }

  [[nodiscard]] std::vector<Segment> segments() const { return {{data_, 0, kFloats.count}}; }

 private:
  float* data_;
};

// Holds up a stream, as a long kernel would.
class Gate {
 public:
  explicit Gate(Stream stream) {
    Cuda().Enqueue(stream, [open = open_] { open->wait(false); });
  }

  void Open() {
    *open_ = true;
    open_->notify_all();
  }

 private:
  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>(false);
};

TEST(KernelTest, AgreesWithTheHost) {
  RunMembers(Kind::kCpu, 1, [](Member&) {
    const absl::StatusOr<int> cases = CompareKernelsWithHost(Cuda(), 0);
    ASSERT_OK(cases.status());
    EXPECT_EQ(*cases, 70);
  });
}

TEST(KernelTest, IndexesBeyondTwoToThe32) {
  constexpr std::int64_t kRows = (std::int64_t{1} << 31) + 50;
  using Bytes = std::array<std::uint8_t, 2 * kRows>;
  const SharedMemory<Bytes> tensor;
  const SharedMemory<Bytes> flat;
  (*tensor)[kRows - 1] = 7;
  tensor->back() = 9;
  const auto pack_last_tile = [&](const Layout& layout) {
    const Segment segment = {tensor->data(), 0, 2 * kRows, layout};
    const KernelTable table =
        KernelTable::Build(CopyDirection::kPack, DType::kUInt8, {&segment, 1});
    RunTileOnHost({CopyDirection::kPack, DType::kUInt8, 1, table.tiles,
                   table.Arguments(table.words.data(), flat->data(), nullptr)},
                  table.tiles - 1);
    return std::vector(flat->end() - 2, flat->end());
  };
  EXPECT_THAT(pack_last_tile({}), testing::ElementsAre(0, 9));
  EXPECT_THAT(pack_last_tile({2, {kRows, 2}, {1, kRows}}), testing::ElementsAre(7, 9));
}

class GpuTest : public EachKind {};
INSTANTIATE_TEST_SUITE_P(, GpuTest, testing::Values(Kind::kNccl, Kind::kStaged), EachKind::Name);

TEST_P(GpuTest, RunsAfterEveryProducerAndInOrderOnTheConsumer) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const WatchedTensor first(member);
    const WatchedTensor second(member);
    const WatchedTensor result(member);
    const std::array producers = {member.stream,
                                  Cuda().NewApplicationStream(member.options.device)};
    Stream consumer = Cuda().NewApplicationStream(member.options.device);
    Gate producing(producers[1]);
    Gate consuming(consumer);
    first.Fill(producers[0], 1);
    second.Fill(producers[1], 2);
    result.Fill(consumer, -1);

    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    std::vector<Segment> sources = {first.segments()[0], second.segments()[0]};
    sources[1].offset = 100;
    ASSERT_OK(member.transport->Start(*slot, {.dtype = DType::kFloat32, .count = 200}, sources, 1,
                                      producers));
    // Only the staged transport may make the host wait for the GPU.
    if (member.options.kind == Kind::kStaged) producing.Open();
    std::vector<Segment> destinations = result.segments();
    destinations[0].offset = 100;
    ASSERT_OK(member.transport->Finish(*slot, destinations, 1, consumer));
    // Growing the slot must not disturb the unpacking that is still queued.
    ASSERT_OK(member.Start(*slot, {.count = 1 << 16}, {{nullptr, 0, 1 << 16}}));
    producing.Open();
    consuming.Open();
    EXPECT_THAT(result.Read(consumer), Each(4));
    EXPECT_OK(member.Finish(*slot, {}));
  });
}

TEST_P(GpuTest, ASteadyStepLaunchesTwoCopiesAndAllocatesNothing) {
  RunConnected(GetParam(), 1, [](Member& member) {
    std::vector<float> values(300, 1);
    std::vector<Segment> segments(values.size());
    for (int i = 0; i < 300; ++i) segments[i] = {&values[i], i, 1};
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    const auto step = [&] {
      EXPECT_OK(member.Start(*slot, {.dtype = DType::kFloat32, .count = 300}, segments, 2));
      EXPECT_OK(member.Finish(*slot, segments));
      return Cuda().counts();
    };
    const CudaDouble::Counts first = step();
    Cuda().allocation_limit = 0;
    const CudaDouble::Counts second = step();
    EXPECT_THAT(values, Each(4));
    EXPECT_EQ(second.copy_launches, first.copy_launches + 2);
    EXPECT_EQ(second.write_launches, first.write_launches);
  });
}

TEST_P(GpuTest, LeavesTheCallersDeviceAloneAndFreesWhatItMade) {
  RunMembers(GetParam(), 2, [](Member& member) {
    // Member 0 has not chosen a device, and member 1 has chosen another.
    if (member.index == 1) {
      ASSERT_OK(Cuda().SetDevice(0));
    }
    CudaContext original = Cuda().CurrentContext();
    ASSERT_OK(member.Connect());
    ASSERT_OK(member.SumIndices());
    member.transport.reset();
    EXPECT_EQ(Cuda().CurrentContext(), original);
    EXPECT_EQ(Cuda().counts().streams, 0);
    EXPECT_EQ(Cuda().counts().device_allocations, 0);
  });
}

TEST_P(GpuTest, RefusesGraphCaptureByName) {
  RunMembers(GetParam(), 1, [](Member& member) {
    Stream capturing = Cuda().NewApplicationStream(0);
    Cuda().BeginCapture(capturing);
    for (const bool at_start : {true, false}) {
      ASSERT_OK(member.Connect());
      const std::unique_ptr<Slot> slot = member.transport->NewSlot();
      absl::Status status =
          member.transport->Start(*slot, kFloats, {}, 1, {&capturing, at_start ? 1U : 0U});
      EXPECT_EQ(status.ok(), !at_start);
      status.Update(member.transport->Finish(*slot, {}, 1, capturing));
      EXPECT_EQ(status.code(), StatusCode::kUnimplemented);
      EXPECT_THAT(status.ToString(), HasSubstr("CUDA graph capture"));
    }
  });
}

TEST_P(GpuTest, AMissingDeviceAndFullMemoryAreErrors) {
  RunMembers(GetParam(), 1, [](Member& member) {
    member.options.device = 7;
    const absl::Status status = member.Connect();
    EXPECT_EQ(status.code(), StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.ToString(), HasSubstr("no GPU 7"));
    member.options.device = 0;
    ASSERT_OK(member.Connect());
    Cuda().allocation_limit = 100;
    EXPECT_EQ(member.SumIndices().code(), StatusCode::kResourceExhausted);
  });
}

TEST(StagedTest, ReusesThePinnedMemoryOfDestroyedSlots) {
  RunConnected(Kind::kStaged, 1, [](Member& member) {
    const WatchedTensor tensor(member);
    const auto step = [&] {
      const std::unique_ptr<Slot> slot = member.transport->NewSlot();
      EXPECT_OK(member.transport->Start(*slot, kFloats, {}, 1, {}));
      EXPECT_OK(member.transport->Finish(*slot, tensor.segments(), 1, member.stream));
    };
    for (int i = 0; i < 20; ++i) step();
    EXPECT_LE(Cuda().counts().pinned_allocations, 10);
  });
}

TEST(NcclTest, AnAbortInvalidatesOutstandingResultsButNotCompletedOnes) {
  RunConnected(Kind::kNccl, 2, [](Member& member) {
    const WatchedTensor completed(member);
    const WatchedTensor outstanding(member);
    completed.Fill(member.stream, 1);
    outstanding.Fill(member.stream, 1);
    const std::unique_ptr<Slot> first = member.transport->NewSlot();
    const std::unique_ptr<Slot> second = member.transport->NewSlot();
    ASSERT_OK(member.Start(*first, kFloats, completed.segments()));
    ASSERT_OK(member.SumIndices());  // Completes after the first.
    if (member.index == 1) member.Freeze();
    ASSERT_OK(member.Start(*second, kFloats, outstanding.segments()));

    Gate unpacking(member.stream);
    ASSERT_OK(member.transport->Finish(*first, completed.segments(), 1, member.stream));
    ASSERT_OK(member.transport->Finish(*second, outstanding.segments(), 1, member.stream));
    member.transport->Abort(absl::AbortedError("stop"));
    WaitUntil([] { return NcclDouble::counts().aborted == 1; });
    unpacking.Open();
    EXPECT_THAT(completed.Read(member.stream), Each(2));
    EXPECT_THAT(outstanding.Read(member.stream), Each(testing::IsNan()));
  });
}

TEST(NcclTest, DestructionNeitherHangsOnNorInvalidatesAFinishedTransfer) {
  RunConnected(Kind::kNccl, 2, [](Member& member) {
    const WatchedTensor tensor(member);
    tensor.Fill(member.stream, 1);
    if (member.index == 1) member.Barrier();
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(member.Start(*slot, kFloats, tensor.segments()));
    ASSERT_OK(member.transport->Finish(*slot, tensor.segments(), 1, member.stream));
    slot.reset();
    member.transport.reset();
    if (member.index == 0) member.Barrier();
    EXPECT_THAT(tensor.Read(member.stream), Each(2));
    WaitUntil([] { return Cuda().counts().streams == 0; });
  });
}

TEST(NcclTest, AnOrderlyShutdownFinalisesAndDestroys) {
  RunConnected(Kind::kNccl, 1, [](Member& member) {
    ASSERT_OK(member.SumIndices());
    member.transport.reset();
    EXPECT_EQ(NcclDouble::counts().destroyed, 1);
    EXPECT_EQ(NcclDouble::counts().aborted, 0);
  });
}

TEST(NcclTest, DifferentVersionsAreNamedOnEveryMember) {
  RunMembers(Kind::kNccl, 3, [](Member& member) {
    if (member.index == 2) NcclDouble::SetVersion(22105);
    const absl::Status status = member.Connect();
    EXPECT_EQ(status.code(), StatusCode::kFailedPrecondition);
    EXPECT_THAT(status.ToString(), HasSubstr("member 0 has NCCL 2.28.9 but member 2 has 2.21.5"));
  });
}

TEST(NcclTest, MembersOnDifferentTransportsAreRefused) {
  RunMembers(Kind::kNccl, 2, [](Member& member) {
    if (member.index == 1) member.options.kind = Kind::kStaged;
    EXPECT_THAT(member.Connect().ToString(), HasSubstr("uses another transport"));
  });
}

TEST(LoadingTest, AMissingOrUnsuitableNcclIsNamed) {
  EXPECT_THAT(LoadNccl("libabsent.so").status().ToString(),
              HasSubstr("FAILED_PRECONDITION: cannot load NCCL"));
  EXPECT_THAT(LoadNccl("libc.so.6").status().ToString(), HasSubstr("has no ncclGetVersion"));
}

TEST(LoadingTest, TheInstalledNcclHasEveryEntryPoint) {
  if (dlopen("libnccl.so.2", RTLD_LAZY) == nullptr) GTEST_SKIP() << dlerror();
  const absl::StatusOr<NcclApi> nccl = LoadNccl();
  ASSERT_OK(nccl.status());
  int version = 0;
  EXPECT_EQ(nccl->get_version(&version), NcclResult::kSuccess);
  EXPECT_GE(version, kOldestNcclVersion);
}

TEST(LoadingTest, WithoutAGpuItsTransportsSayWhatIsMissing) {
  RunMembers(Kind::kCpu, 1, [](Member&) {
    setenv("CUDA_VISIBLE_DEVICES", "", 1);
    for (const Kind kind : {Kind::kNccl, Kind::kStaged}) {
      const absl::Status status = ConnectTransport({.kind = kind}).status();
      EXPECT_EQ(status.code(), StatusCode::kFailedPrecondition);
      EXPECT_THAT(status.ToString(),
                  testing::ContainsRegex("without CUDA|no NVIDIA driver|no usable GPU"));
    }
  });
}

}  // namespace
}  // namespace gradsync::internal
