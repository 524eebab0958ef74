// Data directories: who has one, and where jobs' own coordinators keep theirs.
#ifndef GRADSYNC_SERVER_HISTORY_DIRECTORY_H_
#define GRADSYNC_SERVER_HISTORY_DIRECTORY_H_

#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "server/history/store.h"
#include "server/os/descriptor.h"

namespace gradsync::server {

// Begins the name of each directory under LaunchHistoryRoot(). Nothing else there is touched.
inline constexpr const char* kLaunchPrefix = "launch-";

// Creates it if need be, for this user alone. It is this process's while the result lives.
absl::StatusOr<Descriptor> LockDirectory(const std::filesystem::path& directory);

// Whether a coordinator has claimed it.
bool IsLocked(const std::filesystem::path& directory);

// Renames a damaged history file, so that a new one can begin. Returns its new path.
absl::StatusOr<std::filesystem::path> RenameDamagedFile(const std::filesystem::path& directory);

// The path in GRADSYNC_HISTORY, or else gradsync under $XDG_STATE_HOME or ~/.local/state. Absent
// if that variable is switched off or there is no home. It has a data directory for each launch.
std::optional<std::filesystem::path> LaunchHistoryRoot();

// The data directories under `root`, oldest first.
std::vector<std::filesystem::path> Launches(const std::filesystem::path& root);

// Removes those that are past `retention`, which counts each as one job.
void PruneLaunches(const std::filesystem::path& root, const Retention& retention);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_DIRECTORY_H_
