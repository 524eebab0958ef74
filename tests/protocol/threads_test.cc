// Runs the scripted jobs through real coordinator clients and the real dispatcher, with all their
// threads. The channels are in memory, because gRPC would flood TSan with false reports.

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "client/control/group_client.h"
#include "client/control/hello.h"
#include "common/mutex.h"
#include "common/protocol.h"
#include "server/service/dispatcher.h"
#include "tests/protocol/scripted_job.h"

namespace gradsync {
namespace {

using internal::CoordinatorClient;
using server::Dispatcher;

// Carries the coordinator's messages to one client.
class Pipe final : public server::Outbox {
 public:
  void Enqueue(server::EncodedResponse bytes) override {
    v1::AttachResponse message;
    EXPECT_TRUE(message.ParseFromString(bytes.own + (bytes.shared ? *bytes.shared : "")));
    const MutexLock lock(mutex_);
    if (!end_) messages_.push_back(std::move(message));
  }
  void EnqueueClose(absl::Status status) override {
    const MutexLock lock(mutex_);
    if (!end_) end_ = std::move(status);
  }
  void Flush() override { changed_.NotifyAll(); }

  // Ends the stream with an error, and drops the messages that have not been read.
  void Break() {
    const MutexLock lock(mutex_);
    messages_.clear();
    end_ = absl::UnavailableError("broken");
    changed_.NotifyAll();
  }

  bool Read(v1::AttachResponse& message) {
    const MutexLock lock(mutex_);
    while (!end_ && messages_.empty()) changed_.Wait(mutex_);
    if (messages_.empty()) return false;
    message = std::move(messages_.front());
    messages_.pop_front();
    return true;
  }

  // Returns a new status. A copy would share a reference count that Abseil's library updates, where
  // TSan cannot see it.
  std::optional<absl::Status> end() {
    const MutexLock lock(mutex_);
    return end_ ? std::optional(absl::Status(end_->code(), end_->message())) : std::nullopt;
  }

 private:
  Mutex mutex_;
  ConditionVariable changed_;
  std::deque<v1::AttachResponse> messages_ ABSL_GUARDED_BY(mutex_);
  std::optional<absl::Status> end_ ABSL_GUARDED_BY(mutex_);
};

// A test double of the network. It breaks streams at random, and sometimes replaces the coordinator
// with a new one, as a crash and a restart would.
class Network {
 public:
  explicit Network(std::uint32_t seed) : dice_(seed) {}

  std::unique_ptr<internal::Channel> Dial() {
    const MutexLock lock(mutex_);
    return std::make_unique<MemoryChannel>(*this, coordinator_,
                                           pipes_.emplace_back(std::make_shared<Pipe>()));
  }

  void Tick() {
    std::shared_ptr<Dispatcher> coordinator;
    {
      const MutexLock lock(mutex_);
      coordinator = coordinator_;
    }
    coordinator->Tick();
  }

  int faults() {
    const MutexLock lock(mutex_);
    return faults_;
  }

 private:
  class MemoryChannel final : public internal::Channel {
   public:
    MemoryChannel(Network& network, std::shared_ptr<Dispatcher> coordinator,
                  const std::shared_ptr<Pipe>& pipe)
        : network_(network),
          coordinator_(std::move(coordinator)),
          pipe_(pipe),
          stream_(coordinator_->Open(pipe)) {}
    ~MemoryChannel() override { coordinator_->OnBroken(stream_); }

    bool Write(const v1::AttachRequest& request, bool /*more*/) override {
      if (pipe_->end()) return false;
      coordinator_->OnMessage(stream_, request);
      network_.Disturb(*pipe_);
      return true;
    }
    bool Read(v1::AttachResponse& response) override { return pipe_->Read(response); }
    absl::Status Finish() override { return pipe_->end().value_or(absl::UnknownError("")); }
    void Cancel() override { pipe_->Break(); }

   private:
    Network& network_;
    const std::shared_ptr<Dispatcher> coordinator_;
    const std::shared_ptr<Pipe> pipe_;
    const server::StreamId stream_;
  };

  static std::shared_ptr<Dispatcher> NewCoordinator() { return std::make_shared<Dispatcher>(); }

  void Disturb(Pipe& pipe) {
    const MutexLock lock(mutex_);
    if (faults_ >= 6 || !dice_.Percent(20)) return;
    ++faults_;
    if (dice_.Percent(50)) return pipe.Break();
    for (const std::shared_ptr<Pipe>& each : std::exchange(pipes_, {})) each->Break();
    coordinator_ = NewCoordinator();
  }

  Mutex mutex_;
  Dice dice_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<Dispatcher> coordinator_ ABSL_GUARDED_BY(mutex_) = NewCoordinator();
  std::vector<std::shared_ptr<Pipe>> pipes_ ABSL_GUARDED_BY(mutex_);
  int faults_ ABSL_GUARDED_BY(mutex_) = 0;
};

void Play(ScriptedRank& script, CoordinatorClient& client) {
  while (!script.is_finished()) {
    const std::optional<v1::Operation> operation =
        client.vote().With([&](internal::VoteRouter& router) { return script.Next(router); });
    if (!operation) continue;
    const std::uint64_t request = client.Submit(*operation);
    if (!IsAwaited(*operation)) continue;
    const auto take = [&](internal::VoteRouter& router) {
      const std::optional<v1::Answer> answer = router.TakeAnswer(request);
      if (answer) script.OnAnswer(*answer);
      return answer.has_value();
    };
    ASSERT_EQ(client.Await(operation->group(), take), absl::OkStatus());
  }
}

// A test double of a coordinator that welcomes a rank, and then reads nothing more.
class DeafChannel final : public internal::Channel {
 public:
  bool Write(const v1::AttachRequest& request, bool /*more*/) override {
    if (request.has_hello()) return true;
    ended_.wait(false);
    return false;
  }
  bool Read(v1::AttachResponse& response) override {
    response.mutable_welcome();
    if (!std::exchange(welcomed_, true)) return true;
    ended_.wait(false);
    return false;
  }
  absl::Status Finish() override { return absl::CancelledError(""); }
  void Cancel() override {
    ended_ = true;
    ended_.notify_all();
  }

 private:
  bool welcomed_ = false;
  std::atomic<bool> ended_ = false;
};

TEST(CoordinatorClientTest, CoordinatorThatDoesNotReadLosesItsStreamAndHoldsNothingUp) {
  std::atomic<int> dials = 0;
  const auto dial = [&](const auto& /*options*/, auto /*timeout*/) {
    ++dials;
    return std::make_unique<DeafChannel>();
  };
  const auto client = CoordinatorClient::ForRank({.job = "job", .summary = false}, {dial});
  ASSERT_EQ(client.status(), absl::OkStatus());
  const auto group = internal::GroupClient::Open(*client, "world", {0}, {});
  while (dials < 2)
    ASSERT_EQ((*group)->Exchange(std::string(1 << 16, 'x')).status(), absl::OkStatus());
  (*client)->Close("no need to wait for long");
}

TEST(DispatcherTest, WaitForTheDiskHoldsUpNoOtherEvent) {
  std::atomic<bool> is_waiting = false;
  std::atomic<bool> is_stored = false;
  Dispatcher dispatcher({}, [&](const auto& /*records*/) {
    return [&] {
      is_waiting = true;
      is_waiting.notify_all();
      is_stored.wait(false);
    };
  });
  const std::jthread slow([&] {
    dispatcher.OnMessage(dispatcher.Open(std::make_shared<Pipe>()),
                         *internal::RankHello({.job = "slow"}, false));
  });
  is_waiting.wait(false);
  EXPECT_EQ(dispatcher.Inspect([](const auto& core) { return core.Summaries("").size(); }), 1);
  is_stored = true;
  is_stored.notify_all();
}

// Runs the job of `seed`, and returns how many broken streams and crashes it went through.
int RunJob(std::uint32_t seed) {
  constexpr int kRanks = 3;
  Network network(seed);
  const std::jthread clock([&](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::sleep_for(std::chrono::milliseconds(2))) {
      network.Tick();
    }
  });
  const internal::Embedding embedding{
      .dial = [&](const auto& /*options*/, auto /*timeout*/) { return network.Dial(); },
      .one_node = true};
  const WorkerOptions job{.job = "job",
                          .launch_id = 1,
                          .world_size = kRanks,
                          .timeout = std::chrono::seconds(60),
                          .policies = ""};
  const auto launcher =
      CoordinatorClient::ForLauncher(job, {{0, 1}, {1, 1}, {2, 1}}, embedding.dial);
  EXPECT_EQ(launcher.status(), absl::OkStatus());

  std::vector<ScriptedRank> scripts;
  scripts.reserve(kRanks);
  std::vector<std::jthread> ranks;
  for (int rank = 0; launcher.ok() && rank < kRanks; ++rank) {
    ranks.emplace_back([&, rank, &script = scripts.emplace_back(seed, rank, kRanks)] {
      WorkerOptions options = job;
      options.rank = rank;
      const auto client = CoordinatorClient::ForRank(options, embedding);
      ASSERT_EQ(client.status(), absl::OkStatus());
      (*client)->SetConcurrent(false);
      Play(script, **client);
      (*client)->Close();
      v1::AttachRequest exit;
      exit.mutable_rank_exit()->set_rank(rank);
      (*launcher)->Send(exit);
    });
  }
  ranks.clear();
  if (!testing::Test::HasFailure()) ExpectOneHistory(scripts);
  return network.faults();
}

class ThreadsTest : public testing::TestWithParam<std::uint32_t> {};

TEST_P(ThreadsTest, JobsSurviveBreaksAndCrashes) {
  int faults = 0;
  for (std::uint32_t seed = GetParam() * 100; seed < (GetParam() + 1) * 100; ++seed) {
    faults += RunJob(seed);
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
  }
  EXPECT_GT(faults, 100);
}

INSTANTIATE_TEST_SUITE_P(Seeds, ThreadsTest, testing::Range(0U, 4U));

}  // namespace
}  // namespace gradsync
