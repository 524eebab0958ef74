// Lets gradsyncctl find this user's coordinators on this host.
#ifndef GRADSYNC_SERVER_OS_REGISTRY_H_
#define GRADSYNC_SERVER_OS_REGISTRY_H_

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/os/descriptor.h"

namespace gradsync::server {

// $XDG_RUNTIME_DIR/gradsync, or else /tmp/gradsync-UID.
std::filesystem::path DefaultRegistry();

struct LocalCoordinator {
  std::string address;
  std::string admin_token;  // Only one that the daemon made itself.
  bool tls = false;
};

// A file in the registry, locked for as long as its daemon lives. A killed daemon leaves an
// unlocked one, which is how stale files are told.
class RegistryEntry {
 public:
  // Creates `registry` if need be. Fails if anyone else can write to it.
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

// The live daemons in this network namespace, by address. Removes stale files.
absl::StatusOr<std::vector<LocalCoordinator>> LocalCoordinators(
    const std::filesystem::path& registry);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_OS_REGISTRY_H_
