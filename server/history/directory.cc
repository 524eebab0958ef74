#include "server/history/directory.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstdio>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/environment.h"

namespace gradsync::server {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = "gradsyncd.lock";

struct flock WholeFileLock() { return {.l_type = F_WRLCK, .l_whence = SEEK_SET}; }

absl::Status LastError(const std::string& action) {
  return absl::UnavailableError(
      absl::StrCat("cannot ", action, ": ", std::generic_category().message(errno)));
}

}  // namespace

absl::StatusOr<Descriptor> LockDirectory(const fs::path& directory) {
  std::error_code error;
  if (fs::create_directories(directory, error))
    fs::permissions(directory, fs::perms::owner_all, error);
  if (error) return absl::UnavailableError("cannot create the directory: " + error.message());
  constexpr int kFlags = O_RDWR | O_CREAT | O_CLOEXEC;
  Descriptor lock(open((directory / kLockFile).c_str(), kFlags, S_IRUSR | S_IWUSR));
  if (!lock) return LastError("write to the directory");
  // Only a lock that someone else holds is an error. Some network file systems have no locks at
  // all.
  if (struct flock whole = WholeFileLock();
      fcntl(lock.get(), F_OFD_SETLK, &whole) != 0 && (errno == EAGAIN || errno == EACCES)) {
    return absl::UnavailableError("another gradsyncd is using it");
  }
  // Create the history file here, because SQLite would make it readable by everyone. SQLite gives
  // its journal the same permissions as this file.
  const Descriptor file(
      open((directory / kHistoryFile).c_str(), kFlags | O_EXCL, S_IRUSR | S_IWUSR));
  return lock;
}

bool IsLocked(const fs::path& directory) {
  const Descriptor lock(open((directory / kLockFile).c_str(), O_RDONLY | O_CLOEXEC));
  struct flock whole = WholeFileLock();
  return lock && fcntl(lock.get(), F_OFD_GETLK, &whole) == 0 && whole.l_type != F_UNLCK;
}

absl::StatusOr<fs::path> RenameDamagedFile(const fs::path& directory) {
  const std::string from = directory / kHistoryFile;
  std::string to;
  std::error_code ignored;
  for (int number = 1; to.empty() || fs::exists(to, ignored); ++number) {
    to = directory / absl::StrCat("damaged-", number, ".db");
  }
  for (const char* suffix : {"-journal", "-wal", "-shm", ""}) {
    if (std::rename((from + suffix).c_str(), (to + suffix).c_str()) != 0 && errno != ENOENT) {
      return LastError("set the damaged file aside");
    }
  }
  return to;
}

std::optional<fs::path> LaunchHistoryRoot() {
  std::string chosen = Setting("GRADSYNC_HISTORY");
  const std::optional<bool> wanted = chosen.empty() ? true : ParseSwitch(chosen);
  if (!wanted.has_value()) return chosen;
  if (!*wanted) return std::nullopt;
  if (const fs::path state = Setting("XDG_STATE_HOME"); state.is_absolute()) {
    return state / "gradsync";
  }
  const fs::path home = Setting("HOME");
  return home.is_absolute() ? std::optional(home / ".local/state/gradsync") : std::nullopt;
}

std::vector<fs::path> Launches(const fs::path& root) {
  std::vector<fs::path> launches;
  std::error_code error;
  for (fs::directory_iterator entry(root, error), end; !error && entry != end;
       entry.increment(error)) {
    std::error_code ignored;
    if (entry->path().filename().string().starts_with(kLaunchPrefix) &&
        fs::exists(entry->path() / kLockFile, ignored)) {
      launches.push_back(entry->path());
    }
  }
  std::ranges::sort(launches);
  return launches;
}

void PruneLaunches(const fs::path& root, const Retention& retention) {
  const std::vector<fs::path> launches = Launches(root);
  const auto cutoff = fs::file_time_type::clock::now() - std::chrono::days(retention.days);
  for (std::size_t index = 0; index < launches.size(); ++index) {
    const fs::path& launch = launches[index];
    std::error_code error;
    const bool old = fs::last_write_time(launch / kHistoryFile, error) < cutoff && !error;
    if ((old || index + retention.jobs < launches.size()) && !IsLocked(launch)) {
      fs::remove_all(launch, error);
    }
  }
}

}  // namespace gradsync::server
