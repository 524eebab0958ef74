#include "server/os/process.h"

#include <sys/types.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <limits>
#include <string>

namespace gradsync::server {

bool ProcessIsGone(std::uint32_t pid) {
  // Other values would name process groups.
  if (pid == 0 || pid > std::numeric_limits<pid_t>::max()) return false;
  // Signal 0 sends nothing. Unlike /proc, it also sees other users' processes under hidepid.
  if (kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH) return true;

  // A process whose main thread alone has exited shows as a zombie too, with more threads.
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  bool zombie = false;
  for (std::string line; std::getline(status, line);) {
    zombie |= line.starts_with("State:\tZ") || line.starts_with("State:\tX");
    if (line.starts_with("Threads:")) return zombie && line == "Threads:\t1";
  }
  return false;
}

}  // namespace gradsync::server
