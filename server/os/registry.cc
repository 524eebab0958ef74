#include "server/os/registry.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"

namespace gradsync::server {
namespace {

namespace fs = std::filesystem;

constexpr const char* kExtension = ".address";

absl::Status SystemError(const char* action, const fs::path& path) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot ", action, " ", path.string()));
}

absl::Status CheckPrivate(const fs::path& directory) {
  struct stat info{};
  if (lstat(directory.c_str(), &info) != 0) return SystemError("read", directory);
  if (S_ISDIR(info.st_mode) && info.st_uid == geteuid() &&
      (info.st_mode & (S_IRWXG | S_IRWXO)) == 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(directory.string() +
                                     " is not a private directory of this user");
}

// Identifies this process's network namespace. A daemon in another namespace is not at the address
// that its file gives, as seen from here.
std::string NetworkNamespace() {
  std::error_code ignored;
  return fs::read_symlink("/proc/self/ns/net", ignored).string();
}

bool IsStale(const fs::path& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return !file || flock(file.get(), LOCK_SH | LOCK_NB) == 0;
}

// Returns the files of running daemons, and removes those of dead ones.
std::vector<fs::path> LiveFiles(const fs::path& registry) {
  std::vector<fs::path> files;
  std::error_code error;
  for (fs::directory_iterator entry(registry, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().extension() != kExtension) continue;
    if (IsStale(entry->path())) {
      unlink(entry->path().c_str());
    } else {
      files.push_back(entry->path());
    }
  }
  return files;
}

}  // namespace

fs::path DefaultRegistry() {
  const char* runtime = std::getenv("XDG_RUNTIME_DIR");
  if (runtime != nullptr && *runtime == '/' && access(runtime, W_OK) == 0) {
    return fs::path(runtime) / "gradsync";
  }
  return absl::StrCat("/tmp/gradsync-", geteuid());
}

absl::StatusOr<std::unique_ptr<RegistryEntry>> RegistryEntry::Create(
    const fs::path& registry, const LocalCoordinator& coordinator) {
  if (mkdir(registry.c_str(), S_IRWXU) != 0 && errno != EEXIST)
    return SystemError("create", registry);
  GRADSYNC_RETURN_IF_ERROR(CheckPrivate(registry));
  LiveFiles(registry);  // Removes stale files, in case gradsyncctl is never run.

  // The file gets its extension only once it is locked and complete. Until then readers ignore it,
  // so they neither read half of it nor remove it as stale.
  std::string draft = registry / absl::StrCat(getpid(), "-XXXXXX");
  const int file = mkostemp(draft.data(), O_CLOEXEC);
  if (file < 0) return SystemError("create a file in", registry);
  auto entry = std::make_unique<RegistryEntry>(draft, Descriptor(file));
  const std::string contents =
      absl::StrCat(coordinator.address, "\n", NetworkNamespace(), "\n", coordinator.admin_token,
                   "\n", coordinator.tls ? "tls" : "plain", "\n");
  const std::string path = draft + kExtension;
  if (flock(file, LOCK_EX) != 0 ||
      write(file, contents.data(), contents.size()) != std::ssize(contents) ||
      std::rename(draft.c_str(), path.c_str()) != 0) {
    return SystemError("write", draft);
  }
  entry->path_ = path;
  return entry;
}

RegistryEntry::RegistryEntry(fs::path path, Descriptor locked_file)
    : path_(std::move(path)), locked_file_(std::move(locked_file)) {}

RegistryEntry::~RegistryEntry() { unlink(path_.c_str()); }

absl::StatusOr<std::vector<LocalCoordinator>> LocalCoordinators(const fs::path& registry) {
  std::vector<LocalCoordinator> coordinators;
  const absl::Status status = CheckPrivate(registry);
  if (absl::IsNotFound(status)) return coordinators;
  GRADSYNC_RETURN_IF_ERROR(status);
  for (const fs::path& path : LiveFiles(registry)) {
    std::ifstream file(path);
    LocalCoordinator found;
    std::string network;
    std::string security;
    if (std::getline(file, found.address) && std::getline(file, network) &&
        std::getline(file, found.admin_token) && std::getline(file, security) &&
        network == NetworkNamespace()) {
      found.tls = security == "tls";
      coordinators.push_back(std::move(found));
    }
  }
  std::ranges::sort(coordinators, {}, &LocalCoordinator::address);
  return coordinators;
}

}  // namespace gradsync::server
