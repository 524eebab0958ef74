#include "tests/client/transport/harness/test_tensor.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "client/transport/support/scaling.h"

namespace gradsync::internal {
namespace {

std::int64_t CountOf(const Shape& shape) {
  return std::accumulate(shape.sizes.begin(), shape.sizes.end(), std::int64_t{1},
                         std::multiplies<>());
}

template <typename T>
void Store(T value, std::byte* to) {
  std::memcpy(to, &value, sizeof(value));
}

template <typename T>
void StoreNarrowed(double value, std::byte* to) {
  T narrow;
  Narrow(static_cast<float>(value), narrow);
  Store(narrow, to);
}

}  // namespace

std::vector<Shape> AwkwardShapes() {
  Shape deepest;
  for (int dim = 0; dim < Layout::kMaxDims - 1; ++dim) {  // Leaves room for an element's bytes.
    deepest.sizes.push_back(2);
    deepest.strides.push_back(std::int64_t{1} << dim);
  }
  return {{{96}, {1}},   {{}, {}},          {{4, 0}, {1, 1}},
          {{7}, {1}, 1}, {{301}, {1}, 3},   {{13, 17}, {1, 13}},
          {{50}, {-1}},  {{33}, {3}, 1},    {{2, 3, 4, 5}, {60, 1, 15, 3}},
          deepest,       {{5, 9}, {-11, 1}}};
}

void StoreScalar(DType dtype, double value, std::byte* to) {
  switch (ScalarTypeOf(dtype)) {
    case DType::kFloat16:
      return StoreNarrowed<Float16>(value, to);
    case DType::kBFloat16:
      return StoreNarrowed<BFloat16>(value, to);
    case DType::kFloat32:
      return Store(static_cast<float>(value), to);
    case DType::kFloat64:
      return Store(value, to);
    default:  // The low bytes come first on every machine that we support.
      const auto integer = static_cast<std::int64_t>(value);
      std::memcpy(to, &integer, SizeOf(dtype));
  }
}

TestTensors::TestTensors(DType dtype, std::vector<Shape> shapes)
    : dtype_(dtype), shapes_(std::move(shapes)) {
  std::int64_t end = 0;
  for (const Shape& shape : shapes_) {
    std::vector<std::int64_t> relative(CountOf(shape));
    std::int64_t lowest = 0;
    std::int64_t highest = 0;
    for (std::int64_t i = 0; i < std::ssize(relative); ++i) {
      std::int64_t rest = i;
      for (std::size_t dim = shape.sizes.size(); dim-- > 0; rest /= shape.sizes[dim]) {
        relative[i] += rest % shape.sizes[dim] * shape.strides[dim];
      }
      lowest = std::min(lowest, relative[i]);
      highest = std::max(highest, relative[i]);
    }
    origins_.push_back(end + shape.padding - lowest);
    for (const std::int64_t position : relative) positions_.push_back(origins_.back() + position);
    end = (origins_.back() + highest + 16) / 16 * 16;
  }
  storage.assign(end * SizeOf(dtype_), std::byte{0x5a});
}

void TestTensors::Fill(const std::function<double(std::int64_t)>& value) {
  const int parts = ScalarsPerElement(dtype_);
  const int scalar_bytes = SizeOf(dtype_) / parts;
  for (std::int64_t i = 0; i < count() * parts; ++i) {
    const std::int64_t position = (positions_[i / parts] * parts) + (i % parts);
    StoreScalar(dtype_, value(i), &storage[position * scalar_bytes]);
  }
}

std::vector<Segment> TestTensors::SegmentsIn(std::byte* copy) const {
  std::vector<Segment> segments;
  std::int64_t offset = 0;
  for (std::size_t i = 0; i < shapes_.size(); ++i) {
    segments.push_back({copy + (origins_[i] * SizeOf(dtype_)), offset, CountOf(shapes_[i]),
                        MakeLayout(shapes_[i].sizes, shapes_[i].strides).value()});
    offset += segments.back().count;
  }
  return segments;
}

std::vector<Segment> TestTensors::ByteSegments() {
  const int bytes = SizeOf(dtype_);
  std::vector<Segment> segments = Segments();
  for (std::size_t i = 0; i < shapes_.size(); ++i) {
    Shape shape = shapes_[i];
    for (std::int64_t& stride : shape.strides) stride *= bytes;
    shape.sizes.push_back(bytes);
    shape.strides.push_back(1);
    segments[i].offset *= bytes;
    segments[i].count *= bytes;
    segments[i].layout = MakeLayout(shape.sizes, shape.strides).value();
  }
  return segments;
}

std::vector<std::byte> TestTensors::Flat() const {
  const int bytes = SizeOf(dtype_);
  std::vector<std::byte> flat(count() * bytes);
  for (std::int64_t i = 0; i < count(); ++i) {
    std::memcpy(&flat[i * bytes], &storage[positions_[i] * bytes], bytes);
  }
  return flat;
}

}  // namespace gradsync::internal
