// Moves tensors between the members of a group.
#ifndef GRADSYNC_CLIENT_TRANSPORT_TRANSPORT_H_
#define GRADSYNC_CLIENT_TRANSPORT_TRANSPORT_H_

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/transport/layout.h"
#include "gradsync/dtype.h"

namespace gradsync::internal {

// A cudaStream_t; null is the default stream. Transports of host memory ignore it.
using Stream = void*;

// One collective over a flat array. All members give the same.
struct Transfer {
  enum class Kind : std::uint8_t { kAllReduce, kBroadcast, kAllGather };

  Kind kind = Kind::kAllReduce;
  // Broadcasts and all-gathers copy bits, and always use kUInt8. kBool is never reduced, nor
  // kInt16.
  DType dtype = DType::kUInt8;
  // Elements that each member gives; may be zero. An all-gather's result is the members' arrays
  // end to end.
  std::int64_t count = 0;
  Reduction reduction = Reduction::kSum;
  int root = 0;  // Of a broadcast.
  // This member's own, for Segment::alarm. Zero checks nothing.
  std::uint32_t mark = 0;
  // The tensors are float32, and only the flat array is of `dtype`: float16 or bfloat16.
  bool narrowed = false;
};

// The tensors at the two ends of a transfer, as Start() and Finish() take them.
struct Ends {
  std::span<const Segment> sources;
  std::span<const Segment> destinations;
  double pack_scale = 1;
  double unpack_scale = 1;
};

// How host memory travels between the members.
struct Route {
  bool shared_memory = false;  // Between those on one host.
  bool gloo = false;
  std::string obstacle;  // Why members on one host do not share memory, if they do not.

  // Whether Transport::Run() needs no staging memory, and is cheaper than starting early.
  [[nodiscard]] bool is_direct() const { return shared_memory && !gloo; }
};

using NonFiniteFlags = std::shared_ptr<std::uint32_t>;

// Memory of the caller's, of the kind that the transport moves. Any thread may drop the last share.
struct FlatMemory {
  std::shared_ptr<std::byte> data;
  std::int64_t bytes = 0;
};

// Staging memory for one transfer at a time. It grows as needed and is kept for reuse. It may be
// destroyed at any time, even in flight, but before its transport.
class Slot {
 public:
  virtual ~Slot() = default;

  // Offers `memory` as the flat array of the transfers that fit in it, so that a tensor which lies
  // at its own offset there is never copied. Only before the slot's first transfer.
  virtual void Borrow(FlatMemory /*memory*/) {}  // NOLINT(performance-unnecessary-value-param)

  // When the last finished transfer's result had arrived, if the host knows.
  [[nodiscard]] virtual std::optional<std::chrono::steady_clock::time_point> ArrivedAt() const = 0;
};

// Members start the same transfers in the same order, and they run in that order.
//
// Calls come from one thread at a time, though not always the same one; any thread may call
// Abort(). The first failure is final: every later call returns it. Destruction never waits for a
// peer that is gone or idle, and does not spoil a transfer that this member has finished.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::unique_ptr<Slot> NewSlot() = 0;

  // `count` words of zero that packing can write, and the host can read and clear atomically at any
  // time. A GPU writes one when it gets there. They must be released before the transport is.
  virtual absl::StatusOr<NonFiniteFlags> NewAlarms(std::size_t count) = 0;

  // Packs `sources` times `scale` into `slot`, and starts the transfer without waiting for peers.
  // If the slot's last transfer was not finished, that still runs and its result is dropped; only
  // then may this call wait.
  //
  // Sources are ascending and disjoint; what they do not cover is unspecified, but never traps.
  // Only a broadcast's root has any. `scale` is 1 unless the dtype is differentiable, and is
  // applied in at least float32. Host sources have been read on return. GPU sources are read after
  // the work now queued on `producers`, and are borrowed until Finish() returns for this slot.
  virtual absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                             double scale, std::span<const Stream> producers) = 0;

  // Unpacks the result times `scale` into `destinations`, which are ascending and disjoint. Every
  // member gets the same bits. On OK, work that the caller does next sees the result: on the host
  // at once, on a GPU if it is queued on `consumer`, whose earlier work precedes the unpacking. The
  // host never waits for a GPU, unless the data is staged through it.
  virtual absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                              Stream consumer) = 0;

  // Start() and Finish() in one call. The destinations may be the sources, and are unspecified
  // after a failure.
  virtual absl::Status Run(Slot& slot, const Transfer& transfer, const Ends& ends, Stream stream);

  // The same on all members.
  [[nodiscard]] virtual Route route() const { return {}; }

  // Fails current and future calls with `cause`, or with an earlier failure. Never blocks.
  virtual void Abort(absl::Status cause) = 0;
};

struct TransportOptions {
  enum class Kind : std::uint8_t {
    kCpu,     // Host memory, over shared memory and Gloo.
    kNccl,    // GPU memory, over NCCL.
    kStaged,  // GPU memory, through the host and Gloo.
  };

  Kind kind = Kind::kCpu;
  int device = 0;  // CUDA ordinal.
  int member = 0;
  int size = 1;
  bool shared_memory = true;  // If any member refuses it, none uses it.
  // Members with equal values are on one host. Empty for this process's own. For tests.
  std::string host;
  // How long a transfer may wait for peers. More than a year counts as a year.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Gives every member's value, by member. Called only by ConnectTransport(), on its thread, the
  // same number of times on every member.
  std::function<absl::StatusOr<std::vector<std::string>>(std::string)> exchange;
  // Called about every 50 ms on a thread that waits inside the transport, with no lock held. An
  // error aborts the transport with it. May be empty.
  std::function<absl::Status()> poll;
  // Called at most once, from any thread, when the transport fails by itself rather than through
  // Abort() or `poll`, and never after its destruction. Does not block. May be empty.
  std::function<void(const absl::Status&)> on_failure;
};

// Connects to the other members, which make the same call. Fails with FAILED_PRECONDITION, naming
// what is missing, if this build or host cannot provide `options.kind`.
absl::StatusOr<std::unique_ptr<Transport>> ConnectTransport(TransportOptions options);

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_TRANSPORT_H_
