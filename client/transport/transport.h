// The contract of a transport, which moves tensors between the members of a group.
//
// A *member* is a rank's number within its group, from 0. A *transfer* is one all-reduce, broadcast
// or all-gather, and has three stages:
//   1. Pack. Each member copies its source tensors, scaled, into one contiguous *flat array*.
//   2. The members run the collective on their flat arrays.
//   3. Unpack. Each member copies the result, scaled, into its destination tensors.
// Start() packs and begins the collective, and Finish() unpacks, so a transfer can overlap with
// backward. A *slot* owns the flat array in between.
//
// factory/connect_transport.h creates a transport, and support/backend.h says how to add one.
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

// A cudaStream_t. Null is the default stream. Transports of host memory ignore streams.
using Stream = void*;

// Describes one collective over a flat array. All members must give the same values, except for
// `mark`.
struct Transfer {
  enum class Kind : std::uint8_t { kAllReduce, kBroadcast, kAllGather };

  Kind kind = Kind::kAllReduce;
  // The type of the flat array's elements. Broadcasts and all-gathers copy bits, and must use
  // kUInt8. An all-reduce accepts every type except kBool and kInt16.
  DType dtype = DType::kUInt8;
  // How many elements each member contributes; may be zero. The result has as many, except in an
  // all-gather, whose result is the members' contributions end to end.
  std::int64_t count = 0;
  Reduction reduction = Reduction::kSum;  // Only for an all-reduce.
  int root = 0;                           // The member that a broadcast comes from.
  // The value that packing stores in the non-finite flag (Segment::non_finite_flag) of a source
  // that holds NaN or infinity. A GPU may set a flag several steps later, so the caller uses a new
  // mark for each backward to tell which one was at fault. Zero turns the check off.
  std::uint32_t mark = 0;
  // If true, the tensors are float32, and only the flat array has `dtype`, which must be float16 or
  // bfloat16. Packing rounds the values, and unpacking widens them again.
  bool narrowed = false;
};

// The arguments of Transport::Run(): the tensors that a transfer reads and writes, and the scales
// that Start() and Finish() would take.
struct TransferTensors {
  std::span<const Segment> sources;
  std::span<const Segment> destinations;
  double pack_scale = 1;
  double unpack_scale = 1;
};

// How a transport reaches the other members. Both flags are false for a transport of GPU memory,
// and for one that uses the framework's process group.
struct Route {
  bool shared_memory = false;  // Members on the same host exchange data through shared memory.
  bool gloo = false;           // Some or all of the data travels over our own Gloo connections.
  // For people: why members on one host could not share memory. Empty if nothing prevented that.
  std::string obstacle;
  // ProcessGroup::backend(), if the framework's process group moves the data. Otherwise empty.
  std::string process_group = {};

  // Whether all data goes through shared memory. Transport::Run() then needs no flat array, and
  // costs less than an early Start() and a later Finish().
  [[nodiscard]] bool is_direct() const { return shared_memory && !gloo; }
};

// Points to the first of an array of flags; see Transport::NewNonFiniteFlags().
using NonFiniteFlags = std::shared_ptr<std::uint32_t>;

// Memory that the caller lends to a slot as its flat array. It is host memory or GPU memory,
// whichever the transport moves. The deleter of `data` may run on any thread.
struct FlatMemory {
  std::shared_ptr<std::byte> data;
  std::int64_t bytes = 0;
};

// Owns the flat array of one transfer at a time. The array grows as needed, and is kept for the
// slot's next transfer. A slot must be destroyed before its transport, but may be destroyed while
// its transfer is in flight.
class Slot {
 public:
  virtual ~Slot() = default;

  // Offers `memory` as the flat array of every transfer that fits in it. A tensor that already lies
  // at its segment's offset in `memory` is then not copied. A transport may ignore the offer. Call
  // this only before the slot's first transfer.
  virtual void Borrow(FlatMemory /*memory*/) {}  // NOLINT(performance-unnecessary-value-param)

  // Allocates the flat array for `transfer` now, if the memory is the framework's. Start() would
  // otherwise do that. An error here is not final, so a script can recover from a lack of memory.
  virtual absl::Status Reserve(const Transfer& /*transfer*/) { return absl::OkStatus(); }

  // When the result of the last finished transfer arrived, which may be long before Finish() was
  // called. Absent if the host cannot know, as with NCCL.
  [[nodiscard]] virtual std::optional<std::chrono::steady_clock::time_point> ArrivedAt() const = 0;
};

// One member's connection to its group. All members must start the same transfers in the same
// order, and the transfers run in that order.
//
// Threading: calls come from one thread at a time, though not always the same thread. Any thread
// may call Abort() at any time.
//
// Errors: the first failure is final, and every later transfer returns it. The usual codes are:
//   UNAVAILABLE         A peer died or aborted, or the network failed.
//   DEADLINE_EXCEEDED   A peer did not take part within TransportOptions::timeout.
//   INVALID_ARGUMENT    The arguments break a rule that is stated in this file.
//   RESOURCE_EXHAUSTED  There is no memory for the flat array.
//
// The destructor never waits for a peer that is gone or idle, and does not disturb a transfer for
// which this member's Finish() has returned.
class Transport {
 public:
  virtual ~Transport() = default;

  [[nodiscard]] virtual std::unique_ptr<Slot> NewSlot() = 0;

  // Allocates `count` non-finite flags, all zero, for use in Segment::non_finite_flag. The host may
  // read and clear a flag atomically at any time. A GPU sets a flag when it runs the packing, which
  // may be long after Start() returned. Release the flags before destroying the transport.
  virtual absl::StatusOr<NonFiniteFlags> NewNonFiniteFlags(std::size_t count) = 0;

  // Packs `sources` times `scale` into `slot`, and starts the transfer without waiting for peers.
  // If the slot's previous transfer was never finished, that transfer still runs and its result is
  // dropped. Only in that case may this call block.
  //
  // `sources` must be ascending by offset and disjoint. Elements that no source covers keep the
  // result of the slot's previous transfer, if that was as long. Otherwise they have unspecified
  // values, which are safe to compute with. In a broadcast, only the root gives sources. `scale`
  // must be 1 unless the dtype is floating-point or complex, and is applied in at least float32.
  //
  // Sources in host memory have been read when this call returns. Sources on a GPU are read after
  // the work that is now queued on the streams `producers`, and must stay valid until Finish()
  // returns for this slot.
  virtual absl::Status Start(Slot& slot, const Transfer& transfer, std::span<const Segment> sources,
                             double scale, std::span<const Stream> producers) = 0;

  // Unpacks the result of the slot's transfer, times `scale`, into `destinations`, which must be
  // ascending by offset and disjoint. Every member gets the same bits.
  //
  // In host memory, this call blocks until the destinations hold the result. On a GPU, it queues
  // the unpacking on the stream `consumer`, so work that is queued there afterwards sees the
  // result. The host first waits for the collective to complete, unless the framework's process
  // group runs it and can make the stream wait.
  virtual absl::Status Finish(Slot& slot, std::span<const Segment> destinations, double scale,
                              Stream consumer) = 0;

  // Does Start() and Finish() in one call, with `stream` as producer and consumer. The destinations
  // may be the same tensors as the sources. After a failure their contents are unspecified.
  virtual absl::Status Run(Slot& slot, const Transfer& transfer, const TransferTensors& tensors,
                           Stream stream);

  // Returns OK only if the results of all finished transfers are valid. Every member must call it.
  // NCCL needs this, because a member that aborts can complete its peers' collectives with wrong
  // data and no error.
  virtual absl::Status Confirm() { return absl::OkStatus(); }

  // The route is fixed when the transport connects, and is the same on all members.
  [[nodiscard]] virtual Route route() const { return {}; }

  // Makes current and future calls fail with `cause`, unless the transport has failed before. Never
  // blocks.
  virtual void Abort(absl::Status cause) = 0;
};

class ProcessGroup;

// The arguments of ConnectTransport().
struct TransportOptions {
  enum class Kind : std::uint8_t {
    kCpu,     // Host memory, over shared memory and Gloo.
    kNccl,    // GPU memory, over NCCL.
    kStaged,  // GPU memory, through pinned host memory and Gloo.
  };

  Kind kind = Kind::kCpu;
  int device = 0;  // The CUDA ordinal of this member's GPU. Unused for kCpu.
  int member = 0;  // This process's number in the group.
  int size = 1;    // The number of members.
  // Whether kCpu may use shared memory. If any member says no, no member uses it.
  bool shared_memory = true;
  // If given, on all members, it takes the place of our own NCCL and Gloo. With kCpu it is used
  // only if no members share memory.
  std::shared_ptr<ProcessGroup> process_group;
  // Lets tests simulate several hosts: members with equal values count as being on one host. Empty
  // means the real host.
  std::string host;
  // How long a transfer may wait for peers. A timeout of more than a year counts as a year.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);
  // Lets the members swap addresses while they connect. It takes this member's value, and returns
  // every member's value, indexed by member. It may return none if all are empty, so that Confirm()
  // costs the same in a group of any size. Only ConnectTransport() and Confirm() call it, on the
  // calling thread, and equally often on every member. Required if `size` is more than 1.
  std::function<absl::StatusOr<std::vector<std::string>>(std::string)> exchange;
  // Lets the caller end a wait, for example on Ctrl-C. A thread that is blocked in a call to the
  // transport runs this about every 50 ms, with no lock held. If it returns an error, the transport
  // is aborted with that error. May be empty.
  std::function<absl::Status()> poll;
  // Tells the caller of a failure that did not come from Abort() or `poll`, even if no call is in
  // progress. It is called at most once, on any thread, and never after the transport's
  // destruction. It must not block. May be empty.
  std::function<void(const absl::Status&)> on_failure;
};

}  // namespace gradsync::internal

#endif  // GRADSYNC_CLIENT_TRANSPORT_TRANSPORT_H_
