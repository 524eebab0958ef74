// Tests of what a tensor's fingerprint depends on.
#include <cmath>
#include <cstdint>

#include "client/transport/host/fingerprint.h"
#include "gtest/gtest.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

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

}  // namespace
}  // namespace gradsync::internal
