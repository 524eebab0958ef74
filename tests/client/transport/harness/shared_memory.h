// Memory through which a test's forked members communicate.
#ifndef GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_SHARED_MEMORY_H_
#define GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_SHARED_MEMORY_H_

#include <sys/mman.h>

#include <cstdlib>

namespace gradsync::internal {

// A zeroed `T` that forked children share. Only the pages that are touched take memory.
template <typename T>
class SharedMemory {
 public:
  SharedMemory()
      : memory_(mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE,
                     MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
    if (memory_ == MAP_FAILED) std::abort();
  }
  ~SharedMemory() { munmap(memory_, sizeof(T)); }

  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  T& operator*() const { return *static_cast<T*>(memory_); }
  T* operator->() const { return static_cast<T*>(memory_); }

 private:
  void* memory_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_TESTS_CLIENT_TRANSPORT_HARNESS_SHARED_MEMORY_H_
