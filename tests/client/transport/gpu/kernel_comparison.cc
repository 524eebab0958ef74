#include "tests/client/transport/gpu/kernel_comparison.h"

#include <cmath>
#include <cstring>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/transport/gpu/staging.h"
#include "client/transport/host/pack.h"
#include "client/transport/support/scaling.h"
#include "common/status_macros.h"
#include "tests/client/transport/harness/test_tensor.h"

namespace gradsync::internal {
namespace {

constexpr std::int64_t kArenaBytes = 1 << 20;

// Returns AwkwardShapes(), and adds tensors that span several tiles, and so many small tensors that
// their table needs several calls of LaunchWrite().
std::vector<Shape> Shapes(DType dtype) {
  const std::int64_t tile = kTileBytes / SizeOf(dtype);
  std::vector<Shape> shapes = {{{(2 * tile) + 1}, {1}},  // Aligned on both sides.
                               {{tile + 40}, {1}, 1},    // Misaligned alike.
                               {{tile + 3}, {1}, 2},     // Misaligned differently.
                               {{3, tile / 2}, {1, 3}},
                               {{tile + 1}, {1}}};  // Left out below.
  for (Shape& shape : AwkwardShapes()) shapes.push_back(std::move(shape));
  for (std::int64_t i = 0; i < 90; ++i) shapes.push_back({{i % 37}, {1}, i % 5});
  return shapes;
}

std::vector<Segment> WithOneNull(std::vector<Segment> segments) {
  segments[4].data = nullptr;
  return segments;
}

// A GPU's arithmetic gives NaNs other payload bits than a CPU's, so those must not be compared.
bool BothNan(DType dtype, double scale, const std::byte* a, const std::byte* b) {
  bool both = false;
  VisitScaling(dtype, scale, [&]<typename Scaling>(Scaling) {
    using T = typename Scaling::Scalar;
    if constexpr (std::is_same_v<Scaling, Multiply<T>>) {
      both = std::isnan(Widen(*reinterpret_cast<const T*>(a))) &&
             std::isnan(Widen(*reinterpret_cast<const T*>(b)));
    }
  });
  return both;
}

absl::Status Compare(const char* what, DType dtype, double scale,
                     const std::vector<std::byte>& expected, const std::byte* actual) {
  if (std::memcmp(expected.data(), actual, expected.size()) == 0) return absl::OkStatus();
  const std::size_t bytes = SizeOf(ScalarTypeOf(dtype));
  for (std::size_t at = 0; at < expected.size(); at += bytes) {
    if (std::memcmp(&expected[at], actual + at, bytes) == 0) continue;
    if (BothNan(dtype, scale, &expected[at], actual + at)) continue;
    return absl::DataLossError(
        absl::StrFormat("%s %s with scale %g differs from the host's at byte %d", what,
                        std::string(NameOf(dtype)), scale, at));
  }
  return absl::OkStatus();
}

// The tensors are in pinned memory, so that the host can read them without trusting a kernel.
class Comparison {
 public:
  Comparison(std::shared_ptr<Device> device, MemoryKind kind, std::byte* arena)
      : device_(std::move(device)), kind_(kind), arena_(arena), staging_(device_, kind, 0, 1) {}

  absl::Status Run(DType dtype, double scale, bool narrowed = false) {
    const DType own = narrowed ? DType::kFloat32 : dtype;
    TestTensors tensors(own, Shapes(dtype));
    for (std::byte& byte : tensors.storage) byte = static_cast<std::byte>(random_() >> 8);
    std::memcpy(arena_, tensors.storage.data(), tensors.storage.size());
    const std::vector<Segment> on_host = WithOneNull(tensors.Segments());
    const std::vector<Segment> on_gpu = WithOneNull(tensors.SegmentsIn(arena_));

    std::vector<std::byte> flat(tensors.count() * SizeOf(dtype));
    PackOnHost(dtype, on_host, scale, flat.data(), 0, {.narrowed = narrowed});
    GRADSYNC_RETURN_IF_ERROR(staging_.Pack(
        {.dtype = dtype, .count = tensors.count(), .narrowed = narrowed}, on_gpu, scale, {}));
    GRADSYNC_RETURN_IF_ERROR(AwaitIdle());
    if (kind_ == MemoryKind::kPinned) {
      GRADSYNC_RETURN_IF_ERROR(Compare("packing", dtype, scale, flat, staging_.flat()));
    }

    std::memset(tensors.storage.data(), 0x5a, tensors.storage.size());
    std::memset(arena_, 0x5a, tensors.storage.size());
    UnpackOnHost(dtype, flat.data(), scale, on_host, {.narrowed = narrowed});
    GRADSYNC_RETURN_IF_ERROR(staging_.Unpack(on_gpu, scale, nullptr));
    GRADSYNC_RETURN_IF_ERROR(AwaitIdle());
    return Compare("unpacking", own, scale, tensors.storage, arena_);
  }

  // Checks the non-finite flags. Puts one NaN or infinity in each of several tensors: at the end of
  // a tile, within a vector, or after the last whole vector.
  absl::Status RunNonFiniteFlags(DType dtype, double scale, std::uint32_t* flags) {
    TestTensors tensors(dtype, Shapes(dtype));
    std::vector<Segment> sources = tensors.SegmentsIn(arena_);
    std::map<std::int64_t, double> bad;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      flags[i] = i == 3 ? 5 : 0;
      sources[i].non_finite_flag = &flags[i];
      if (i % 3 == 1 || sources[i].count == 0) continue;
      const std::int64_t element =
          sources[i].offset + (i % 2 == 0 ? sources[i].count - 1 : sources[i].count / 2);
      bad[element * ScalarsPerElement(dtype)] = i % 4 == 0 ? std::nan("") : -HUGE_VAL;
    }
    tensors.Fill([&](std::int64_t i) { return bad.contains(i) ? bad[i] : 60000; });
    std::memcpy(arena_, tensors.storage.data(), tensors.storage.size());
    GRADSYNC_RETURN_IF_ERROR(
        staging_.Pack({.dtype = dtype, .count = tensors.count(), .mark = 7}, sources, scale, {}));
    GRADSYNC_RETURN_IF_ERROR(AwaitIdle());
    for (std::size_t i = 0; i < sources.size(); ++i) {
      const std::uint32_t expected = i % 3 == 1 || sources[i].count == 0 ? 0 : 7;
      if (flags[i] == (i == 3 ? 5 : expected)) continue;
      return absl::DataLossError(absl::StrFormat("packing %s left %d in the flag of tensor %d",
                                                 std::string(NameOf(dtype)), flags[i], i));
    }
    return absl::OkStatus();
  }

 private:
  absl::Status AwaitIdle() {
    while (true) {
      GRADSYNC_ASSIGN_OR_RETURN(const bool idle, staging_.IsIdle());
      if (idle) return absl::OkStatus();
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }

  std::shared_ptr<Device> device_;
  MemoryKind kind_;
  std::byte* arena_;
  Staging staging_;
  std::minstd_rand random_;
};

}  // namespace

absl::StatusOr<int> CompareKernelsWithHost(CudaApi& cuda, int ordinal) {
  GRADSYNC_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, Device::Open(cuda, ordinal));
  GRADSYNC_RETURN_IF_ERROR(device->AdoptThread());
  GRADSYNC_ASSIGN_OR_RETURN(void* const arena, cuda.MallocPinned(kArenaBytes));
  GRADSYNC_ASSIGN_OR_RETURN(void* const flags, cuda.MallocPinned(kArenaBytes));
  int cases = 0;
  for (const MemoryKind kind : {MemoryKind::kPinned, MemoryKind::kDevice}) {
    Comparison comparison(device, kind, static_cast<std::byte*>(arena));
    for (const DType dtype : kReducibleTypes) {
      for (const double scale : {1.0, 1.0 / 3, 3.0}) {
        if (scale != 1 && !IsDifferentiable(dtype)) continue;
        GRADSYNC_RETURN_IF_ERROR(comparison.Run(dtype, scale));
        ++cases;
        if (scale > 1 || !IsDifferentiable(dtype) || kind == MemoryKind::kPinned) continue;
        GRADSYNC_RETURN_IF_ERROR(
            comparison.RunNonFiniteFlags(dtype, scale, static_cast<std::uint32_t*>(flags)));
        ++cases;
      }
    }
    for (const DType wire_dtype : {DType::kFloat16, DType::kBFloat16}) {
      GRADSYNC_RETURN_IF_ERROR(comparison.Run(wire_dtype, 1.0 / 3, /*narrowed=*/true));
      ++cases;
    }
  }
  return cases;
}

}  // namespace gradsync::internal
