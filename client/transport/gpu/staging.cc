#include "client/transport/gpu/staging.h"

#include <algorithm>
#include <utility>

#include "client/transport/gpu/kernel_table.h"
#include "client/transport/support/flat_array.h"
#include "common/status_macros.h"

namespace gradsync::internal {

Staging::Staging(std::shared_ptr<Device> device, MemoryKind kind, int member, int size)
    : device_(std::move(device)), member_(member), size_(size), own_{.kind = kind} {}

Staging::Staging(std::shared_ptr<Device> device, int member, int size, Allocator allocate)
    : device_(std::move(device)), member_(member), size_(size), allocate_(std::move(allocate)) {}

Staging::~Staging() {
  if (last_use_ == nullptr) return;
  const auto release = [&] {
    for (Borrowed* borrowed : {&borrowed_, &pack_table_.allocated, &unpack_table_.allocated}) {
      GRADSYNC_RETURN_IF_ERROR(GiveBack(*borrowed));
    }
    GRADSYNC_RETURN_IF_ERROR(BeginUse(device_->pack_stream()));
    for (GpuBuffer* buffer : {&own_, &pack_table_.buffer, &unpack_table_.buffer}) {
      GRADSYNC_RETURN_IF_ERROR(device_->Release(*buffer, device_->pack_stream()));
    }
    return device_->cuda().DestroyEvent(last_use_);
  };
  device_->Use(release).IgnoreError();
}

absl::Status Staging::BorrowOn(FlatMemory memory, Stream stream) {
  return device_->Use([&] {
    GRADSYNC_RETURN_IF_ERROR(GiveBack(borrowed_));
    if (memory.data == nullptr) return absl::OkStatus();
    borrowed_ = {std::move(memory), stream};
    // Work that is queued on `stream`, such as the zeroing of the memory, counts as its first use.
    return RunAsOneUse(stream, [] { return absl::OkStatus(); });
  });
}

absl::Status Staging::GiveBack(Borrowed& borrowed) {
  if (borrowed.memory.data != nullptr) GRADSYNC_RETURN_IF_ERROR(BeginUse(borrowed.stream));
  borrowed = {};
  return absl::OkStatus();
}

absl::Status Staging::PackOn(Stream stream, const Transfer& transfer,
                             std::span<const Segment> sources, double scale,
                             std::span<const Stream> producers) {
  dtype_ = transfer.dtype;
  mark_ = transfer.mark;
  narrowed_ = transfer.narrowed;
  return device_->Use([&] {
    GRADSYNC_RETURN_IF_ERROR(device_->AwaitProducers(stream, producers));
    return RunAsOneUse(stream, [&] {
      flat_ = borrowed_.memory.data.get();
      if (const std::int64_t bytes = ResultBytes(transfer, size_); bytes > borrowed_.memory.bytes) {
        GRADSYNC_RETURN_IF_ERROR(device_->Reserve(own_, bytes, stream));
        flat_ = own_.data;
      }
      return Copy(CopyDirection::kPack, sources, scale,
                  flat_ + ContributionOffset(transfer, member_), stream);
    });
  });
}

absl::Status Staging::Unpack(std::span<const Segment> destinations, double scale, Stream consumer) {
  return device_->Use([&] {
    GRADSYNC_RETURN_IF_ERROR(device_->RefuseCapture(consumer));
    return RunAsOneUse(consumer, [&] {
      return Copy(CopyDirection::kUnpack, destinations, scale, flat_, consumer);
    });
  });
}

absl::Status Staging::BeginUse(Stream stream) {
  return device_->cuda().StreamWaitEvent(stream, last_use_);
}

absl::Status Staging::EndUse(Stream stream) {
  return device_->cuda().RecordEvent(last_use_, stream);
}

absl::StatusOr<bool> Staging::IsIdle() const { return device_->cuda().IsComplete(last_use_); }

absl::Status Staging::RunAsOneUse(Stream stream, absl::FunctionRef<absl::Status()> work) {
  if (last_use_ == nullptr) {
    GRADSYNC_ASSIGN_OR_RETURN(last_use_, device_->cuda().CreateEvent());
  } else {
    GRADSYNC_RETURN_IF_ERROR(BeginUse(stream));
  }
  absl::Status status = work();
  // Record the use even after a failure, because `work` may have queued something before it failed.
  status.Update(EndUse(stream));
  return status;
}

// Copies `words` to the GPU, unless `table` already holds them. They travel as kernel arguments
// instead of by cudaMemcpyAsync: a copy from pageable memory may block, and a pinned source would
// have to be kept alive until the copy had run.
absl::StatusOr<std::byte*> Staging::Upload(std::vector<std::int64_t> words, Table& table,
                                           Stream stream) {
  std::span<const std::int64_t> rest = words;
  const std::int64_t bytes = std::ssize(std::as_bytes(rest));
  if (!allocate_) {
    GRADSYNC_RETURN_IF_ERROR(device_->Reserve(table.buffer, bytes, stream));
  } else if (bytes > table.allocated.memory.bytes) {
    GRADSYNC_RETURN_IF_ERROR(GiveBack(table.allocated));
    GRADSYNC_ASSIGN_OR_RETURN(table.allocated.memory, allocate_(bytes));
    table.allocated.stream = stream;
  }
  std::byte* const copy = allocate_ ? table.allocated.memory.data.get() : table.buffer.data;
  if (words == table.words) return copy;
  for (auto* to = reinterpret_cast<std::int64_t*>(copy); !rest.empty();) {
    const std::size_t count = std::min<std::size_t>(rest.size(), CudaApi::kMaxWordsPerWrite);
    GRADSYNC_RETURN_IF_ERROR(device_->cuda().LaunchWrite(rest.first(count), to, stream));
    rest = rest.subspan(count);
    to += count;
  }
  table.words = std::move(words);
  return copy;
}

absl::Status Staging::Copy(CopyDirection direction, std::span<const Segment> segments, double scale,
                           std::byte* flat, Stream stream) {
  KernelTable built = KernelTable::Build(direction, dtype_, segments);
  if (built.tiles == 0) return absl::OkStatus();
  Table& table = direction == CopyDirection::kPack ? pack_table_ : unpack_table_;
  GRADSYNC_ASSIGN_OR_RETURN(const std::byte* copy, Upload(std::move(built.words), table, stream));
  KernelArguments arguments = built.Arguments(copy, flat);
  if (direction == CopyDirection::kPack) arguments.mark = mark_;
  return device_->cuda().LaunchCopy({direction, dtype_, scale, built.tiles, arguments, narrowed_},
                                    stream);
}

}  // namespace gradsync::internal
