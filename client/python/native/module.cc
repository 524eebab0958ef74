// gradsync._native: the C++ client's internals, for the PyTorch glue. _native.pyi describes it.
#include "client/python/native/bindings.h"

NB_MODULE(_native, module) {
  // Scripts commonly keep their model until the interpreter ends, which is no leak.
  nanobind::set_leak_warnings(false);
  gradsync::internal::BindCoordinator(module);
  gradsync::internal::BindReducer(module);
  gradsync::internal::BindDiagnosis(module);
  gradsync::internal::BindHook(module);
  gradsync::internal::BindStep(module);
  gradsync::internal::BindBorrowedGradients(module);
  gradsync::internal::BindSnapshot(module);
  gradsync::internal::BindWatch(module);
}
