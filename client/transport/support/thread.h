// Starts the threads on which transports do their work.
#ifndef GRADSYNC_CLIENT_TRANSPORT_SUPPORT_THREAD_H_
#define GRADSYNC_CLIENT_TRANSPORT_SUPPORT_THREAD_H_

#include <functional>
#include <thread>

#include "absl/status/statusor.h"

namespace gradsync::internal {

// Starts a thread called `name` in which asynchronous signals are blocked. Threads that it starts
// inherit the mask. Signals therefore go to the application's threads, and a write to a closed
// socket fails without raising SIGPIPE. Fails with RESOURCE_EXHAUSTED.
absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_SUPPORT_THREAD_H_
