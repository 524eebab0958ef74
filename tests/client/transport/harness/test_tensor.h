// Strided tensors for tests. They are indexed in the slow and obvious way, so that they can serve
// as a reference for the packing code.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_TEST_TENSOR_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_TEST_TENSOR_H_

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

inline constexpr std::array kReducibleTypes = {
    DType::kFloat16,   DType::kBFloat16,  DType::kFloat32,    DType::kFloat64,
    DType::kComplex32, DType::kComplex64, DType::kComplex128, DType::kUInt8,
    DType::kInt8,      DType::kInt32,     DType::kInt64};

struct Shape {
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  std::int64_t padding = 0;  // Elements before the tensor, which misalign it.
};

// Returns shapes that are empty, 0-dim, misaligned, transposed, reversed, with holes, and with the
// most dimensions that a Layout allows.
std::vector<Shape> AwkwardShapes();

// Writes a scalar of `dtype`, or one part of a complex one.
void StoreScalar(DType dtype, double value, std::byte* to);

// Several tensors that share one storage, and that lie end to end in a transfer's flat array.
class TestTensors {
 public:
  TestTensors(DType dtype, std::vector<Shape> shapes);

  [[nodiscard]] std::int64_t count() const { return std::ssize(positions_); }

  // Sets each scalar to `value` of its index in the flat array. The storage between the scalars
  // keeps a filler.
  void Fill(const std::function<double(std::int64_t)>& value);

  // Returns the tensors' segments, which point into `storage` or into a `copy` of it.
  [[nodiscard]] std::vector<Segment> Segments() { return SegmentsIn(storage.data()); }
  [[nodiscard]] std::vector<Segment> SegmentsIn(std::byte* copy) const;

  // The same tensors as bytes, with an element's bytes as the innermost dimension.
  [[nodiscard]] std::vector<Segment> ByteSegments();

  // Returns the elements in the order of the flat array.
  [[nodiscard]] std::vector<std::byte> Flat() const;

  std::vector<std::byte> storage;

 private:
  DType dtype_;
  std::vector<Shape> shapes_;
  std::vector<std::int64_t> origins_;    // By tensor, in elements of the storage.
  std::vector<std::int64_t> positions_;  // By element of the flat array, likewise.
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_TEST_TENSOR_H_
