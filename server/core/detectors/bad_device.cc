#include "server/core/detectors/bad_device.h"

#include "absl/strings/str_cat.h"
#include "server/core/base/limits.h"
#include "server/core/findings/evidence.h"

namespace gradsync::server {
v1::Finding MissingDevice(std::uint32_t rank, const std::string& problem, const Roster& roster) {
  v1::Finding finding = NewFinding(
      v1::FINDING_KIND_BAD_DEVICE, v1::SEVERITY_STOP,
      absl::StrCat("rank ", rank,
                   " asked for a GPU that it does not have: ", Clip(problem, kMaxTextBytes), "."),
      {rank}, roster);
  AddEvidence({rank}, "raised an error\n" + roster[rank].goodbye.value_or(""), finding);
  finding.set_advice(
      "Ordinals count the visible GPUs from 0. Choose the device by LOCAL_RANK, not RANK, and "
      "start no more ranks on a node (--nproc-per-node) than it has visible GPUs.");
  return finding;
}

std::optional<v1::Finding> DeviceClaims::Add(std::uint32_t rank, const Group& group,
                                             const v1::DeviceClaim& claim, const Roster& roster) {
  Holder second{rank, Clip(claim.description(), kMaxTextBytes)};
  Holder first =
      holders_.try_emplace({&group, Clip(claim.gpu(), kMaxTextBytes)}, second).first->second;
  if (first.rank == rank) return std::nullopt;
  if (first.rank > second.rank) std::swap(first, second);
  v1::Finding finding =
      NewFinding(v1::FINDING_KIND_BAD_DEVICE, v1::SEVERITY_STOP,
                 absl::StrCat("rank ", second.rank, " is on the same GPU as rank ", first.rank,
                              ", which NCCL refuses."),
                 {first.rank, second.rank}, roster);
  for (const Holder* holder : {&first, &second}) {
    AddEvidence({holder->rank}, holder->description, finding);
  }
  finding.set_advice(
      "Call torch.cuda.set_device(LOCAL_RANK) before anything is put on a GPU, and start no more "
      "ranks on a node than it has GPUs.");
  return finding;
}

}  // namespace gradsync::server
