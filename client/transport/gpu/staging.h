// The flat array of a slot whose tensors are on a GPU, and the kernel launches that pack and unpack
// it.
#ifndef GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_
#define GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <functional>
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

// All GPU work on the flat array runs in the order in which it was queued, whichever streams it is
// on: each use first waits for one event, and afterwards records that event again. So the array can
// grow, or be destroyed, without the host waiting for the GPU.
//
// Calls come from one thread at a time.
class Staging {
 public:
  // Allocates zeroed memory from a framework, for the stream on which work is about to be queued.
  using Allocator = std::function<absl::StatusOr<FlatMemory>(std::int64_t bytes)>;

  // Takes its memory from CUDA.
  Staging(std::shared_ptr<Device> device, MemoryKind kind, int member, int size);
  // Takes no memory from CUDA. The kernels' tables come from `allocate`, and the caller must lend a
  // long enough flat array with BorrowOn().
  Staging(std::shared_ptr<Device> device, int member, int size, Allocator allocate);
  ~Staging();

  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;

  // See Slot::Borrow().
  void Borrow(FlatMemory memory) { borrowed_ = {std::move(memory), device_->pack_stream()}; }
  // Replaces the borrowed array, at any time, by one that a framework has allocated for `stream`.
  absl::Status BorrowOn(FlatMemory memory, Stream stream);
  [[nodiscard]] const std::byte* borrowed() const { return borrowed_.memory.data.get(); }

  // Each queues one kernel, which does the copy that Transport::Start() or Finish() describes.
  // Pack() uses the device's pack stream.
  absl::Status Pack(const Transfer& transfer, std::span<const Segment> sources, double scale,
                    std::span<const Stream> producers) {
    return PackOn(device_->pack_stream(), transfer, sources, scale, producers);
  }
  absl::Status PackOn(Stream stream, const Transfer& transfer, std::span<const Segment> sources,
                      double scale, std::span<const Stream> producers);
  absl::Status Unpack(std::span<const Segment> destinations, double scale, Stream consumer);

  // The remaining methods require that Pack() has been called, and that the GPU is the thread's
  // current device.

  [[nodiscard]] std::byte* flat() const { return flat_; }

  // Bracket other work on the flat array, such as a collective. Work that is queued on `stream`
  // between the two calls runs after all earlier uses, and before all later ones.
  absl::Status BeginUse(Stream stream);
  absl::Status EndUse(Stream stream);

  // Returns whether the GPU has completed every use so far.
  absl::StatusOr<bool> IsIdle() const;

 private:
  // A framework's memory. Once it is given back, the framework may at once reuse it on `stream`.
  struct Borrowed {
    FlatMemory memory;
    Stream stream = nullptr;
  };

  // The GPU's copy of a KernelTable, and the words that the copy holds. A bucket's table is usually
  // the same in every step, and is then not uploaded again.
  struct Table {
    GpuBuffer buffer;  // Unused if there is an allocator.
    Borrowed allocated;
    std::vector<std::int64_t> words;
  };

  // Runs `work`, which queues kernels on `stream`, as one use of the flat array.
  absl::Status RunAsOneUse(Stream stream, absl::FunctionRef<absl::Status()> work);
  // Empties `borrowed`, after making its stream wait for every use so far.
  absl::Status GiveBack(Borrowed& borrowed);
  // Returns the GPU's copy of `words`.
  absl::StatusOr<std::byte*> Upload(std::vector<std::int64_t> words, Table& table, Stream stream);
  absl::Status Copy(CopyDirection direction, std::span<const Segment> segments, double scale,
                    std::byte* flat, Stream stream);

  const std::shared_ptr<Device> device_;
  const int member_;
  const int size_;
  const Allocator allocate_;
  DType dtype_ = DType::kUInt8;
  std::uint32_t mark_ = 0;
  bool narrowed_ = false;
  CudaEvent last_use_ = nullptr;
  std::byte* flat_ = nullptr;  // Points into `borrowed_` or `own_`.
  Borrowed borrowed_;
  GpuBuffer own_;
  Table pack_table_;
  Table unpack_table_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_GPU_STAGING_H_
