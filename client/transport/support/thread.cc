#include "client/transport/support/thread.h"

#include <pthread.h>

#include <csignal>
#include <system_error>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace gradsync::internal {

absl::StatusOr<std::thread> StartThread(const char* name, std::function<void()> body) {
  sigset_t asynchronous;
  sigfillset(&asynchronous);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS, SIGABRT}) {
    sigdelset(&asynchronous, fault);
  }
  sigset_t original;
  pthread_sigmask(SIG_BLOCK, &asynchronous, &original);
  const absl::Cleanup restore = [&] { pthread_sigmask(SIG_SETMASK, &original, nullptr); };
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    return absl::ResourceExhaustedError(absl::StrCat("cannot start a thread: ", error.what()));
  }
}

}  // namespace gradsync::internal
