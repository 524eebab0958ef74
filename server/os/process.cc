#include "server/os/process.h"

#include <sys/types.h>

#include <cerrno>
#include <csignal>
#include <fstream>
#include <limits>
#include <string>

namespace gradsync::server {

bool ProcessIsGone(std::uint32_t pid) {
  // kill() would take zero, or a value that becomes negative, for a group of processes.
  if (pid == 0 || pid > std::numeric_limits<pid_t>::max()) return false;
  // Signal 0 only tests that the process exists. Unlike a look in /proc, it also finds other users'
  // processes when /proc is mounted with hidepid.
  if (kill(static_cast<pid_t>(pid), 0) != 0 && errno == ESRCH) return true;

  // A live process whose main thread has exited also shows as a zombie, so count its threads too.
  std::ifstream status("/proc/" + std::to_string(pid) + "/status");
  bool zombie = false;
  for (std::string line; std::getline(status, line);) {
    zombie |= line.starts_with("State:\tZ") || line.starts_with("State:\tX");
    if (line.starts_with("Threads:")) return zombie && line == "Threads:\t1";
  }
  return false;
}

}  // namespace gradsync::server
