// A GPU slot's flat array, and the kernels that fill and empty it.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/gpu/device.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// All GPU work on this memory forms one chain, whatever streams it runs on: each use waits for one
// event, and records it again. So the memory can grow, or be destroyed, without the host waiting.
//
// Calls come from one thread at a time.
class Staging {
 public:
  Staging(std::shared_ptr<Device> device, MemoryKind kind, int member, int size);
  ~Staging();

  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // As in Slot.
  void Borrow(FlatMemory memory) { borrowed_ = std::move(memory); }

  // Queue the copies that Transport::Start() and Finish() describe, as one kernel each.
  absl::Status Pack(const Transfer& transfer, std::span<const Segment> sources, double scale,
                    std::span<const Stream> producers);
  absl::Status Unpack(std::span<const Segment> destinations, double scale, Stream consumer);

  // The rest need the device to be current, and an earlier Pack().

  [[nodiscard]] std::byte* flat() const { return flat_; }

  // Work queued on `stream` between these two is the next link of the chain.
  absl::Status BeginUse(Stream stream);
  absl::Status EndUse(Stream stream);

  // Whether the chain has run to its end.
  absl::StatusOr<bool> IsIdle() const;

  // Within a use: the next Unpack() writes NaN if the pinned `flag` is set when `stream` gets here.
  absl::Status SpoilIf(const int* flag, Stream stream);

 private:
  // The device's copy of a KernelTable. In steady state it stays the same from step to step.
  struct Table {
    GpuBuffer buffer;
    std::vector<std::int64_t> words;
  };

  absl::Status Chain(Stream stream, absl::FunctionRef<absl::Status()> work);
  absl::Status Upload(std::vector<std::int64_t> words, Table& table, Stream stream);
  absl::Status Copy(CopyDirection direction, std::span<const Segment> segments, double scale,
                    std::byte* flat, Stream stream);

  const std::shared_ptr<Device> device_;
  const int member_;
  const int size_;
  DType dtype_ = DType::kUInt8;
  std::uint32_t mark_ = 0;
  bool narrowed_ = false;
  CudaEvent last_use_ = nullptr;
  std::byte* flat_ = nullptr;  // In one of the next two.
  FlatMemory borrowed_;
  GpuBuffer own_;
  GpuBuffer spoiled_;
  Table pack_table_;
  Table unpack_table_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_
