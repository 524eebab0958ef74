// gradsync's C++ client: data-parallel gradients and collectives for one rank.
//
// Nothing here throws or exits. Any call may fail with:
//   INVALID_ARGUMENT  The call was refused and changed nothing.
//   ABORTED           The job was stopped; FindingOf() says why. Final.
//
// The ranks find each other through the coordinator when they connect. After that no call needs it.
//
// A group and its parameter sets are used by one thread at a time, and all members make the same
// calls on them in the same order. None of these objects may be used in a forked child.
#ifndef GRADSYNC_WORKER_H_
#define GRADSYNC_WORKER_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "gradsync/export.h"
#include "gradsync/finding.h"
#include "gradsync/tensor.h"

namespace gradsync {

struct WorkerOptions {
  std::string coordinator;       // HOST:PORT of a gradsyncd.
  std::string job;               // The job's name: the same on all ranks, and not in use.
  std::uint64_t launch_id = 0;   // Keeps two launches under one name apart; zero if unknown.
  std::uint32_t generation = 0;  // Higher each time the ranks restart.
  int rank = 0;
  int world_size = 1;

  std::string token;  // The coordinator's worker token, if it has one.
  // A secret that only this job's ranks know, which keeps other holders of the token out of the
  // job. With a token, either this or a random `launch_id` is needed.
  std::string job_secret;
  // Paths of PEM files. `tls_ca` turns TLS on; the other two are for mutual TLS.
  std::string tls_ca;
  std::string tls_cert;
  std::string tls_key;

  // The job stops when a rank has waited this long for another.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // The job stops when no rank has made progress for this long, although none waits for another.
  // Zero for never.
  std::chrono::milliseconds hang_timeout{0};
  // Takes the place of a longer `timeout` if the awaited rank sends no heartbeats. Zero for never.
  std::chrono::milliseconds silence_timeout{0};
  // How long Connect() keeps trying to reach the coordinator.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(5);

  // Whether ranks on one host move CPU tensors through shared memory. If not, they use Gloo.
  bool shared_memory = true;
  // kFloat16 or kBFloat16: float32 gradients travel, and are added up, as that type.
  std::optional<DType> wire_dtype;

  // A warning is printed when a rank has waited this long. Zero picks a time that suits the job.
  std::chrono::milliseconds stall_warning{0};
  std::string policies;       // What to do by kind, such as "straggler=ignore,non-finite=stop".
  std::string findings_file;  // Gets a line of JSON for each finding, from one process of the job.
  bool summary = true;        // Print a few lines about the run when it ends normally.
  // Called with each finding, on a thread of gradsync's. It must neither block nor use the worker.
  std::function<void(const Finding&)> on_finding;

  // Reads what `gradsync run` sets: RANK, WORLD_SIZE, GRADSYNC_COORDINATOR and GRADSYNC_JOB, and
  // whichever of the other GRADSYNC_ variables are present. docs/settings.md lists them.
  GRADSYNC_EXPORT static absl::StatusOr<WorkerOptions> FromEnvironment();
};

// The memory of both views must stay in place for as long as the ParameterSet exists.
struct Parameter {
  std::string name;  // Matches the parameter across ranks.
  TensorView value;
  TensorView gradient;  // Shaped like `value`; floating-point or complex.
};

struct Model {
  std::string name = "model";  // Shown in findings and status.
  std::vector<Parameter> parameters;
  // State such as BatchNorm's statistics. Each step overwrites it with the values of the lowest
  // rank that ran a backward in that step.
  std::vector<NamedTensor> buffers;
  Placement placement;
  std::size_t bucket_bytes = 0;  // Zero picks the default.
  bool loss_scaled = false;      // A loss scaler is in use, so an occasional overflow is normal.
};

// Averages one model's gradients. A parameter's index is its position in `Model::parameters`.
class ParameterSet {
 public:
  virtual ~ParameterSet() = default;

  // Says that the parameter's gradient is complete, so its bucket may be launched while backward
  // goes on. If the gradient changes after all, mark it again.
  virtual absl::Status MarkReady(std::size_t index, Stream stream = nullptr) = 0;

  // Ends a backward. If any rank marked a parameter, its gradient becomes the sum of the ranks'
  // gradients divided by the group's size, with the same bits on every rank. A rank that did not
  // mark it contributes zeros. Gradients that no rank marked are left alone.
  virtual absl::Status FinishStep(Stream stream = nullptr) = 0;

  // Like FinishStep(), but drops this rank's batch: it contributes zeros, whatever it marked.
  virtual absl::Status SkipStep(Stream stream = nullptr) = 0;

  // Whether the last step wrote this gradient, and so whether the optimizer should apply it.
  [[nodiscard]] virtual bool WasUsed(std::size_t index) const = 0;
};

// Ranks that work together. A member is a position in the group. Collectives move no data until the
// members have agreed that their arguments match, and take tensors of any strides.
class Group {
 public:
  virtual ~Group() = default;

  [[nodiscard]] virtual int member() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Compares the members' models by name, and gives all of them the first member's values.
  virtual absl::StatusOr<std::unique_ptr<ParameterSet>> Register(Model model,
                                                                 Stream stream = nullptr) = 0;

  // For a member that is out of data: contributes zeros to the others' steps until all have joined,
  // and then gives every parameter set the values of a member that trained to the end.
  virtual absl::Status Join(Stream stream = nullptr) = 0;

  virtual absl::Status Barrier() = 0;

  virtual absl::Status Broadcast(const TensorView& tensor, int root, Placement placement = {},
                                 Stream stream = nullptr) = 0;

  // Reduces `tensor` in place. Its dtype may not be bool or int16.
  virtual absl::Status AllReduce(const TensorView& tensor, Reduction reduction = Reduction::kSum,
                                 Placement placement = {}, Stream stream = nullptr) = 0;

  // Returns memory for the given member's tensor: `bytes` of it, to be filled in row-major order.
  using Allocator = std::function<void*(int member, const Dims& shape, std::size_t bytes)>;

  // Gives every member every member's tensor. Only the dtypes must match.
  virtual absl::Status Gather(const TensorView& tensor, const Allocator& allocate,
                              Placement placement = {}, Stream stream = nullptr) = 0;

  struct Gathered {
    Dims shape;
    std::vector<std::byte> bytes;  // Row-major.
  };

  // As the Gather() above, for host memory, and it allocates the results itself.
  GRADSYNC_EXPORT absl::StatusOr<std::vector<Gathered>> Gather(const TensorView& tensor);
};

// The parts of a step, which findings name. The first MarkReady() of a backward enters kBackward
// by itself, and the end of a step enters kInput.
enum class Phase : std::uint8_t { kInput, kForward, kBackward, kOptimizer };

// This process as one rank of a job. Groups and parameter sets may outlive the worker, but their
// calls then fail. Thread-safe.
class Worker {
 public:
  // Fails with UNAVAILABLE if the coordinator cannot be reached, UNAUTHENTICATED if the token is
  // wrong, and ALREADY_EXISTS if the rank or the job's name is taken.
  GRADSYNC_EXPORT static absl::StatusOr<std::unique_ptr<Worker>> Connect(
      const WorkerOptions& options);

  // Leaves the job, unless Leave() did. If others still need this rank, their job stops.
  virtual ~Worker() = default;

  // All ranks, in order.
  [[nodiscard]] virtual Group& world() = 0;

  // A group of `ranks`, this one among them. Only its members call this, with equal arguments.
  virtual absl::StatusOr<std::unique_ptr<Group>> NewGroup(std::string name,
                                                          std::vector<int> ranks) = 0;

  // Says what the rank does next, so that findings can name the phase that is slow or stuck. Every
  // 100 steps, kForward also reads the weights that are in host memory, to check that the ranks'
  // are still equal. So call it from the thread that uses those parameter sets.
  virtual void Enter(Phase phase, Stream stream = nullptr) = 0;

  // Leaves the job because of `error`, which the other ranks' finding then quotes.
  virtual void Leave(std::string_view error) = 0;
};

}  // namespace gradsync

#endif  // GRADSYNC_WORKER_H_
