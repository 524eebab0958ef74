// One rank of the GPU check's test of the C++ client. Prints one line, and exits with 0 if every
// step that returned success had the right gradients.
//
//   gradsync_client_check cpu|nccl|staged DEVICE_ORDINAL train|die
//
// With `die`, the last rank kills itself in the middle of a step, and the others must be told so.
#include <algorithm>
#include <csignal>
#include <cstdint>
#include <cstdio>
#include <map>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "client/transport/gpu/cuda_api.h"
#include "common/status_macros.h"
#include "gradsync/worker.h"

namespace gradsync {
namespace {

constexpr int kParameters = 6;
constexpr std::int64_t kElements = 300'007;
constexpr int kSteps = 12;
constexpr int kFatalStep = 8;

// Memory that both the host and the GPU can address, so that the host can fill and check it.
class Memory {
 public:
  // Null `cuda` gives plain host memory.
  explicit Memory(internal::CudaApi* cuda) : cuda_(cuda) {}

  absl::StatusOr<std::span<float>> Allocate() {
    if (cuda_ == nullptr) return on_host_.emplace_back(kElements);
    GRADSYNC_ASSIGN_OR_RETURN(void* data, cuda_->MallocPinned(kElements * sizeof(float)));
    return std::span(static_cast<float*>(data), kElements);
  }

  // Waits for the work on the default stream.
  [[nodiscard]] absl::Status Synchronise() const {
    if (cuda_ == nullptr) return absl::OkStatus();
    GRADSYNC_ASSIGN_OR_RETURN(internal::CudaEvent event, cuda_->CreateEvent());
    GRADSYNC_RETURN_IF_ERROR(cuda_->RecordEvent(event, nullptr));
    for (bool is_done = false; !is_done; std::this_thread::yield()) {
      GRADSYNC_ASSIGN_OR_RETURN(is_done, cuda_->IsComplete(event));
    }
    return cuda_->DestroyEvent(event);
  }

 private:
  internal::CudaApi* cuda_;
  std::vector<std::vector<float>> on_host_;
};

// The last parameter is used by one rank at a time. The values average without rounding.
float GradientOf(int rank, int size, int step, int parameter) {
  const bool is_used = parameter < kParameters - 1 || step % size == rank;
  return is_used ? static_cast<float>(size * (1 + rank + step + parameter)) : 0;
}

absl::Status CheckAverage(std::span<const float> gradient, int size, int step, int parameter) {
  float wanted = 0;
  for (int rank = 0; rank < size; ++rank) {
    wanted += GradientOf(rank, size, step, parameter) / static_cast<float>(size);
  }
  const auto is_right = [&](float got) { return got > wanted - 1e-3F && got < wanted + 1e-3F; };
  if (std::ranges::all_of(gradient, is_right)) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("step ", step, " succeeded with a wrong gradient for parameter ", parameter));
}

absl::Status Train(Group& world, Placement placement, Memory& memory, bool dies) {
  Model model{.placement = placement, .bucket_bytes = 2 << 20};
  std::vector<std::span<float>> gradients;
  for (int index = 0; index < kParameters; ++index) {
    GRADSYNC_ASSIGN_OR_RETURN(const std::span<float> value, memory.Allocate());
    GRADSYNC_ASSIGN_OR_RETURN(gradients.emplace_back(), memory.Allocate());
    std::ranges::fill(value, 1.0F);
    model.parameters.push_back({absl::StrCat("p", index),
                                {value.data(), DType::kFloat32, {kElements}},
                                {gradients.back().data(), DType::kFloat32, {kElements}}});
  }
  GRADSYNC_ASSIGN_OR_RETURN(const auto set, world.Register(model));
  for (int step = 0; step < kSteps; ++step) {
    for (int index = 0; index < kParameters; ++index) {
      if (dies && step == kFatalStep && index == kParameters / 2) std::raise(SIGKILL);
      const float own = GradientOf(world.member(), world.size(), step, index);
      if (own == 0) continue;
      std::ranges::fill(gradients[index], own);
      GRADSYNC_RETURN_IF_ERROR(set->MarkReady(index));
    }
    GRADSYNC_RETURN_IF_ERROR(set->FinishStep());
    GRADSYNC_RETURN_IF_ERROR(memory.Synchronise());
    for (int index = 0; index < kParameters; ++index) {
      GRADSYNC_RETURN_IF_ERROR(CheckAverage(gradients[index], world.size(), step, index));
    }
  }
  return absl::OkStatus();
}

absl::Status Check(Placement placement, bool has_death) {
  internal::CudaApi* cuda = nullptr;
  if (placement.backend != Backend::kCpu) {
    GRADSYNC_ASSIGN_OR_RETURN(cuda, internal::LoadCuda());
    GRADSYNC_RETURN_IF_ERROR(cuda->SetDevice(placement.device));
  }
  Memory memory(cuda);
  GRADSYNC_ASSIGN_OR_RETURN(const WorkerOptions options, WorkerOptions::FromEnvironment());
  GRADSYNC_ASSIGN_OR_RETURN(const auto worker, Worker::Connect(options));
  const bool dies = has_death && options.rank == options.world_size - 1;
  absl::Status status = Train(worker->world(), placement, memory, dies);
  if (!has_death) return status;
  if (const auto finding = FindingOf(status); finding && finding->kind == "rank-died") {
    return memory.Synchronise();
  }
  return status.ok() ? absl::InternalError("every step succeeded, although a rank died") : status;
}

}  // namespace
}  // namespace gradsync

int main(int count, char** words) {
  using gradsync::Backend;
  const std::map<std::string, Backend> backends = {
      {"cpu", Backend::kCpu}, {"nccl", Backend::kNccl}, {"staged", Backend::kStaged}};
  int device = 0;
  if (count != 4 || !backends.contains(words[1]) || !absl::SimpleAtoi(words[2], &device)) {
    std::fputs("usage: gradsync_client_check cpu|nccl|staged DEVICE_ORDINAL train|die\n", stderr);
    return 2;
  }
  const absl::Status status =
      gradsync::Check({backends.find(words[1])->second, device}, std::string(words[3]) == "die");
  std::printf("client check: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
