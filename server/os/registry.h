// The registry: a private directory in which each of a user's running coordinators keeps a file
// with its address. Through it, gradsyncctl finds them with no configuration.
#ifndef GRADSYNC_SERVER_OS_REGISTRY_H_
#define GRADSYNC_SERVER_OS_REGISTRY_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/descriptor.h"

namespace gradsync::server {

// The registry's path: $XDG_RUNTIME_DIR/gradsync, or else /tmp/gradsync-UID.
std::filesystem::path DefaultRegistry();

// What a coordinator's file in the registry says.
struct LocalCoordinator {
  std::string address;
  std::string admin_token;  // Empty unless the daemon generated its admin token itself.
  bool tls = false;
};

// A daemon's file in the registry. The file is locked while this object lives, and is removed with
// it. A killed daemon leaves its file behind unlocked, which marks the file as stale.
class RegistryEntry {
 public:
  // Writes the file, creating the directory `registry` if need be. Fails if that directory belongs
  // to another user or others have any access to it, because the file can hold a token.
  static absl::StatusOr<std::unique_ptr<RegistryEntry>> Create(
      const std::filesystem::path& registry, const LocalCoordinator& coordinator);
  RegistryEntry(std::filesystem::path path, Descriptor locked_file);
  RegistryEntry(const RegistryEntry&) = delete;
  RegistryEntry& operator=(const RegistryEntry&) = delete;
  ~RegistryEntry();

 private:
  std::filesystem::path path_;
  Descriptor locked_file_;
};

// The running daemons in this network namespace, sorted by address. Removes stale files. Fails if
// `registry` exists but is not private to this user.
absl::StatusOr<std::vector<LocalCoordinator>> LocalCoordinators(
    const std::filesystem::path& registry);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_REGISTRY_H_
