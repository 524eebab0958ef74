// gradsync's C++ client: data-parallel gradients and collectives for one rank.
//
// Nothing here throws or exits. Any call may fail with:
//   INVALID_ARGUMENT  The call was refused and changed nothing.
//   ABORTED           The job was stopped; FindingOf() says why. Final.
//   UNAVAILABLE       The coordinator was lost, and did not come back. Final.
//
// A group and its sets are used by one thread at a time, and all members make the same calls on
// them in the same order. None of these objects may be used in a forked child.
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
  std::string job;               // The same on all ranks, and no other live job's name.
  std::uint64_t launch_id = 0;   // Keeps two launches under one name apart; zero if unknown.
  std::uint32_t generation = 0;  // Higher each time the ranks restart.
  int rank = 0;
  int world_size = 1;

  std::string token;  // The coordinator's worker token, if it has one.
  // Known to this job's ranks alone, which keeps other holders of the token out of it. With a
  // token, either this or a random `launch_id` is needed.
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
  // How long to keep trying to reach the coordinator.
  std::chrono::milliseconds connect_timeout = std::chrono::seconds(5);
  // How long training pauses for a coordinator that has been lost, before it fails. Zero
  // picks a minute for one whose port refuses connections, and `timeout` for one that is silent.
  std::chrono::milliseconds reconnect_timeout{0};

  // Whether ranks on one host move CPU tensors through shared memory. If not, they use Gloo.
  bool shared_memory = true;
  // kFloat16 or kBFloat16: float32 gradients travel, and are added up, as that type.
  std::optional<DType> wire_dtype;

  // A wait of this length is warned of. Zero picks one that suits the job's steps.
  std::chrono::milliseconds stall_warning{0};
  std::string policies;       // What to do by kind, such as "straggler=ignore,non-finite=stop".
  std::string findings_file;  // Gets a line of JSON for each finding, from one process of the job.
  bool summary = true;        // Print a few lines about the run when it ends normally.
  // Called with each finding, on a thread of gradsync's. It must neither block nor use the worker.
  std::function<void(const Finding&)> on_finding;

  // Reads what `gradsync run` sets: RANK, WORLD_SIZE, GRADSYNC_COORDINATOR and GRADSYNC_JOB, and
  // whichever of the other GRADSYNC_ variables are present. docs/findings.md lists them.
  GRADSYNC_EXPORT static absl::StatusOr<WorkerOptions> FromEnvironment();
};

// The memory of both views must stay in place for as long as the set exists.
struct Parameter {
  std::string name;  // Matches the parameter across ranks.
  TensorView value;
  TensorView gradient;  // Shaped like `value`; floating-point or complex.
};

struct Model {
  std::string name = "model";  // Shown in findings and status.
  std::vector<Parameter> parameters;
  // State that follows the lowest active rank's after each step.
  std::vector<NamedTensor> buffers;
  Placement placement;
  std::size_t bucket_bytes = 0;  // Zero picks the default.
  bool loss_scaled = false;      // Gradients that overflow now and then are no news.
};

// Averages one model's gradients. A parameter's index is its position in `Model::parameters`.
class ParameterSet {
 public:
  virtual ~ParameterSet() = default;

  // Says that the parameter's gradient is complete, so its bucket may leave while backward goes on.
  // If the gradient changes after all, mark it again.
  virtual absl::Status MarkReady(std::size_t index, Stream stream = nullptr) = 0;

  // Ends a backward. The gradient of each parameter that some rank marked becomes the ranks' sum
  // over the group's size, with the same bits on every rank; one that this rank did not mark counts
  // as zero. The others are left alone.
  virtual absl::Status FinishStep(Stream stream = nullptr) = 0;

  // Like FinishStep(), but drops this rank's batch: it contributes zeros, whatever it marked.
  virtual absl::Status SkipStep(Stream stream = nullptr) = 0;

  // Whether the last step wrote this gradient, and so whether the optimizer should apply it.
  [[nodiscard]] virtual bool WasUsed(std::size_t index) const = 0;
};

// Ranks that work together. A member is a position in the group. Collectives move no data until the
// coordinator has seen that the members' arguments match, and take tensors of any strides.
class Group {
 public:
  virtual ~Group() = default;

  [[nodiscard]] virtual int member() const = 0;
  [[nodiscard]] virtual int size() const = 0;

  // Compares the members' models by name, and gives all of them the first member's values.
  virtual absl::StatusOr<std::unique_ptr<ParameterSet>> Register(Model model,
                                                                 Stream stream = nullptr) = 0;

  // For a member that is out of data: contributes zeros to the others' steps until all have joined,
  // and then gives every set the values of a member that trained to the end.
  virtual absl::Status Join(Stream stream = nullptr) = 0;

  virtual absl::Status Barrier() = 0;

  virtual absl::Status Broadcast(const TensorView& tensor, int root, Placement placement = {},
                                 Stream stream = nullptr) = 0;

  // In place. Not for bool or int16.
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

  // Gather() of host memory, into memory of its own.
  GRADSYNC_EXPORT absl::StatusOr<std::vector<Gathered>> Gather(const TensorView& tensor);
};

// The parts of a step, for findings. Marking a gradient begins kBackward, and a step ends in
// kInput.
enum class Phase : std::uint8_t { kInput, kForward, kBackward, kOptimizer };

// This process's place in a job. Groups and sets may outlive it, but then fail. Thread-safe.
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

  // Says what the rank does next, so that findings can name the phase that is slow or stuck. Now
  // and then kForward also reads the values of the sets in host memory, to see that the ranks' are
  // still equal. Call it from the thread that uses those sets.
  virtual void Enter(Phase phase, Stream stream = nullptr) = 0;

  // Leaves the job because of `error`, which the other ranks' finding then quotes.
  virtual void Leave(std::string_view error) = 0;
};

}  // namespace gradsync

#endif  // GRADSYNC_WORKER_H_
