#include "tests/client/transport/gpu/kernel_bandwidth.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/transport/gpu/staging.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

// The data is far larger than a GPU's cache, and is in about as many tensors as a few buckets have.
constexpr std::int64_t kTensors = 64;
constexpr std::int64_t kTensorElements = 1 << 20;
constexpr std::int64_t kElements = kTensors * kTensorElements;
constexpr std::int64_t kBytes = kElements * sizeof(float);
constexpr int kRounds = 15;
constexpr int kCopiesPerTurn = 10;

absl::Status Check(cudaError_t error) {
  return error == cudaSuccess ? absl::OkStatus() : absl::InternalError(cudaGetErrorString(error));
}

struct Contestant {
  std::string name;
  std::int64_t bytes_moved;
  std::function<absl::Status()> queue;
  std::vector<float> milliseconds;
};

absl::Status TakeTurn(CudaApi& cuda, Stream stream, Contestant& contestant) {
  GRADSYNC_ASSIGN_OR_RETURN(CudaEvent start, cuda.CreateTimedEvent());
  GRADSYNC_ASSIGN_OR_RETURN(CudaEvent end, cuda.CreateTimedEvent());
  GRADSYNC_RETURN_IF_ERROR(contestant.queue());  // Keeps the GPU busy while the rest is queued.
  GRADSYNC_RETURN_IF_ERROR(cuda.RecordEvent(start, stream));
  for (int copy = 0; copy < kCopiesPerTurn; ++copy) GRADSYNC_RETURN_IF_ERROR(contestant.queue());
  GRADSYNC_RETURN_IF_ERROR(cuda.RecordEvent(end, stream));
  GRADSYNC_RETURN_IF_ERROR(Check(cudaDeviceSynchronize()));
  GRADSYNC_ASSIGN_OR_RETURN(const float taken, cuda.MillisecondsBetween(start, end));
  contestant.milliseconds.push_back(taken / kCopiesPerTurn);
  GRADSYNC_RETURN_IF_ERROR(cuda.DestroyEvent(start));
  return cuda.DestroyEvent(end);
}

}  // namespace

absl::StatusOr<std::string> MeasureBandwidth(CudaApi& cuda) {
  GRADSYNC_ASSIGN_OR_RETURN(const std::shared_ptr<Device> device, Device::Open(cuda, 0));
  GRADSYNC_RETURN_IF_ERROR(device->AdoptThread());
  Stream stream = device->pack_stream();
  auto* const native = static_cast<cudaStream_t>(stream);
  GRADSYNC_ASSIGN_OR_RETURN(void* const memory, cuda.MallocAsync(2 * kBytes, stream));
  GRADSYNC_RETURN_IF_ERROR(Check(cudaMemsetAsync(memory, 0x3c, kBytes, native)));
  auto* const values = static_cast<float*>(memory);
  std::vector<Segment> tensors;
  for (std::int64_t offset = 0; offset < kElements; offset += kTensorElements) {
    tensors.push_back({values + offset, offset, kTensorElements});
  }

  Staging wide(device, MemoryKind::kDevice, 0, 1);
  Staging narrow(device, MemoryKind::kDevice, 0, 1);
  const Transfer as_is = {.dtype = DType::kFloat32, .count = kElements, .mark = 1};
  const Transfer narrowed = {
      .dtype = DType::kBFloat16, .count = kElements, .mark = 1, .narrowed = true};
  const auto copy = [&] {
    return Check(
        cudaMemcpyAsync(values + kElements, values, kBytes, cudaMemcpyDeviceToDevice, native));
  };
  std::vector<Contestant> contestants = {
      {"copy", 2 * kBytes, copy},
      {"pack", 2 * kBytes, [&] { return wide.Pack(as_is, tensors, 0.5, {}); }},
      {"unpack", 2 * kBytes, [&] { return wide.Unpack(tensors, 2, stream); }},
      {"pack as bfloat16", 3 * kBytes / 2, [&] { return narrow.Pack(narrowed, tensors, 0.5, {}); }},
      {"unpack from bfloat16", 3 * kBytes / 2, [&] { return narrow.Unpack(tensors, 2, stream); }}};
  for (int round = 0; round < kRounds; ++round) {
    for (Contestant& each : contestants) GRADSYNC_RETURN_IF_ERROR(TakeTurn(cuda, stream, each));
  }

  std::string json;
  for (Contestant& each : contestants) {
    std::ranges::sort(each.milliseconds);
    const double rate =
        static_cast<double>(each.bytes_moved) * 1e3 / each.milliseconds[kRounds / 2];
    absl::StrAppend(&json, json.empty() ? "{\"" : ", \"", each.name, "\": ", rate);
  }
  return json + "}";
}

}  // namespace gradsync::internal
