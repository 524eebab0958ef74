// Ownership of objects that a forked child must not destroy.
#ifndef GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_
#define GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_

#include <unistd.h>

#include <memory>

namespace gradsync::internal {

// Takes ownership of `object`, but leaks it if the last reference is dropped in a forked child. A
// child has none of the object's threads, and may have inherited its mutexes while they were
// locked, so the destructor could hang.
template <typename T>
std::shared_ptr<T> OwnedByThisProcess(T* object) {
  return {object, [owner = getpid()](const T* owned) {
            if (getpid() == owner) delete owned;
          }};
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_
