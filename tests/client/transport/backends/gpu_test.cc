// Tests of what is particular to the GPU transports. They run on the doubles.
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "client/transport/backends/process_group_transport.h"
#include "client/transport/factory/connect_transport.h"
#include "client/transport/gpu/kernel_table.h"
#include "client/transport/nccl/api.h"
#include "client/transport/process_group.h"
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
    EXPECT_EQ(*cases, 68);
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
                   table.Arguments(table.words.data(), flat->data())},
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
    producing.Open();  // Finish() waits for the collective.
    std::vector<Segment> destinations = result.segments();
    destinations[0].offset = 100;
    ASSERT_OK(member.transport->Finish(*slot, destinations, 1, consumer));
    // Growing the slot must not disturb the unpacking that is still queued.
    ASSERT_OK(member.Start(*slot, {.count = 1 << 16}, {{nullptr, 0, 1 << 16}}));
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

TEST(NcclTest, AnAbortedCollectiveFailsItsFinishAndWritesNothing) {
  RunConnected(Kind::kNccl, 2, [](Member& member) {
    const WatchedTensor tensor(member);
    tensor.Fill(member.stream, 1);
    if (member.index == 1) member.Freeze();
    // The stop comes while Finish() waits.
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(member.Start(*slot, kFloats, tensor.segments()));
    const int copies = Cuda().counts().copy_launches;
    const std::jthread stop([&] {
      member.AwaitEnd(1);
      member.transport->Abort(absl::AbortedError("stop"));
    });
    EXPECT_EQ(member.transport->Finish(*slot, tensor.segments(), 1, member.stream),
              absl::AbortedError("stop"));
    WaitUntil([] { return NcclDouble::aborted() == 1; });
    EXPECT_EQ(Cuda().counts().copy_launches, copies);
  });
}

TEST(NcclTest, ResultsAreConfirmedOnlyIfNoMemberHasFailed) {
  RunMembers(Kind::kNccl, 2, [](Member& member) {
    // As in a job, an exchange ends with the stop if a member has failed and so never comes.
    const auto is_stopped = std::make_shared<bool>(false);
    member.options.exchange = [is_stopped, exchange = member.options.exchange](std::string value) {
      return *is_stopped ? absl::AbortedError("stop") : exchange(std::move(value));
    };
    ASSERT_OK(member.Connect());
    ASSERT_OK(member.SumIndices());
    ASSERT_OK(member.transport->Confirm());
    ASSERT_OK(member.SumIndices());
    member.Barrier();
    if (member.index == 1) member.transport->Abort(absl::AbortedError("stop"));
    *is_stopped = member.index == 0;
    EXPECT_EQ(member.transport->Confirm(), absl::AbortedError("stop"));
  });
}

TEST(NcclTest, EveryMemberAbortsAtShutdownAndNoFinishedTransferSuffers) {
  RunConnected(Kind::kNccl, 2, [](Member& member) {
    const WatchedTensor tensor(member);
    tensor.Fill(member.stream, 1);
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(member.Start(*slot, kFloats, tensor.segments()));
    ASSERT_OK(member.transport->Finish(*slot, tensor.segments(), 1, member.stream));
    if (member.index == 1) member.Barrier();  // One member shuts down long after the other.
    slot.reset();
    member.transport.reset();
    if (member.index == 0) member.Barrier();
    EXPECT_THAT(tensor.Read(member.stream), Each(2));
    EXPECT_EQ(NcclDouble::aborted(), 1);
    WaitUntil([] { return Cuda().counts().streams == 0; });
  });
}

// A test double of PyTorch's NCCL group and caching allocator, for a group of one member. An
// all-reduce doubles its floats on a stream of its own. Memory is freed on the stream that it was
// allocated for, so the CUDA double fails a test in which another stream may still use it.
class ProcessGroupDouble final : public ProcessGroup {
 public:
  explicit ProcessGroupDouble(Stream stream) : current(stream) {}

  [[nodiscard]] std::string backend() const override { return "nccl2"; }
  absl::StatusOr<Stream> CurrentStream() override { return current; }

  absl::StatusOr<FlatMemory> Allocate(DType dtype, std::int64_t count) override {
    if (is_full) return absl::ResourceExhaustedError("out of memory");
    const std::int64_t bytes = count * SizeOf(dtype);
    EXPECT_OK(Cuda().SetDevice(0));
    auto* const data = static_cast<std::byte*>(Cuda().MallocAsync(bytes, current).value());
    ++allocations;
    ++live;
    const auto free = [this, stream = current](std::byte* freed) {
      EXPECT_OK(Cuda().FreeAsync(freed, stream));
      --live;
    };
    return FlatMemory{{data, free}, bytes};
  }

  absl::StatusOr<std::unique_ptr<Work>> Launch(const FlatMemory& flat,
                                               const Transfer& transfer) override {
    MakeWait(own, current);
    Cuda().Enqueue(own, [data = flat.data.get(), count = transfer.count] {
      Cuda().Touch(data, count * std::int64_t{sizeof(float)});
      for (float& value : std::span(reinterpret_cast<float*>(data), count)) value *= 2;
    });
    return std::make_unique<StreamWork>(*this);
  }

  Stream current;
  Stream own = Cuda().NewApplicationStream(0);
  bool is_full = false;
  int allocations = 0;
  int live = 0;

 private:
  struct StreamWork final : Work {
    explicit StreamWork(ProcessGroupDouble& group) : group(group) {}
    absl::StatusOr<bool> Wait() override {
      MakeWait(group.current, group.own);
      return true;
    }
    ProcessGroupDouble& group;
  };

  static void MakeWait(Stream waiter, Stream awaited) {
    CudaEvent event = Cuda().CreateEvent().value();
    EXPECT_OK(Cuda().RecordEvent(event, awaited));
    EXPECT_OK(Cuda().StreamWaitEvent(waiter, event));
  }
};

void RunOverProcessGroup(const std::function<void(Member&, ProcessGroupDouble&)>& body) {
  RunMembers(Kind::kNccl, 1, [&](Member& member) {
    const auto group = std::make_shared<ProcessGroupDouble>(member.stream);
    member.options.process_group = group;
    auto transport = ConnectGpuProcessGroupTransport(member.options, Cuda());
    ASSERT_OK(transport.status());
    member.transport = *std::move(transport);
    body(member, *group);
  });
}

TEST(ProcessGroupTest, TheHostNeverWaitsAndEveryStreamIsOrdered) {
  RunOverProcessGroup([](Member& member, ProcessGroupDouble& group) {
    const WatchedTensor source(member);
    const WatchedTensor result(member);
    Stream producer = Cuda().NewApplicationStream(0);
    Stream launcher = Cuda().NewApplicationStream(0);
    Stream consumer = Cuda().NewApplicationStream(0);
    Gate producing(producer);
    source.Fill(producer, 3);
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(slot->Reserve(kFloats));
    group.current = launcher;
    ASSERT_OK(member.transport->Start(*slot, kFloats, source.segments(), 0.5, {&producer, 1}));
    group.current = consumer;
    ASSERT_OK(member.transport->Finish(*slot, result.segments(), 2, consumer));
    slot.reset();
    producing.Open();
    EXPECT_THAT(result.Read(consumer), Each(6));
    Cuda().Synchronize(member.stream);
    Cuda().Synchronize(launcher);
    EXPECT_EQ(group.live, 0);
    EXPECT_EQ(member.transport->route().process_group, "nccl2");
  });
}

TEST(ProcessGroupTest, AllMemoryIsTheFrameworksAndASteadyStepTakesNone) {
  RunOverProcessGroup([](Member& member, ProcessGroupDouble& group) {
    const WatchedTensor tensor(member);
    tensor.Fill(member.stream, 1);
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    for (int step = 0; step < 3; ++step) {
      ASSERT_OK(member.Start(*slot, kFloats, tensor.segments()));
      ASSERT_OK(member.transport->Finish(*slot, tensor.segments(), 1, member.stream));
      EXPECT_EQ(group.allocations, 3);  // The flat array, and a table for each direction.
    }
    EXPECT_THAT(tensor.Read(member.stream), Each(8));
    EXPECT_EQ(Cuda().counts().device_allocations, group.live);
  });
}

TEST(ProcessGroupTest, ALackOfMemoryInReserveIsNotFinal) {
  RunOverProcessGroup([](Member& member, ProcessGroupDouble& group) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    group.is_full = true;
    EXPECT_EQ(slot->Reserve(kFloats).code(), StatusCode::kResourceExhausted);
    group.is_full = false;
    EXPECT_OK(member.Start(*slot, kFloats, {{nullptr, 0, kFloats.count}}));
    EXPECT_OK(member.Finish(*slot, {}));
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
