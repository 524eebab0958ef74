// Data directories, each of which holds one history file: locking them, and finding and pruning
// those of past launches.
//
// A launch is one run of a job that starts its own coordinator. Each launch has a data directory
// under LaunchHistoryRoot().
#ifndef GRADSYNC_SERVER_HISTORY_DIRECTORY_H_
#define GRADSYNC_SERVER_HISTORY_DIRECTORY_H_

#include <filesystem>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/descriptor.h"
#include "server/history/store.h"

namespace gradsync::server {

// The name of a launch's directory starts with this. Other entries of the root are left alone.
inline constexpr const char* kLaunchPrefix = "launch-";

// Locks `directory` against other coordinators until the returned descriptor is closed. Creates the
// directory and an empty history file if need be, with access for this user only. Fails with
// UNAVAILABLE.
absl::StatusOr<Descriptor> LockDirectory(const std::filesystem::path& directory);

// Whether a running coordinator holds the lock on `directory`.
bool IsLocked(const std::filesystem::path& directory);

// Renames the history file in `directory` to damaged-N.db, so that a new file can take its name.
// Returns the damaged file's new path.
absl::StatusOr<std::filesystem::path> RenameDamagedFile(const std::filesystem::path& directory);

// The directory that holds the launches' data directories: the path in GRADSYNC_HISTORY, or else
// gradsync under $XDG_STATE_HOME or ~/.local/state. Absent if GRADSYNC_HISTORY is off, or if none
// of these gives a path.
std::optional<std::filesystem::path> LaunchHistoryRoot();

// The launches' data directories under `root`, sorted by name. Names begin with the time of the
// launch, so the oldest comes first.
std::vector<std::filesystem::path> Launches(const std::filesystem::path& root);

// Removes the launches under `root` that are older than `retention.days`, or are not among the
// latest `retention.jobs`. A launch whose coordinator is running is kept.
void PruneLaunches(const std::filesystem::path& root, const Retention& retention);

}  // namespace gradsync::server

#endif  // GRADSYNC_SERVER_HISTORY_DIRECTORY_H_
