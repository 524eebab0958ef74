#include "client/transport/shm/region.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/strings/str_cat.h"

namespace gradsync::internal {
namespace {

struct flock PresenceLock(int local_index) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = local_index, .l_len = 1};
}

}  // namespace

absl::Status ErrorFromErrno(const char* call) {
  return absl::UnavailableError(absl::StrCat(call, ": ", std::generic_category().message(errno)));
}

FileDescriptor::~FileDescriptor() {
  if (descriptor_ >= 0) close(descriptor_);
}

// Presence is shown by a POSIX record lock, because such a lock ends when its process does, and a
// forked child does not inherit it.
absl::StatusOr<std::unique_ptr<Region>> Region::Map(const FileDescriptor& memory, std::size_t bytes,
                                                    FileDescriptor presence, int local_index) {
  struct flock lock = PresenceLock(local_index);
  if (fcntl(presence.get(), F_SETLK, &lock) != 0) return ErrorFromErrno("fcntl");
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, memory.get(), 0);
  if (data == MAP_FAILED) return ErrorFromErrno("mmap");
  madvise(data, bytes, MADV_DONTFORK);
  return std::unique_ptr<Region>(
      new Region(static_cast<std::byte*>(data), bytes, std::move(presence)));
}

Region::~Region() { munmap(data_, bytes_); }

bool Region::IsPresent(int local_index) const {
  // Unlike F_GETLK, F_OFD_GETLK also sees a lock that another member in this same process holds.
  struct flock lock = PresenceLock(local_index);
  return fcntl(presence_.get(), F_OFD_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

}  // namespace gradsync::internal
