// Tests of the CUDA and NCCL doubles themselves. The GPU tests prove something only if the doubles
// catch the misuse that they claim to.
#include <unistd.h>

#include <array>
#include <functional>
#include <thread>

#include "gtest/gtest.h"
#include "tests/client/transport/harness/cuda_double.h"
#include "tests/client/transport/harness/nccl_double.h"

namespace gradsync::internal {
namespace {

// Two streams, an event, some memory and a communicator of one rank, all used correctly.
struct Rig {
  Rig() {
    cuda.SetDevice(0).IgnoreError();
    stream = NewStream();
    other = NewStream();
    event = cuda.CreateEvent().value();
    memory = cuda.MallocAsync(64, stream).value();
    nccl.get_unique_id(&id);
    nccl.comm_init_rank_config(&comm, 1, id, 0, &config);
    Settle();
  }

  Stream NewStream(unsigned flags = CudaApi::kStreamNonBlocking,
                   int priority = CudaDouble::kHighestPriority) {
    return cuda.CreateStream(flags, priority).value();
  }

  NcclResult Reduce(NcclOperation operation = NcclOperation::kSum, std::size_t count = 64) const {
    return nccl.all_reduce(memory, memory, count, NcclType::kUInt8, operation, comm, stream);
  }

  void Settle() const {
    for (NcclResult state = NcclResult::kInProgress; state == NcclResult::kInProgress;) {
      nccl.comm_get_async_error(comm, &state);
    }
  }

  NcclDouble world;
  CudaDouble& cuda = CudaDouble::Get();
  NcclApi nccl = NcclDouble::Api();
  Stream stream;
  Stream other;
  CudaEvent event;
  void* memory;
  NcclUniqueId id = {};
  NcclConfig config = {.blocking = 0};
  NcclComm comm = nullptr;
};

[[noreturn]] void Play(const std::function<void(Rig&)>& script) {
  Rig rig;
  script(rig);
  rig.cuda.Synchronize(rig.stream);
  rig.cuda.Synchronize(rig.other);
  _exit(0);
}

void ExpectBreach(const char* rule, const std::function<void(Rig&)>& script) {
  EXPECT_EXIT(Play(script), testing::ExitedWithCode(3), std::string("breach: .*") + rule);
}

TEST(DoublesTest, AcceptCorrectUse) {
  const auto script = [](Rig& rig) {
    Require(rig.Reduce() == NcclResult::kInProgress, "the call should be asynchronous");
    rig.Settle();
    rig.cuda.RecordEvent(rig.event, rig.stream).IgnoreError();
    rig.cuda.StreamWaitEvent(rig.other, rig.event).IgnoreError();
    rig.cuda.FreeAsync(rig.memory, rig.other).IgnoreError();
    rig.cuda.Synchronize(rig.stream);
    rig.nccl.comm_abort(rig.comm);
  };
  EXPECT_EXIT(Play(script), testing::ExitedWithCode(0), "");
}

TEST(DoublesTest, CatchMisuseOfNccl) {
  ExpectBreach("in progress", [](Rig& rig) {
    rig.Reduce();
    rig.Reduce();
  });
  ExpectBreach("before NCCL has launched", [](Rig& rig) {
    rig.Reduce();
    rig.cuda.RecordEvent(rig.event, rig.stream).IgnoreError();
  });
  ExpectBreach("second thread",
               [](Rig& rig) { std::thread([&] { rig.nccl.comm_abort(rig.comm); }).join(); });
  ExpectBreach("ncclAvg", [](Rig& rig) { rig.Reduce(NcclOperation{4}); });
  ExpectBreach("after its abort", [](Rig& rig) {
    rig.nccl.comm_abort(rig.comm);
    rig.Settle();
  });
  ExpectBreach("blocking communicator", [](Rig& rig) {
    NcclConfig config;
    rig.nccl.comm_init_rank_config(&rig.comm, 1, rig.id, 0, &config);
  });
  ExpectBreach("not initialised", [](Rig& rig) {
    rig.config.magic = 0;
    rig.nccl.comm_init_rank_config(&rig.comm, 1, rig.id, 0, &rig.config);
  });
}

TEST(DoublesTest, CatchMisuseOfStreamsAndEvents) {
  ExpectBreach("blocking stream", [](Rig& rig) { rig.NewStream(0); });
  ExpectBreach("low priority", [](Rig& rig) { rig.NewStream(CudaApi::kStreamNonBlocking, 0); });
  ExpectBreach("without cudaSetDevice",
               [](Rig& rig) { std::thread([&] { rig.NewStream(); }).join(); });
  ExpectBreach("another device", [](Rig& rig) {
    rig.cuda.SetDevice(1).IgnoreError();
    rig.cuda.RecordEvent(rig.event, rig.stream).IgnoreError();
  });
  ExpectBreach("never recorded",
               [](Rig& rig) { rig.cuda.StreamWaitEvent(rig.stream, rig.event).IgnoreError(); });
  ExpectBreach("never recorded", [](Rig& rig) { rig.cuda.IsComplete(rig.event).IgnoreError(); });
  ExpectBreach("destroyed event", [](Rig& rig) {
    rig.cuda.DestroyEvent(rig.event).IgnoreError();
    rig.cuda.RecordEvent(rig.event, rig.stream).IgnoreError();
  });
  ExpectBreach("destroyed stream", [](Rig& rig) {
    rig.cuda.DestroyStream(rig.stream).IgnoreError();
    rig.Reduce();
  });
  ExpectBreach("graph capture", [](Rig& rig) {
    rig.cuda.BeginCapture(rig.stream);
    rig.Reduce();
  });
  ExpectBreach("loaded at its launch", [](Rig& rig) {
    const std::int64_t word = 0;
    rig.cuda.LaunchWrite({&word, 1}, nullptr, rig.stream).IgnoreError();
  });
}

TEST(DoublesTest, CatchMisuseOfMemory) {
  ExpectBreach("freed while in use", [](Rig& rig) {
    rig.cuda.RecordEvent(rig.event, rig.stream).IgnoreError();  // Too early to cover the kernel.
    rig.Reduce();
    rig.Settle();
    rig.cuda.StreamWaitEvent(rig.other, rig.event).IgnoreError();
    rig.cuda.FreeAsync(rig.memory, rig.other).IgnoreError();
  });
  ExpectBreach("freed while in use", [](Rig& rig) {
    rig.cuda.FreeAsync(rig.memory, rig.stream).IgnoreError();
    rig.Reduce();
    rig.Settle();
  });
  ExpectBreach("beyond an allocation", [](Rig& rig) {
    rig.Reduce(NcclOperation::kSum, 65);
    rig.Settle();
  });
  ExpectBreach("cannot address", [](Rig& rig) {
    static std::array<char, 64> pageable;
    rig.memory = pageable.data();
    rig.Reduce();
    rig.Settle();
  });
}

}  // namespace
}  // namespace gradsync::internal
