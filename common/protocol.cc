#include "common/protocol.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

namespace gradsync {

std::string PidSpace() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::filesystem::path space = std::filesystem::read_symlink("/proc/self/ns/pid", error);
  return boot.empty() || error ? "" : boot + "/" + space.string();
}

}  // namespace gradsync
