#include "common/protocol.h"

#include <filesystem>
#include <fstream>
#include <string>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/tensors.h"

namespace gradsync {
namespace {

std::string IdentityOf(const char* link) {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code error;
  const std::filesystem::path space = std::filesystem::read_symlink(link, error);
  return boot.empty() || error ? "" : boot + "/" + space.string();
}

}  // namespace

bool IsStepOrFollow(const v1::Operation& operation) {
  return operation.has_step() || operation.has_follow();
}

std::string CollectiveSignature(const v1::Collective& collective) {
  std::string signature = absl::StrCat(collective.kind(), "/", collective.backend());
  if (collective.kind() == v1::COLLECTIVE_KIND_BARRIER) return signature;
  absl::StrAppend(&signature, "/", collective.dtype());
  if (collective.kind() == v1::COLLECTIVE_KIND_GATHER) return signature;
  absl::StrAppend(&signature, "/", ElementCount(collective.shape()), "/");
  if (collective.kind() == v1::COLLECTIVE_KIND_ALL_REDUCE)
    return signature + collective.reduction();
  return absl::StrCat(signature, collective.root());
}

std::string PidSpace() { return IdentityOf("/proc/self/ns/pid"); }

std::string NetworkSpace() { return IdentityOf("/proc/self/ns/net"); }

}  // namespace gradsync
