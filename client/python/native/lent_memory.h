// Memory that a Python object owns, for threads that know nothing of Python.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "client/python/native/bindings.h"
#include "client/transport/transport.h"

namespace gradsync::internal {

// A transport's thread must never wait for the GIL, so an owner that is given back without it is
// kept until Collect(). Both functions need the GIL.
class LentMemory {
 public:
  static FlatMemory Of(nb::object owner, Address address, std::int64_t bytes) {
    const auto give_back = [held = owner.release()](std::byte* /*data*/) {
      if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) {
        held.dec_ref();
        return;
      }
      const std::scoped_lock lock(Get().mutex_);
      Get().returned_.push_back(held);
    };
    return {{static_cast<std::byte*>(Pointer(address)), give_back}, bytes};
  }

  static void Collect() {
    std::vector<nb::handle> returned;
    {
      const std::scoped_lock lock(Get().mutex_);
      returned.swap(Get().returned_);
    }
    for (const nb::handle owner : returned) owner.dec_ref();
  }

 private:
  static LentMemory& Get() {
    static auto* const instance = new LentMemory;
    return *instance;
  }

  std::mutex mutex_;
  std::vector<nb::handle> returned_;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_LENT_MEMORY_H_
