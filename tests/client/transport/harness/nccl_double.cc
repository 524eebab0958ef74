#include "tests/client/transport/harness/nccl_double.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstring>
#include <deque>
#include <map>
#include <set>
#include <thread>
#include <tuple>
#include <utility>

#include "client/transport/host/reduce.h"
#include "common/mutex.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/shared_memory.h"

namespace gradsync::internal {
namespace {

constexpr std::int64_t kChunkBytes = 1 << 20;

// The members have a separate barrier for each of these purposes.
enum Purpose : std::uint8_t { kInit, kConnect, kKernel, kPurposes };

// One member's state, in the memory that all members share.
struct RankState {
  std::atomic<pid_t> pid;
  std::atomic<bool> left;
  std::array<std::atomic<std::int64_t>, kPurposes> arrivals;
  Transfer transfer;
  alignas(16) std::array<std::byte, kChunkBytes> chunk;
};
using CommState = std::array<RankState, 4>;

struct World {
  std::atomic<int> comms_taken;
  std::array<CommState, 32> comms;
};

SharedMemory<World>* world = nullptr;  // Not freed at exit, when threads may still use it.
std::atomic<int> version = 22809;
std::atomic<int> aborted_count = 0;

void SleepBriefly() { std::this_thread::sleep_for(std::chrono::microseconds(100)); }

class Comm {
 public:
  Comm(CommState& ranks, int size, int rank) : ranks_(ranks), size_(size), rank_(rank) {
    ranks_[rank_].pid = getpid();
    Begin([this] { return Barrier(kInit); });
  }

  NcclResult Poll() {
    Enter();
    const NcclResult state = error_ != NcclResult::kSuccess ? error_.load() : state_.load();
    if (state == NcclResult::kSuccess) EndCall();
    return state;
  }

  NcclResult Launch(const Transfer& transfer, const void* from, void* to, Stream stream) {
    EnterIdle();
    CudaDouble::Get().BeginNcclLaunch(stream);
    launch_stream_ = stream;
    const bool first_of_kind = connected_.insert(transfer.kind).second;
    return Begin([=, this] {
      if (first_of_kind && !Barrier(kConnect)) return false;
      ++kernels_;
      CudaDouble::Get().Enqueue(stream, [=, this] {
        if (!RunKernel(transfer, static_cast<const std::byte*>(from),
                       static_cast<std::byte*>(to))) {
          while (!aborting_) SleepBriefly();
        }
        --kernels_;
      });
      return true;
    });
  }

  // Blocks until the queued kernels have run, as the real ncclCommAbort does.
  void Abort() {
    Enter();
    aborting_ = true;
    EndCall();
    while (kernels_ > 0) SleepBriefly();
    Leave();
    ++aborted_count;
  }

 private:
  void Enter() const {
    Require(std::this_thread::get_id() == owner_, "a second thread inside NCCL");
    Require(!freed_, "a use of a communicator after its abort");
    CudaDouble::Get().RequireCurrentDevice();
  }

  void EnterIdle() const {
    Enter();
    Require(!call_.joinable(), "a call while the last one is in progress");
  }

  // Runs `work` on another thread. The call counts as in progress until Poll() has reported its
  // end.
  NcclResult Begin(std::function<bool()> work) {
    state_ = NcclResult::kInProgress;
    call_ = std::thread([this, work = std::move(work)] {
      SleepBriefly();
      if (work()) state_ = NcclResult::kSuccess;
    });
    return NcclResult::kInProgress;
  }

  void EndCall() {
    if (call_.joinable()) call_.join();
    if (launch_stream_ != nullptr) CudaDouble::Get().EndNcclLaunch(launch_stream_);
    launch_stream_ = nullptr;
  }

  void Leave() {
    freed_ = true;
    ranks_[rank_].left = true;
  }

  // Waits for all members at the barrier for `purpose`. Returns false if this member is aborted or
  // a peer is gone. As in NCCL, a missing peer goes unnoticed during initialisation.
  bool Barrier(Purpose purpose) {
    const std::int64_t round = ++ranks_[rank_].arrivals[purpose];
    for (const RankState& state : std::span(ranks_).first(size_)) {
      while (true) {
        const bool gone = purpose != kInit && (state.left || kill(state.pid, 0) != 0);
        if (state.arrivals[purpose] >= round) break;
        if (gone) error_ = NcclResult::kRemoteError;
        if (gone || aborting_) return false;
        SleepBriefly();
      }
    }
    return true;
  }

  bool RunKernel(const Transfer& transfer, const std::byte* from, std::byte* to) {
    const std::int64_t bytes = transfer.count * SizeOf(transfer.dtype);
    CudaDouble::Get().Touch(from, bytes);
    CudaDouble::Get().Touch(to,
                            transfer.kind == Transfer::Kind::kAllGather ? bytes * size_ : bytes);
    for (std::int64_t done = 0; done < bytes; done += kChunkBytes) {
      if (aborting_) return false;
      const std::int64_t length = std::min(kChunkBytes, bytes - done);
      ranks_[rank_].transfer = transfer;
      std::memcpy(ranks_[rank_].chunk.data(), from + done, length);
      if (!Barrier(kKernel)) return false;
      for (int rank = 0; rank < size_; ++rank) TakeChunk(transfer, rank, to + done, length);
      if (!Barrier(kKernel)) return false;
    }
    return true;
  }

  void TakeChunk(const Transfer& transfer, int rank, std::byte* to, std::int64_t length) const {
    const auto fields = [](const Transfer& t) {
      return std::tie(t.kind, t.dtype, t.count, t.reduction, t.root);
    };
    Require(fields(ranks_[rank].transfer) == fields(transfer), "ranks at different collectives");
    const std::byte* const chunk = ranks_[rank].chunk.data();
    if (transfer.kind == Transfer::Kind::kAllGather) {
      std::memcpy(to + (rank * transfer.count * SizeOf(transfer.dtype)), chunk, length);
    } else if (rank == transfer.root) {  // An all-reduce has root 0, so it starts here too.
      std::memcpy(to, chunk, length);
    } else if (transfer.kind == Transfer::Kind::kAllReduce) {
      ReduceOnHost(transfer.dtype, transfer.reduction, chunk, to, length / SizeOf(transfer.dtype));
    }
  }

  CommState& ranks_;
  const int size_;
  const int rank_;
  const std::thread::id owner_ = std::this_thread::get_id();
  std::set<Transfer::Kind> connected_;
  Stream launch_stream_ = nullptr;
  bool freed_ = false;
  std::atomic<bool> aborting_ = false;
  std::atomic<int> kernels_ = 0;
  std::atomic<NcclResult> state_ = NcclResult::kSuccess;
  std::atomic<NcclResult> error_ = NcclResult::kSuccess;
  std::thread call_;
};

Comm& CommOf(NcclComm comm) { return *reinterpret_cast<Comm*>(comm); }

DType DTypeOf(NcclType type) {
  static const auto* const dtypes = new std::map<NcclType, DType>{
      {NcclType::kInt8, DType::kInt8},       {NcclType::kUInt8, DType::kUInt8},
      {NcclType::kInt32, DType::kInt32},     {NcclType::kInt64, DType::kInt64},
      {NcclType::kFloat16, DType::kFloat16}, {NcclType::kBFloat16, DType::kBFloat16},
      {NcclType::kFloat32, DType::kFloat32}, {NcclType::kFloat64, DType::kFloat64}};
  return dtypes->at(type);
}

Transfer TransferOf(Transfer::Kind kind, std::size_t count, NcclType type) {
  return {.kind = kind, .dtype = DTypeOf(type), .count = static_cast<std::int64_t>(count)};
}

NcclResult GetUniqueId(NcclUniqueId* id) {
  // A space is also the separator in a Communicator's introduction, which must cope with that.
  id->bytes.fill(' ');
  id->bytes.back() = static_cast<char>((*world)->comms_taken++);
  return NcclResult::kSuccess;
}

// Freed communicators stay in memory, so that a later use can be caught.
NcclResult InitRank(NcclComm* comm, int size, NcclUniqueId id, int rank, NcclConfig* config) {
  static Mutex mutex;
  static auto* const communicators = new std::deque<Comm>;
  Require(config->size == sizeof(NcclConfig) && config->magic == NcclConfig{}.magic,
          "a configuration that was not initialised");
  Require(config->blocking == 0, "a blocking communicator");
  CudaDouble::Get().RequireCurrentDevice();
  const MutexLock lock(mutex);
  CommState& ranks = (*world)->comms.at(id.bytes.back());
  *comm = reinterpret_cast<NcclComm>(&communicators->emplace_back(ranks, size, rank));
  return NcclResult::kInProgress;
}

NcclResult AllReduce(const void* from, void* to, std::size_t count, NcclType type,
                     NcclOperation operation, NcclComm comm, Stream stream) {
  Transfer transfer = TransferOf(Transfer::Kind::kAllReduce, count, type);
  if (operation == NcclOperation::kMin) {
    transfer.reduction = Reduction::kMin;
  } else if (operation == NcclOperation::kMax) {
    transfer.reduction = Reduction::kMax;
  } else {
    Require(operation == NcclOperation::kSum, "ncclAvg, or another operation that scales");
  }
  return CommOf(comm).Launch(transfer, from, to, stream);
}

NcclResult Broadcast(const void* from, void* to, std::size_t count, NcclType type, int root,
                     NcclComm comm, Stream stream) {
  Transfer transfer = TransferOf(Transfer::Kind::kBroadcast, count, type);
  transfer.root = root;
  return CommOf(comm).Launch(transfer, from, to, stream);
}

NcclResult AllGather(const void* from, void* to, std::size_t count, NcclType type, NcclComm comm,
                     Stream stream) {
  return CommOf(comm).Launch(TransferOf(Transfer::Kind::kAllGather, count, type), from, to, stream);
}

}  // namespace

NcclDouble::NcclDouble() { world = new SharedMemory<World>; }

NcclDouble::~NcclDouble() { delete std::exchange(world, nullptr); }

NcclApi NcclDouble::Api() {
  NcclApi api = {.get_unique_id = GetUniqueId,
                 .comm_init_rank_config = InitRank,
                 .all_reduce = AllReduce,
                 .broadcast = Broadcast,
                 .all_gather = AllGather};
  api.get_version = [](int* result) {
    *result = version;
    return NcclResult::kSuccess;
  };
  api.get_error_string = [](NcclResult) { return "remote process exited"; };
  api.get_last_error = [](NcclComm) { return ""; };
  api.comm_get_async_error = [](NcclComm comm, NcclResult* state) {
    *state = CommOf(comm).Poll();
    return NcclResult::kSuccess;
  };
  api.comm_abort = [](NcclComm comm) {
    CommOf(comm).Abort();
    return NcclResult::kSuccess;
  };
  return api;
}

void NcclDouble::SetVersion(int new_version) { version = new_version; }

int NcclDouble::aborted() { return aborted_count; }

}  // namespace gradsync::internal
