// The parts that need no second process.
#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "client/base/fork_guard.h"
#include "client/transport/host/pack.h"
#include "client/transport/host/reduce.h"
#include "client/transport/layout.h"
#include "client/transport/support/scalar.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

using Dims = std::vector<std::int64_t>;
using testing::ElementsAre;
using testing::IsNan;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

TEST(LayoutTest, DenseAndEmptyTensorsAreContiguous) {
  EXPECT_EQ(MakeLayout({}, {})->dims, 0);
  EXPECT_EQ(MakeLayout(Dims{2, 1, 3}, Dims{3, 99, 1})->dims, 0);
  EXPECT_EQ(MakeLayout(Dims{2, 0, 3}, Dims{1, 7, 2})->dims, 0);
}

TEST(LayoutTest, MergesNeighboursAndKeepsTheirOrder) {
  const Layout channels_last = MakeLayout(Dims{2, 3, 4, 5}, Dims{60, 1, 15, 3}).value();
  ASSERT_EQ(channels_last.dims, 3);
  EXPECT_THAT(Dims(channels_last.sizes, channels_last.sizes + 3), ElementsAre(2, 3, 20));
  EXPECT_THAT(Dims(channels_last.strides, channels_last.strides + 3), ElementsAre(60, 1, 3));
}

TEST(LayoutTest, RefusesOnlyWhatStaysTooDeep) {
  EXPECT_EQ(MakeLayout(Dims(Layout::kMaxDims, 2), Dims(Layout::kMaxDims, 1))->dims, 12);
  EXPECT_EQ(MakeLayout(Dims(20, 2), Dims(20, 0))->dims, 1);
  EXPECT_TRUE(absl::IsUnimplemented(MakeLayout(Dims(13, 2), Dims(13, 1)).status()));
}

template <typename T>
int NarrowedBits(float value) {
  T result;
  Narrow(value, result);
  return result.bits;
}

// Checks every finite value against the format's definition, and both sides of every tie.
template <typename T>
void CheckFormat(int mantissa_bits) {
  const int infinity = 0x7fff >> mantissa_bits << mantissa_bits;
  const int bias = infinity >> mantissa_bits >> 1;
  const auto value_of = [&](int bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa =
        (bits & ((1 << mantissa_bits) - 1)) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  };
  for (int bits = 0; bits < infinity; ++bits) {
    const auto value = static_cast<float>(value_of(bits));
    const auto tie = static_cast<float>((value_of(bits) + value_of(bits + 1)) / 2);
    ASSERT_EQ(Widen(T{static_cast<std::uint16_t>(bits)}), value);
    ASSERT_EQ(NarrowedBits<T>(value), bits);
    ASSERT_EQ(NarrowedBits<T>(-value), bits | 0x8000);
    ASSERT_EQ(NarrowedBits<T>(std::nextafter(tie, 0.0F)), bits);
    ASSERT_EQ(NarrowedBits<T>(tie), bits + (bits % 2));
    ASSERT_EQ(NarrowedBits<T>(std::nextafter(tie, kInfinity)), bits + 1);
  }
  EXPECT_EQ(Widen(T{static_cast<std::uint16_t>(infinity)}), kInfinity);
  EXPECT_EQ(NarrowedBits<T>(-kInfinity), infinity | 0x8000);
  EXPECT_THAT(Widen(T{static_cast<std::uint16_t>(infinity + 1)}), IsNan());
  for (const std::uint32_t nan : {0x7f800001U, 0x7fffffffU, 0xffffffffU}) {
    EXPECT_GT(NarrowedBits<T>(std::bit_cast<float>(nan)) & 0x7fff, infinity);
  }
}

TEST(ScalarTest, Float16RoundsToNearestEven) { CheckFormat<Float16>(10); }
TEST(ScalarTest, BFloat16RoundsToNearestEven) { CheckFormat<BFloat16>(7); }

TEST(ScalarTest, TheScaleIsNotRoundedToTheNarrowType) {
  BFloat16 value;
  Narrow(5, value);
  // 5/3 is nearest to 213/128. With 1/3 in bfloat16 it would be 214/128.
  EXPECT_EQ(Widen(Multiply<BFloat16>(1.0 / 3)(value)), 213.0F / 128);
  EXPECT_EQ(Multiply<double>(1.0 / 3)(3), 1);
}

TEST(HostPackTest, MatchesElementwiseIndexingForEveryTypeAndLayout) {
  for (const DType dtype : kReducibleTypes) {
    SCOPED_TRACE(NameOf(dtype));
    const double scale = IsDifferentiable(dtype) ? 0.5 : 1;
    TestTensors source(dtype, AwkwardShapes());
    TestTensors expected = source;
    TestTensors destination = source;
    source.Fill([](std::int64_t i) { return i % 101; });
    expected.Fill([&](std::int64_t i) { return static_cast<double>(i % 101) * scale; });

    std::vector<std::byte> flat(source.count() * SizeOf(dtype));
    PackOnHost(dtype, source.Segments(), scale, flat.data());
    EXPECT_TRUE(flat == expected.Flat());
    UnpackOnHost(dtype, flat.data(), 1 / scale, destination.Segments());
    EXPECT_TRUE(destination.storage == source.storage);
  }
}

TEST(HostPackTest, ExpandsZeroStridesZeroesNullsAndLeavesGaps) {
  std::array<float, 2> values = {1, 2};
  const std::vector<Segment> sources = {
      {values.data(), 0, 4, MakeLayout(Dims{2, 2}, Dims{1, 0}).value()}, {nullptr, 5, 2}};
  std::vector<float> flat(8, 9);
  PackOnHost(DType::kFloat32, sources, 2, flat.data());
  EXPECT_THAT(flat, ElementsAre(2, 2, 4, 4, 9, 0, 0, 9));
}

TEST(HostReduceTest, IntegerSumsWrap) {
  std::int32_t sum = std::numeric_limits<std::int32_t>::max();
  const std::int32_t one = 1;
  ReduceOnHost(DType::kInt32, Reduction::kSum, &one, &sum, 1);
  EXPECT_EQ(sum, std::numeric_limits<std::int32_t>::min());
}

TEST(HostReduceTest, MinimumAndMaximumKeepNanFromEitherSide) {
  for (const Reduction reduction : {Reduction::kMin, Reduction::kMax}) {
    std::array<float, 2> result = {kNan, 1};
    const std::array<float, 2> operand = {1, kNan};
    ReduceOnHost(DType::kFloat32, reduction, operand.data(), result.data(), 2);
    EXPECT_THAT(result, ElementsAre(IsNan(), IsNan()));
  }
}

// A connection to ourselves over loopback.
class ForkGuardTest : public testing::Test {
 protected:
  void SetUp() override {
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    auto* const generic = reinterpret_cast<sockaddr*>(&address);
    socklen_t size = sizeof(address);
    ASSERT_EQ(bind(listener, generic, size), 0);
    ASSERT_EQ(listen(listener, 1), 0);
    ASSERT_EQ(getsockname(listener, generic, &size), 0);
    port_ = ntohs(address.sin_port);
    client_ = socket(AF_INET, SOCK_STREAM, 0);
    ASSERT_EQ(connect(client_, generic, size), 0);
    server_ = accept(listener, nullptr, nullptr);
    close(listener);
  }

  void TearDown() override {
    close(client_);
    close(server_);
  }

  [[nodiscard]] ForkGuard GuardClient() const {
    return ForkGuard([this](const auto&, const auto& peer) { return PortOf(peer) == port_; });
  }

  static bool IsSocket(int descriptor) {
    struct stat status = {};
    return fstat(descriptor, &status) == 0 && S_ISSOCK(status.st_mode);
  }

  static bool IsSocketInChild(int descriptor) {
    const pid_t child = fork();
    if (child == 0) _exit(IsSocket(descriptor) ? 0 : 1);
    int status = -1;
    waitpid(child, &status, 0);
    return status == 0;
  }

  int port_ = 0;
  int client_ = -1;
  int server_ = -1;
};

TEST_F(ForkGuardTest, HidesOnlyAcceptedSocketsAndOnlyWhileItLives) {
  {
    const ForkGuard guard = GuardClient();
    EXPECT_FALSE(IsSocketInChild(client_));
    EXPECT_TRUE(IsSocketInChild(server_));
    EXPECT_TRUE(IsSocket(client_));
    EXPECT_EQ(fcntl(client_, F_GETFD), FD_CLOEXEC);
    EXPECT_EQ(fcntl(server_, F_GETFD), 0);
  }
  EXPECT_TRUE(IsSocketInChild(client_));
}

TEST_F(ForkGuardTest, LeavesAReusedDescriptorAlone) {
  const ForkGuard guard = GuardClient();
  ASSERT_EQ(dup2(server_, client_), client_);
  EXPECT_TRUE(IsSocketInChild(client_));
}

TEST(PortOfTest, ReadsIpv6AndIgnoresOtherFamilies) {
  sockaddr_storage address = {};
  reinterpret_cast<sockaddr_in6&>(address).sin6_port = htons(8080);
  address.ss_family = AF_INET6;
  EXPECT_EQ(PortOf(address), 8080);
  address.ss_family = AF_UNIX;
  EXPECT_EQ(PortOf(address), 0);
}

}  // namespace
}  // namespace gradsync::internal
