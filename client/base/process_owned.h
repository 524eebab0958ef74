#ifndef GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_
#define GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_

#include <unistd.h>

#include <memory>

namespace gradsync::internal {

// Takes ownership, but never destroys `object` in a forked child, which has none of its threads and
// may have inherited its locks while they were held.
template <typename T>
std::shared_ptr<T> OwnedByThisProcess(T* object) {
  return {object, [owner = getpid()](const T* doomed) {
            if (getpid() == owner) delete doomed;
          }};
}

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_BASE_PROCESS_OWNED_H_
