// A move-only owner of a file descriptor, which it closes when it is destroyed.
#ifndef GRADSYNC_COMMON_DESCRIPTOR_H_
#define GRADSYNC_COMMON_DESCRIPTOR_H_

#include <unistd.h>

#include <utility>

namespace gradsync {

class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int descriptor) : descriptor_(descriptor) {}
  Descriptor(Descriptor&& other) noexcept : descriptor_(other.release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~Descriptor() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  explicit operator bool() const { return descriptor_ >= 0; }
  int get() const { return descriptor_; }
  int release() { return std::exchange(descriptor_, -1); }

 private:
  int descriptor_ = -1;
};

}  // namespace gradsync

#endif  // GRADSYNC_COMMON_DESCRIPTOR_H_
