// Lets a transport use the script's process group and PyTorch's allocator.
#ifndef GRADSYNC_CLIENT_PYTHON_NATIVE_PROCESS_GROUP_H_
#define GRADSYNC_CLIENT_PYTHON_NATIVE_PROCESS_GROUP_H_

#include "client/python/native/bindings.h"
#include "client/reduce/reducer.h"

namespace gradsync::internal {

// `link_for(backend, ordinal)` returns a GroupLink of _ddp/group_link.py, or None.
Reducer::ProcessGroups ProcessGroupsOf(nb::object link_for);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_PYTHON_NATIVE_PROCESS_GROUP_H_
