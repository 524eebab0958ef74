// Tells whether another process on this host has ended.
#ifndef GRADSYNC_SERVER_OS_PROCESS_H_
#define GRADSYNC_SERVER_OS_PROCESS_H_

#include <cstdint>

namespace gradsync::server {

// Whether process `pid` has certainly ended. A zombie counts as ended. Returns false when in doubt.
bool ProcessIsGone(std::uint32_t pid);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_PROCESS_H_
