// What every transport does when nothing goes wrong.
#include <algorithm>
#include <array>
#include <cmath>
#include <memory>
#include <span>
#include <thread>
#include <utility>
#include <vector>

#include "client/transport/support/monitor.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/members.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

using Kind = TransportOptions::Kind;
using testing::Each;
using testing::ElementsAre;

// Returns a test value that is small enough for every sum to be exact in every type. Some values
// are negative, unless the type is unsigned.
double ValueOf(DType dtype, int member, std::int64_t index) {
  return static_cast<double>(((index * 7) + (std::int64_t{member} * 5)) % 19) -
         (dtype == DType::kUInt8 ? 0 : 9);
}

template <typename T>
Segment Whole(std::vector<T>& values) {
  return {.data = values.data(), .count = std::ssize(values)};
}

TestTensors TensorsOf(DType dtype, int member) {
  TestTensors tensors(dtype, AwkwardShapes());
  tensors.Fill([&](std::int64_t i) { return ValueOf(dtype, member, i); });
  return tensors;
}

void CheckAllReduce(Member& member, Slot& slot, DType dtype, Reduction reduction) {
  SCOPED_TRACE(testing::Message() << NameOf(dtype) << ", reduction "
                                  << static_cast<int>(reduction));
  const bool scaled = IsDifferentiable(dtype);
  TestTensors tensors = TensorsOf(dtype, member.index);
  TestTensors expected = tensors;
  expected.Fill([&](std::int64_t i) {
    double result = ValueOf(dtype, 0, i);
    for (int other = 1; other < member.size; ++other) {
      const double value = ValueOf(dtype, other, i);
      if (reduction == Reduction::kSum) result += value;
      if (reduction == Reduction::kMin) result = std::min(result, value);
      if (reduction == Reduction::kMax) result = std::max(result, value);
    }
    return scaled ? result * 2 : result;
  });
  ASSERT_OK(member.Start(slot, {.dtype = dtype, .count = tensors.count(), .reduction = reduction},
                         tensors.Segments(), scaled ? 0.25 : 1));
  ASSERT_OK(member.Finish(slot, tensors.Segments(), scaled ? 8 : 1));
  EXPECT_TRUE(tensors.storage == expected.storage);
}

void CheckBroadcast(Member& member, Slot& slot, int root) {
  TestTensors tensors = TensorsOf(DType::kFloat32, member.index);
  const std::vector<Segment> bytes = tensors.ByteSegments();
  ASSERT_OK(member.Start(
      slot, {.kind = Transfer::Kind::kBroadcast, .count = tensors.count() * 4, .root = root},
      member.index == root ? bytes : std::vector<Segment>()));
  ASSERT_OK(member.Finish(slot, bytes));
  EXPECT_TRUE(tensors.storage == TensorsOf(DType::kFloat32, root).storage) << "root " << root;
}

void CheckAllGather(Member& member, Slot& slot) {
  TestTensors tensors = TensorsOf(DType::kFloat16, member.index);
  std::vector<std::byte> expected;
  for (int other = 0; other < member.size; ++other) {
    const std::vector<std::byte> flat = TensorsOf(DType::kFloat16, other).Flat();
    expected.insert(expected.end(), flat.begin(), flat.end());
  }
  std::vector<std::byte> gathered(expected.size());
  ASSERT_OK(member.Start(slot, {.kind = Transfer::Kind::kAllGather, .count = tensors.count() * 2},
                         tensors.ByteSegments()));
  ASSERT_OK(member.Finish(slot, {Whole(gathered)}));
  EXPECT_TRUE(gathered == expected);
}

class TransferTest : public EachKind {};
INSTANTIATE_TEST_SUITE_P(, TransferTest, EachKind::Kinds(), EachKind::Name);

TEST_P(TransferTest, EveryCollectiveTypeAndLayoutAmongOneToFourMembers) {
  for (int size = 1; size <= 4; ++size) {
    RunConnected(GetParam(), size, [](Member& member) {
      const std::unique_ptr<Slot> slot = member.transport->NewSlot();
      for (int root = 0; root < member.size; ++root) CheckBroadcast(member, *slot, root);
      CheckAllGather(member, *slot);
      for (const DType dtype : kReducibleTypes) {
        CheckAllReduce(member, *slot, dtype, Reduction::kSum);
        if (IsComplex(dtype) || member.size != 3) continue;
        CheckAllReduce(member, *slot, dtype, Reduction::kMin);
        CheckAllReduce(member, *slot, dtype, Reduction::kMax);
      }
      EXPECT_EQ(member.failures(), 0);
    });
  }
}

// Returns tensors that span several rounds of any transport, with rounds that end in the middle of
// a row.
std::vector<Shape> LongShapes() {
  std::vector<Shape> shapes = {{{280'001}, {1}, 1}, {{301, 7, 211}, {1, 63511, 301}}};
  for (Shape& shape : AwkwardShapes()) shapes.push_back(std::move(shape));
  shapes.push_back({{161, 1001}, {1003, 1}});
  return shapes;
}

TEST_P(TransferTest, RunsInPlaceAfterWhatHasBeenStarted) {
  RunConnected(GetParam(), 3, [](Member& member) {
    const std::unique_ptr<Slot> earlier = member.transport->NewSlot();
    for (const DType wire_dtype : {DType::kFloat32, DType::kFloat16, DType::kBFloat16}) {
      TestTensors tensors(DType::kFloat32, LongShapes());
      TestTensors expected = tensors;
      tensors.Fill([&](std::int64_t i) { return ValueOf(wire_dtype, member.index, i); });
      expected.Fill([&](std::int64_t i) {
        return 2 *
               (ValueOf(wire_dtype, 0, i) + ValueOf(wire_dtype, 1, i) + ValueOf(wire_dtype, 2, i));
      });
      const std::vector<Segment> segments = tensors.Segments();
      ASSERT_OK(member.Start(*earlier, {.count = 300'000}, {}));
      ASSERT_OK(member.Run({.dtype = wire_dtype,
                            .count = tensors.count(),
                            .narrowed = wire_dtype != DType::kFloat32},
                           {segments, segments, 0.25, 8}));
      EXPECT_TRUE(tensors.storage == expected.storage) << NameOf(wire_dtype);
    }
    ASSERT_OK(member.Finish(*earlier, {}));
  });
}

// Over shared memory, member 1 takes the general path while the others use FusedSumOnHost().
TEST_P(TransferTest, RunsContiguousFloat32InPlaceAndSeesNanInAnyShare) {
  for (const int size : {2, 3}) {
    RunConnected(GetParam(), size, [](Member& member) {
      constexpr std::int64_t kFirst = 200'003;
      constexpr std::int64_t kSecond = 9;
      const NonFiniteFlags flags = member.transport->NewNonFiniteFlags(2).value();
      for (const std::int64_t bad :
           {std::int64_t{0}, kFirst / 4, kFirst - 1, kFirst + kSecond - 1}) {
        std::vector<float> values(kFirst + kSecond);
        std::vector<float> expected(values.size());
        for (std::int64_t i = 0; i < std::ssize(values); ++i) {
          values[i] = static_cast<float>((i % 97) + member.index);
          for (int m = 0; m < member.size; ++m) expected[i] += static_cast<float>((i % 97) + m) / 2;
        }
        expected[bad] = HUGE_VALF;
        if (member.index == 0) values[bad] = HUGE_VALF;
        const std::vector<Segment> both = {
            {values.data(), 0, kFirst, {}, flags.get()},
            {&values[kFirst], kFirst + 1, kSecond, {}, flags.get() + 1}};
        std::vector<Segment> destinations = both;
        if (member.index == 1) destinations.emplace_back();
        ASSERT_OK(member.Run({.dtype = DType::kFloat32, .count = kFirst + kSecond + 1, .mark = 1},
                             {both, destinations, 0.5}));
        EXPECT_TRUE(values == expected);
        EXPECT_EQ(std::exchange(flags.get()[0], 0), member.index == 0 && bad < kFirst);
        EXPECT_EQ(std::exchange(flags.get()[1], 0), member.index == 0 && bad >= kFirst);
      }
    });
  }
}

TEST_P(TransferTest, OneMemberMayRunWhatAnotherStartsAndFinishes) {
  RunConnected(GetParam(), 3, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    const std::vector<std::vector<std::uint8_t>> expected = {{6}, {3}, {1, 2, 3}};
    for (int kind = 0; kind < 3; ++kind) {
      const Transfer transfer = {.kind = static_cast<Transfer::Kind>(kind), .count = 1, .root = 2};
      std::vector<std::uint8_t> own(1, member.index + 1);
      std::vector<std::uint8_t> result(expected[kind].size());
      const std::vector<Segment> sources(kind != 1 || member.index == 2 ? 1 : 0, Whole(own));
      const std::vector<Segment> destinations = {Whole(result)};
      if (member.index == 1) {
        ASSERT_OK(member.Start(*slot, transfer, sources));
        ASSERT_OK(member.Finish(*slot, destinations));
      } else {
        ASSERT_OK(member.Run(transfer, {sources, destinations}));
      }
      EXPECT_EQ(result, expected[kind]);
    }
  });
}

TEST_P(TransferTest, RunsLongBroadcastsGathersAndExpandedSums) {
  RunConnected(GetParam(), 4, [](Member& member) {
    using enum Transfer::Kind;
    constexpr std::int64_t kCount = 2'800'001;
    const auto bytes_of = [](int owner) {
      std::vector<std::uint8_t> bytes(kCount);
      for (std::int64_t i = 0; i < kCount; ++i) bytes[i] = (i + owner) % 251;
      return bytes;
    };
    std::vector<std::uint8_t> own = bytes_of(member.index);
    std::vector<std::uint8_t> third(kCount);
    const std::vector<Segment> whole = {Whole(own)};
    const std::vector<Segment> part = {{third.data(), 2 * kCount, kCount}};
    ASSERT_OK(member.Run({.kind = kAllGather, .count = kCount}, {whole, part}));
    EXPECT_TRUE(third == bytes_of(2));
    ASSERT_OK(member.Run({.kind = kBroadcast, .count = kCount, .root = 3},
                         {std::span(whole).first(member.index == 3 ? 1 : 0), whole}));
    EXPECT_TRUE(own == bytes_of(3));

    std::uint8_t one = 1;
    const std::vector<Segment> expanded = {{&one, 0, kCount, {1, {kCount}, {0}}}};
    ASSERT_OK(member.Run({.count = kCount}, {expanded, expanded}));
    EXPECT_EQ(one, 4);
  });
}

TEST_P(TransferTest, CountsOfZeroAndBelowTheNumberOfMembers) {
  RunConnected(GetParam(), 4, [](Member& member) {
    using enum Transfer::Kind;
    for (std::int64_t count = 0; count <= 5; ++count) {
      const std::unique_ptr<Slot> slot = member.transport->NewSlot();
      std::vector<std::uint8_t> own(count, member.index + 1);
      std::vector<std::uint8_t> result(count);
      ASSERT_OK(member.Start(*slot, {.count = count}, {Whole(own)}));
      ASSERT_OK(member.Finish(*slot, {Whole(result)}));
      EXPECT_THAT(result, Each(10));
      ASSERT_OK(member.Start(*slot, {.kind = kBroadcast, .count = count, .root = 2},
                             std::vector(member.index == 2 ? 1 : 0, Whole(own))));
      ASSERT_OK(member.Finish(*slot, {Whole(result)}));
      EXPECT_THAT(result, Each(3));
      ASSERT_OK(member.Start(*slot, {.kind = kAllGather, .count = count}, {Whole(own)}));
      ASSERT_OK(member.Finish(*slot, {{result.data(), 3 * count, count}}));
      EXPECT_THAT(result, Each(4));
    }
  });
}

TEST_P(TransferTest, NullSegmentsGiveZerosAndTakeNothing) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    const Transfer transfer = {.dtype = DType::kFloat32, .count = 7};
    std::vector<float> values(7, 5);
    ASSERT_OK(member.Start(*slot, transfer, {Whole(values)}));  // Leaves the slot dirty.
    ASSERT_OK(member.Finish(*slot, {}));
    float* const first = member.index == 0 ? nullptr : values.data();
    ASSERT_OK(member.Start(*slot, transfer, {{first, 0, 2}, {nullptr, 2, 2}, {&values[5], 5, 2}}));
    ASSERT_OK(member.Finish(*slot, {{values.data(), 0, 3}, {nullptr, 3, 3}, {&values[6], 6, 1}}));
    EXPECT_THAT(values, ElementsAre(5, 5, 0, 5, 5, 5, 10));
  });
}

TEST_P(TransferTest, TensorsMayLieInABorrowedArrayWhichIsGivenBack) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::vector<float> on_host(8);
    if (member.options.kind != Kind::kCpu) {
      ASSERT_OK(CudaDouble::Get().SetDevice(member.options.device));
    }
    const std::span values(
        member.options.kind == Kind::kCpu
            ? on_host.data()
            : static_cast<float*>(CudaDouble::Get().MallocPinned(8 * sizeof(float)).value()),
        8);
    std::ranges::fill(values, 4.0F * static_cast<float>(member.index));
    const auto memory = std::make_shared<int>();
    std::vector<float> outside(4, 6);
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    slot->Borrow({{memory, reinterpret_cast<std::byte*>(values.data())}, 8 * sizeof(float)});
    const std::vector<Segment> tensors = {{values.data(), 0, 4}, {outside.data(), 4, 4}};
    ASSERT_OK(member.Start(*slot, {.dtype = DType::kFloat32, .count = 8}, tensors, 0.5));
    ASSERT_OK(member.Finish(*slot, tensors, 2));
    EXPECT_THAT(values.first(4), Each(4));
    EXPECT_THAT(outside, Each(12));
    slot.reset();
    WaitUntil([&] { return memory.use_count() == 1; });
  });
}

TEST_P(TransferTest, InexactSumsOfManyPiecesHaveTheSameBitsEverywhere) {
  RunConnected(GetParam(), 3, [](Member& member) {
    constexpr std::int64_t kCount = 600'001;  // Several rounds of the Gloo all-reduce.
    const auto value = [](int owner, std::int64_t i) {
      return 1 / static_cast<double>(i + 1 + (std::int64_t{owner} * 1000));
    };
    std::vector<double> values(kCount);
    for (std::int64_t i = 0; i < kCount; ++i) values[i] = value(member.index, i);
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(
        member.Start(*slot, {.dtype = DType::kFloat64, .count = kCount}, {Whole(values)}, 1.0 / 3));
    ASSERT_OK(member.Finish(*slot, {Whole(values)}));
    for (std::int64_t i = 0; i < kCount; i += 97) {
      ASSERT_DOUBLE_EQ(values[i], (value(0, i) + value(1, i) + value(2, i)) / 3) << i;
    }

    std::size_t hash = std::hash<std::string_view>()(
        {reinterpret_cast<const char*>(values.data()), kCount * sizeof(double)});
    std::array<std::size_t, 3> hashes = {};
    ASSERT_OK(member.Start(*slot, {.kind = Transfer::Kind::kAllGather, .count = sizeof(hash)},
                           {{&hash, 0, sizeof(hash)}}));
    ASSERT_OK(member.Finish(*slot, {{hashes.data(), 0, sizeof(hashes)}}));
    EXPECT_THAT(hashes, Each(hash));
  });
}

TEST_P(TransferTest, ManySlotsStartWithoutPeersAndFinishLaterOnAnotherThread) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::vector<std::unique_ptr<Slot>> slots;
    std::vector<std::vector<std::int64_t>> values;
    if (member.index == 1) member.Barrier();
    for (int i = 0; i < 20; ++i) {
      slots.push_back(member.transport->NewSlot());
      values.emplace_back(100 + i, i + member.index);
      ASSERT_OK(
          member.Start(*slots[i], {.dtype = DType::kInt64, .count = 100 + i}, {Whole(values[i])}));
    }
    if (member.index == 0) member.Barrier();
    std::thread([&] {
      for (int i = 0; i < 20; ++i) {
        ASSERT_OK(member.Finish(*slots[i], {Whole(values[i])}));
        EXPECT_THAT(values[i], Each((2 * i) + 1));
      }
    }).join();
  });
}

TEST_P(TransferTest, RestartingASlotDropsItsEarlierResults) {
  RunConnected(GetParam(), 3, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    std::vector<std::vector<float>> attempts = {
        std::vector<float>(10, 1), std::vector<float>(9000, 2), std::vector<float>(500, 3)};
    for (std::vector<float>& values : attempts) {
      ASSERT_OK(member.Start(*slot, {.dtype = DType::kFloat32, .count = std::ssize(values)},
                             {Whole(values)}));
    }
    ASSERT_OK(member.Finish(*slot, {Whole(attempts[2])}));
    EXPECT_THAT(attempts[2], Each(9));
  });
}

TEST_P(TransferTest, ASlotDestroyedInFlightStillServesItsPeers) {
  RunConnected(GetParam(), 2, [](Member& member) {
    std::vector<float> values(5000, 1);
    std::unique_ptr<Slot> slot = member.transport->NewSlot();
    if (member.index == 1) member.Barrier();
    ASSERT_OK(member.Start(*slot, {.dtype = DType::kFloat32, .count = 5000}, {Whole(values)}));
    if (member.index == 0) {
      slot.reset();
      member.Barrier();
    } else {
      ASSERT_OK(member.Finish(*slot, {Whole(values)}));
      EXPECT_THAT(values, Each(2));
    }
    EXPECT_OK(member.SumIndices());
  });
}

TEST_P(TransferTest, TwoTransportsAreIndependent) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Transport> first = std::move(member.transport);
    ASSERT_OK(member.Connect());
    first->Abort(absl::AbortedError("only the first"));
    EXPECT_OK(member.SumIndices());
  });
}

TEST_P(TransferTest, ArrivalIsTimedWhereTheHostKnowsIt) {
  RunConnected(GetParam(), 2, [](Member& member) {
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    const Clock::time_point before = Clock::now();
    ASSERT_OK(member.Start(*slot, {.count = 8}, {}));
    EXPECT_EQ(slot->ArrivedAt(), std::nullopt);
    ASSERT_OK(member.SumIndices());
    const Clock::time_point after = Clock::now();
    ASSERT_OK(member.Finish(*slot, {}));
    if (member.options.kind == Kind::kNccl) {
      EXPECT_EQ(slot->ArrivedAt(), std::nullopt);
    } else {
      EXPECT_GE(slot->ArrivedAt(), before);
      EXPECT_LE(slot->ArrivedAt(), after);
    }
  });
}

TEST(CpuTransferTest, CountsAboveTwoToThe31) {
  RunConnected(kGloo, 2, [](Member& member) {
    constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 64;
    std::vector<std::uint8_t> tail(32, member.index + 1);
    const Segment at_end = {tail.data(), kCount - 32, 32};
    const std::unique_ptr<Slot> slot = member.transport->NewSlot();
    ASSERT_OK(member.Start(*slot, {.kind = Transfer::Kind::kBroadcast, .count = kCount},
                           std::vector(member.index == 0 ? 1 : 0, at_end)));
    ASSERT_OK(member.Finish(*slot, {at_end}));
    EXPECT_THAT(tail, Each(1));
  });
}

}  // namespace
}  // namespace gradsync::internal
