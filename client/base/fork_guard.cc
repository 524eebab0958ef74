#include "client/base/fork_guard.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <system_error>

#include "absl/strings/numbers.h"
#include "common/mutex.h"

namespace gradsync::internal {
namespace {

struct GuardedSocket {
  const ForkGuard* guard;
  int descriptor;
  // Identify the socket, in case it is closed and its descriptor is reused for another file.
  dev_t device;
  ino_t inode;
};

struct Registry {
  // The fork handlers hold this across fork(), so that the child gets a consistent list.
  Mutex mutex;
  std::vector<GuardedSocket> sockets ABSL_GUARDED_BY(mutex);
};

Registry& TheRegistry();

// The three fork handlers. The first takes the mutex and one of the others releases it, which the
// thread-safety analysis cannot follow.
void LockBeforeFork() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Lock(); }
void UnlockInParent() ABSL_NO_THREAD_SAFETY_ANALYSIS { TheRegistry().mutex.Unlock(); }

// Runs in the child after fork(), and so makes only async-signal-safe calls. It replaces each
// socket instead of closing it. A closed descriptor could be reused for another file, which the
// child's copy of the socket's owner might then close or write to.
void ReplaceSocketsInChild() ABSL_NO_THREAD_SAFETY_ANALYSIS {
  Registry& registry = TheRegistry();
  const int null = open("/dev/null", O_RDWR | O_CLOEXEC);
  for (const GuardedSocket& socket : registry.sockets) {
    struct stat now = {};
    if (fstat(socket.descriptor, &now) != 0) continue;
    if (now.st_dev != socket.device || now.st_ino != socket.inode) continue;
    if (null < 0 || dup3(null, socket.descriptor, O_CLOEXEC) < 0) close(socket.descriptor);
  }
  if (null >= 0) close(null);
  registry.sockets.clear();
  registry.mutex.Unlock();
}

Registry& TheRegistry() {
  static Registry* const registry = [] {
    pthread_atfork(LockBeforeFork, UnlockInParent, ReplaceSocketsInChild);
    return new Registry;
  }();
  return *registry;
}

std::vector<int> OpenDescriptors() {
  std::vector<int> descriptors;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc/self/fd", error), end;
       !error && entry != end; entry.increment(error)) {
    int descriptor = 0;
    if (absl::SimpleAtoi(entry->path().filename().native(), &descriptor)) {
      descriptors.push_back(descriptor);
    }
  }
  return descriptors;
}

bool IsAccepted(int descriptor, const ForkGuard::Filter& filter) {
  sockaddr_storage local = {};
  sockaddr_storage peer = {};
  socklen_t local_size = sizeof(local);
  socklen_t peer_size = sizeof(peer);
  return getsockname(descriptor, reinterpret_cast<sockaddr*>(&local), &local_size) == 0 &&
         getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &peer_size) == 0 &&
         filter(local, peer);
}

}  // namespace

ForkGuard::ForkGuard(const Filter& filter) {
  Registry& registry = TheRegistry();
  for (const int descriptor : OpenDescriptors()) {
    struct stat identity = {};
    if (fstat(descriptor, &identity) != 0 || !IsAccepted(descriptor, filter)) continue;
    // posix_spawn() and vfork() run no fork handlers, so close the socket on exec as well.
    fcntl(descriptor, F_SETFD, FD_CLOEXEC);
    const MutexLock lock(registry.mutex);
    registry.sockets.push_back({this, descriptor, identity.st_dev, identity.st_ino});
  }
}

ForkGuard::ForkGuard(int descriptor) {
  struct stat identity = {};
  if (fstat(descriptor, &identity) != 0) return;
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  registry.sockets.push_back({this, descriptor, identity.st_dev, identity.st_ino});
}

ForkGuard::~ForkGuard() {
  Registry& registry = TheRegistry();
  const MutexLock lock(registry.mutex);
  std::erase_if(registry.sockets,
                [this](const GuardedSocket& socket) { return socket.guard == this; });
}

int PortOf(const sockaddr_storage& address) {
  switch (address.ss_family) {
    case AF_INET:
      return ntohs(reinterpret_cast<const sockaddr_in&>(address).sin_port);
    case AF_INET6:
      return ntohs(reinterpret_cast<const sockaddr_in6&>(address).sin6_port);
    default:
      return 0;
  }
}

}  // namespace gradsync::internal
