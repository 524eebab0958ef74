// A mapping of the memory that the members on one host share, which also tells whether those
// members are still alive.
//
// The memory has no name in any file system, so nothing is left of it once the members have ended,
// however they end.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_
#define GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_

#include <cstddef>
#include <memory>
#include <utility>

#include "absl/status/statusor.h"

namespace gradsync::internal {

// Returns an UNAVAILABLE status for the system call `call`, which has just failed and set errno.
absl::Status ErrorFromErrno(const char* call);

// Owns a file descriptor, and closes it on destruction. A negative value means none.
class FileDescriptor {
 public:
  explicit FileDescriptor(int descriptor = -1) : descriptor_(descriptor) {}
  FileDescriptor(FileDescriptor&& other) noexcept
      : descriptor_(std::exchange(other.descriptor_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~FileDescriptor();

  [[nodiscard]] int get() const { return descriptor_; }

 private:
  int descriptor_;
};

// One member's mapping of the shared memory. The memory starts as zeros. A forked child does not
// inherit the mapping.
class Region {
 public:
  // Maps `bytes` of the file `memory`. `presence` is an empty file that all members of the host
  // have open. While a member's Region lives, it holds a lock on the byte of that file whose offset
  // is its `local_index`.
  static absl::StatusOr<std::unique_ptr<Region>> Map(const FileDescriptor& memory,
                                                     std::size_t bytes, FileDescriptor presence,
                                                     int local_index);
  ~Region();

  [[nodiscard]] std::byte* data() const { return data_; }

  // Returns false once the member at `local_index` has destroyed its Region, or its process has
  // ended.
  [[nodiscard]] bool IsPresent(int local_index) const;

 private:
  Region(std::byte* data, std::size_t bytes, FileDescriptor presence)
      : data_(data), bytes_(bytes), presence_(std::move(presence)) {}

  std::byte* const data_;
  const std::size_t bytes_;
  const FileDescriptor presence_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SHM_REGION_H_
