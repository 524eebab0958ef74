// Measures the CPU time and peak memory that gradsyncd needs for a simulated job. Each rank has a
// connection of its own and speaks the real protocol, about a model of 1,000 parameters. Prints one
// line of JSON.
//
//   coordinator_load GRADSYNCD RANKS SECONDS [--beside-echo]
//
// The job takes ten steps a second. With the option, a bare gRPC echo server then gets the same
// steps and heartbeats one by one. It echoes a step once every rank has sent it, which is the least
// that a coordinator would have to do if ranks waited for it.
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <ctime>
#include <deque>
#include <fstream>
#include <functional>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "bench/simulated_job.h"
#include "common/mutex.h"

namespace gradsync {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kParameters = 1000;
constexpr int kStepsPerSecond = SimulatedJob::kStepsPerSecond;
constexpr int kConnectingAtOnce = 64;

[[noreturn]] void Fail(const std::string& why) {
  std::cerr << "coordinator_load: " << why << '\n';
  _exit(1);
}

double SecondsSince(Clock::time_point began) {
  return std::chrono::duration<double>(Clock::now() - began).count();
}

// Whether an encoded message is a step's report. A report has a bit for each parameter, so it is
// longer than a heartbeat.
bool IsStep(const grpc::ByteBuffer& bytes) { return bytes.Length() > kParameters / 8; }

// A server that sends each message back, as a baseline for the cost of gRPC itself. It uses gRPC's
// callback API, as gradsyncd does.
class EchoService final : public grpc::CallbackGenericService {
 public:
  // The server keeps step reports until it has `batch` of them, and then echoes them all.
  explicit EchoService(std::size_t batch) : batch_(batch) {}

 private:
  class Stream final : public grpc::ServerGenericBidiReactor {
   public:
    explicit Stream(EchoService& service) : service_(service) { StartRead(&bytes_); }
    void Reply() { StartWrite(&bytes_); }

    void OnReadDone(bool ok) override {
      if (!ok) return Finish(grpc::Status::OK);
      IsStep(bytes_) ? service_.AddToBatch(*this) : Reply();
    }
    void OnWriteDone(bool ok) override { ok ? StartRead(&bytes_) : Finish(grpc::Status::OK); }
    void OnDone() override { delete this; }

   private:
    EchoService& service_;
    grpc::ByteBuffer bytes_;
  };

  grpc::ServerGenericBidiReactor* CreateReactor(
      grpc::GenericCallbackServerContext* /*context*/) override {
    return new Stream(*this);
  }

  void AddToBatch(Stream& stream) {
    std::vector<Stream*> due;
    {
      const MutexLock lock(mutex_);
      waiting_.push_back(&stream);
      if (waiting_.size() == batch_) due.swap(waiting_);
    }
    for (Stream* each : due) each->Reply();
  }

  const std::size_t batch_;
  Mutex mutex_;
  std::vector<Stream*> waiting_ ABSL_GUARDED_BY(mutex_);
};

void ServeEcho(std::size_t batch) {
  EchoService service(batch);
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterCallbackGenericService(&service)
                          .BuildAndStart();
  std::cout << "listening on 127.0.0.1:" << port << '\n' << std::flush;
  server->Wait();
}

// A server in a child process, which ends when this process does. It forks, so it must be created
// before this process uses gRPC.
class Server {
 public:
  explicit Server(const std::function<void()>& serve) {
    std::array<int, 2> ends = {};
    pid_ = pipe(ends.data()) == 0 ? fork() : -1;
    if (pid_ < 0) Fail("cannot start a server");
    if (pid_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGTERM);
      dup2(ends[1], STDOUT_FILENO);
      serve();
      _exit(1);
    }
    close(ends[1]);
    std::ifstream said(absl::StrCat("/dev/fd/", ends[0]));
    if (!(said >> address_ >> address_ >> address_)) Fail("a server did not start");
  }

  [[nodiscard]] const std::string& address() const { return address_; }

  [[nodiscard]] double CpuSeconds() const {
    clockid_t clock = 0;
    timespec used = {};
    if (clock_getcpuclockid(pid_, &clock) != 0 || clock_gettime(clock, &used) != 0) {
      Fail("a server has ended");
    }
    return static_cast<double>(used.tv_sec) + (static_cast<double>(used.tv_nsec) / 1e9);
  }

  // Reads a memory figure, such as "VmRSS:", from the server's /proc/PID/status.
  [[nodiscard]] double Kibibytes(const std::string& field) const {
    std::ifstream status(absl::StrCat("/proc/", pid_, "/status"));
    double value = 0;
    for (std::string word; status >> word && word != field;) continue;
    status >> value;
    return value;
  }

 private:
  pid_t pid_ = -1;
  std::string address_;
};

grpc::ByteBuffer Encode(const v1::AttachRequest& request) {
  const grpc::Slice bytes(request.SerializeAsString());
  return {&bytes, 1};
}

// One simulated rank's connection. Each tag that it puts on the completion queue points to a
// Handler, which the queue's reader must call.
class Stream {
 public:
  using Handler = std::function<void(bool ok)>;

  Stream(const std::string& address, grpc::CompletionQueue& queue,
         std::function<void(grpc::ByteBuffer&)> receive)
      : on_read_([this, receive = std::move(receive)](bool ok) {
          if (!ok) return;
          receive(read_);
          call_->Read(&read_, &on_read_);
        }) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
    grpc::GenericStub stub(grpc::CreateCustomChannel(
        "ipv4:" + address, grpc::InsecureChannelCredentials(), arguments));
    call_ = stub.PrepareCall(&context_, "/gradsync.v1.WorkerService/Attach", &queue);
    call_->StartCall(&on_start_);
  }

  void Write(const grpc::ByteBuffer& bytes) {
    unsent_.push_back(bytes);
    if (!writing_) on_written_(true);
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
  grpc::ByteBuffer read_;
  std::deque<grpc::ByteBuffer> unsent_;
  bool writing_ = true;
  Handler on_read_;
  Handler on_written_ = [this](bool ok) {
    writing_ = !ok || !unsent_.empty();
    if (!ok || unsent_.empty()) return;
    call_->Write(unsent_.front(), &on_written_);
    unsent_.pop_front();
  };
  Handler on_start_ = [this](bool ok) {
    if (!ok) Fail("cannot connect");
    call_->Read(&read_, &on_read_);
    on_written_(true);
  };
};

// Drives all the ranks of one simulated job from a single thread.
class Load {
 public:
  explicit Load(std::uint32_t ranks) : ranks_(ranks), job_(ranks, kParameters) {}

  void Connect(const Server& coordinator, const Server* echo) {
    const grpc::ByteBuffer start = Encode(job_.Start());
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      Stream& stream = real_.emplace_back(coordinator.address(), queue_,
                                          [this](grpc::ByteBuffer& bytes) { Receive(bytes); });
      stream.Write(Encode(job_.Hello(rank)));
      stream.Write(start);
      if (echo != nullptr) {
        echoed_.emplace_back(echo->address(), queue_, [this](const grpc::ByteBuffer& bytes) {
          replies_ += IsStep(bytes) ? 1 : 0;
        });
      }
      RunUntil([&] { return welcomed_ + kConnectingAtOnce > rank; });
    }
    RunUntil([&] { return welcomed_ == ranks_; });
    real_.front().Write(Encode(job_.NewPlan()));
  }

  // Sends each rank's batch of one second, with the ranks spread evenly over that second.
  void RunSecond() {
    const grpc::ByteBuffer batch = Encode(job_.NextSecond());
    const Clock::time_point began = Clock::now();
    replies_ = 0;
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      RunUntil([&] { return SecondsSince(began) * ranks_ >= rank; });
      real_[rank].Write(batch);
    }
    RunUntil([&] { return replies_ == ranks_; });
  }

  void RunSecondOfEcho() {
    const grpc::ByteBuffer step = Encode(job_.Step());
    const grpc::ByteBuffer heartbeat = Encode(SimulatedJob::Heartbeat());
    const Clock::time_point began = Clock::now();
    for (std::uint32_t number = 0; number < kStepsPerSecond; ++number) {
      replies_ = 0;
      for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
        if (rank % kStepsPerSecond == number) echoed_[rank].Write(heartbeat);
        echoed_[rank].Write(step);
      }
      RunUntil([&] {
        return replies_ == ranks_ && SecondsSince(began) * kStepsPerSecond >= number + 1;
      });
    }
  }

  // Seconds from a rank's error until all the others know that the job has been stopped.
  double TimeStop() {
    v1::AttachRequest goodbye;
    goodbye.mutable_goodbye()->set_error("out of memory");
    const grpc::ByteBuffer step = Encode(job_.Step());
    for (std::uint32_t rank = 1; rank < ranks_; ++rank) real_[rank].Write(step);
    const Clock::time_point began = Clock::now();
    expects_stop_ = true;
    real_.front().Write(Encode(goodbye));
    RunUntil([&] { return stopped_ >= ranks_ - 1; });
    return SecondsSince(began);
  }

 private:
  void Receive(grpc::ByteBuffer& bytes) {
    grpc::Slice whole;
    v1::AttachResponse response;
    if (!bytes.DumpToSingleSlice(&whole).ok() ||
        !response.ParseFromArray(whole.begin(), static_cast<int>(whole.size()))) {
      Fail("a response does not parse");
    }
    if (response.has_welcome()) ++welcomed_;
    if (response.has_pong()) ++replies_;
    if (!response.has_notice()) return;
    const v1::Finding& finding = response.notice().finding();
    if (!expects_stop_ || finding.kind() != v1::FINDING_KIND_RANK_LEFT) {
      Fail("an unexpected finding: " + finding.summary());
    }
    ++stopped_;
  }

  void RunUntil(const std::function<bool()>& done) {
    const Clock::time_point began = Clock::now();
    while (!done()) {
      if (Clock::now() - began > std::chrono::minutes(1)) Fail("no answer within a minute");
      void* tag = nullptr;
      bool ok = false;
      const auto soon = std::chrono::system_clock::now() + std::chrono::milliseconds(1);
      if (queue_.AsyncNext(&tag, &ok, soon) == grpc::CompletionQueue::GOT_EVENT) {
        (*static_cast<Stream::Handler*>(tag))(ok);
      }
    }
  }

  const std::uint32_t ranks_;
  SimulatedJob job_;
  grpc::CompletionQueue queue_;
  std::deque<Stream> real_;
  std::deque<Stream> echoed_;
  std::uint32_t welcomed_ = 0;
  std::uint32_t replies_ = 0;
  std::uint32_t stopped_ = 0;
  bool expects_stop_ = false;
};

[[noreturn]] void Measure(const char* gradsyncd, std::uint32_t ranks, int rounds, bool with_echo) {
  const Server coordinator([&, owner = std::to_string(getpid())] {
    execl(gradsyncd, gradsyncd, "--listen", "127.0.0.1:0", "--owner-pid", owner.c_str(), nullptr);
  });
  const Server echo([&] { ServeEcho(ranks); });
  const double idle_memory = coordinator.Kibibytes("VmRSS:");
  const double idle_echo_memory = echo.Kibibytes("VmRSS:");
  Load load(ranks);
  load.Connect(coordinator, with_echo ? &echo : nullptr);
  load.RunSecond();

  std::vector<double> cpu_seconds;
  std::vector<double> echo_cpu_seconds;
  for (int round = 0; round < rounds; ++round) {
    double before = coordinator.CpuSeconds();
    load.RunSecond();
    cpu_seconds.push_back((coordinator.CpuSeconds() - before) / kStepsPerSecond);
    if (!with_echo) continue;
    before = echo.CpuSeconds();
    load.RunSecondOfEcho();
    echo_cpu_seconds.push_back((echo.CpuSeconds() - before) / kStepsPerSecond);
  }
  std::cout << R"({"ranks": )" << ranks << R"(, "cpu_seconds": [)"
            << absl::StrJoin(cpu_seconds, ", ") << R"(], "echo_cpu_seconds": [)"
            << absl::StrJoin(echo_cpu_seconds, ", ") << R"(], "KiB_per_rank": )"
            << (coordinator.Kibibytes("VmHWM:") - idle_memory) / ranks
            << R"(, "echo_KiB_per_rank": )"
            << (echo.Kibibytes("VmHWM:") - idle_echo_memory) / ranks;
  std::cout << R"(, "stop_seconds": )" << load.TimeStop() << "}\n" << std::flush;
  _exit(0);  // Closing thousands of streams in order would take longer than the benchmark.
}

}  // namespace
}  // namespace gradsync

int main(int argc, char** argv) {
  std::uint32_t ranks = 0;
  int rounds = 0;
  const bool with_echo = argc == 5 && std::string(argv[4]) == "--beside-echo";
  if ((argc != 4 && !with_echo) || !absl::SimpleAtoi(argv[2], &ranks) || ranks < 2 ||
      !absl::SimpleAtoi(argv[3], &rounds) || rounds < 1) {
    std::cerr << "usage: coordinator_load GRADSYNCD RANKS SECONDS [--beside-echo]\n";
    return 2;
  }
  rlimit files = {};
  getrlimit(RLIMIT_NOFILE, &files);
  files.rlim_cur = files.rlim_max;
  setrlimit(RLIMIT_NOFILE, &files);
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  gradsync::Measure(argv[1], ranks, rounds, with_echo);
}
