// Lends the memory of a Python object, such as a tensor, to a transport, whose threads may be the
// last to let go of it.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "client/python/native/bindings.h"
#include "client/transport/transport.h"
#include "common/mutex.h"

namespace gradsync::internal {

// Releasing a Python object needs the GIL, and a transport's thread must never wait for that. So an
// owner that is given back without the GIL is kept until Collect(). Call every function with the
// GIL held.
class LentMemory {
 public:
  // `waits_for_gil` is for memory that no transport's thread ever holds. It is released at once.
  static FlatMemory Of(nb::object owner, Address address, std::int64_t bytes,
                       bool waits_for_gil = false) {
    return {{static_cast<std::byte*>(Pointer(address)), GiveBack{owner.release(), waits_for_gil}},
            bytes};
  }

  // The object behind a result of Of().
  static nb::handle OwnerOf(const FlatMemory& memory) {
    return std::get_deleter<GiveBack>(memory.data)->owner;
  }

  static void Collect() {
    std::vector<nb::handle> returned;
    {
      LentMemory& self = Get();
      const MutexLock lock(self.mutex_);
      returned.swap(self.returned_);
    }
    for (const nb::handle owner : returned) owner.dec_ref();
  }

 private:
  struct GiveBack {
    void operator()(std::byte* /*data*/) const {
      if (Py_IsInitialized() != 0 && (waits_for_gil || PyGILState_Check() != 0)) {
        const nb::gil_scoped_acquire acquire;
        owner.dec_ref();
        return;
      }
      LentMemory& self = Get();
      const MutexLock lock(self.mutex_);
      self.returned_.push_back(owner);
    }

    nb::handle owner;
    bool waits_for_gil;
  };

  static LentMemory& Get() {
    static auto* const instance = new LentMemory;
    return *instance;
  }

  Mutex mutex_;
  std::vector<nb::handle> returned_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_
