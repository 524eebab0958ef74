// Runs the coordinator's core against the ranks' real votes and backlogs, on one thread. A seed
// decides the order of all events. The streams delay and lose messages, and the coordinator crashes
// or stays away. The ranks vote over Unix sockets, which deliver at once, so a seed repeats a run.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "client/control/backlog.h"
#include "client/control/hello.h"
#include "common/protocol.h"
#include "server/core/coordinator.h"
#include "tests/protocol/scripted_job.h"

namespace gradsync {
namespace {

using server::Coordinator;

// A test double of a stream. `up` holds the messages on their way to the coordinator, and `down`
// those on their way to the client. Either end may be gone before the other knows.
struct FakeStream {
  std::deque<v1::AttachRequest> up;
  std::deque<v1::AttachResponse> down;
  bool opened = false;
  bool server_attached = true;
  bool client_attached = true;
  std::optional<absl::Status> end;  // The status that the client gets once `down` is empty.
};

// A rank, or the launcher.
struct Client final : internal::VoteListener {
  void OnReport(v1::AttachRequest message) override { backlog.Add(std::move(message), {}); }
  void OnDecided(std::uint32_t handle, std::uint64_t decided) override {
    backlog.Mark(handle, decided);
  }
  void OnRefused(const v1::Refusal& refusal, const v1::Operation& /*operation*/) override {
    ADD_FAILURE() << refusal.DebugString();
  }
  void OnPeerStop(const v1::Finding& finding) override { ADD_FAILURE() << finding.DebugString(); }

  internal::Backlog backlog;
  v1::AttachRequest hello;
  std::unique_ptr<internal::Links> links;
  std::unique_ptr<internal::VoteRouter> router;
  std::optional<std::uint64_t> awaited;
  std::optional<std::size_t> stream;
  bool has_had_stream = false;
  bool leaving = false;
  bool gone = false;
};

struct Faults {
  // The chance, in thousandths, that a stream breaks at each event. A crash is half as likely.
  std::uint32_t per_mille = 0;
  // The coordinator crashes after this many messages, counting both directions.
  std::optional<int> crash_after = {};
  // It never comes back after that crash.
  bool stays_away = false;
};

class Schedule {
 public:
  Schedule(std::uint32_t seed, Faults faults) : dice_(seed), faults_(faults) {
    const std::uint32_t size = 2 + dice_.Below(3);
    WorkerOptions options{
        .job = "job", .launch_id = seed % 2, .world_size = static_cast<int>(size)};
    std::map<int, int> pids;
    for (std::uint32_t rank = 0; rank < size; options.rank = static_cast<int>(++rank)) {
      scripts_.emplace_back(seed, rank, size);
      Client& client = clients_.emplace_back();
      client.hello = *internal::RankHello(options, false);
      client.hello.mutable_hello()->clear_pid_space();
      client.links = internal::Links::Open(rank, size, /*one_node=*/true).value();
      client.router = std::make_unique<internal::VoteRouter>(
          internal::VoteOptions{.rank = rank, .world_size = size, .has_store = true}, *client.links,
          client);
      client.router->LinkToParent();
      client.router->ProvideAddress(0, clients_.front().links->address());
      pids[options.rank] = 1;
    }
    clients_.emplace_back().hello = internal::LauncherHello(options, pids);
    for (Client& client : clients_) Connect(client);
  }

  void Run() {
    for (int events = 0;
         !std::all_of(clients_.begin(), clients_.end() - 1, [](auto& c) { return c.gone; });
         ++events) {
      if (testing::Test::HasFailure()) return;
      ASSERT_LT(events, 100'000) << "stuck\n" << core_->Status("").DebugString();
      Disturb();
      Move();
    }
    ExpectOneHistory(scripts_);
    const v1::GetStatusResponse status = core_->Status("");
    for (const v1::JobStatus& job : status.jobs()) ExpectTrueRecord(job);
  }

  [[nodiscard]] int messages() const { return messages_; }
  [[nodiscard]] int crashes() const { return crashes_; }

 private:
  void ExpectTrueRecord(const v1::JobStatus& job) const {
    EXPECT_NE(job.state(), v1::JOB_STATE_STOPPED) << job.DebugString();
    if (faults_.per_mille != 0 || faults_.crash_after) return;
    EXPECT_TRUE(job.gaps().empty());
    for (std::size_t rank = 0; rank < scripts_.size(); ++rank) {
      EXPECT_EQ(job.ranks(static_cast<int>(rank)).steps(),
                clients_[rank].router->Describe().steps());
    }
  }

  // Picks a process and something that it might do, and does that if it can.
  void Move() {
    const std::size_t index = dice_.Below(clients_.size());
    Client& client = clients_[index];
    const std::uint32_t move = dice_.Below(8);
    if (move < 2) return ServerReads();
    if (client.gone) return;
    if (move == 2) return WriteBatch(client);
    if (move < 5) return Receive(index);
    if (client.router != nullptr) Act(index);
  }

  void Act(std::size_t rank) {
    Client& client = clients_[rank];
    internal::VoteRouter& router = *client.router;
    router.Serve(client.links->Wait({}));
    if (client.awaited) {
      const std::optional<v1::Answer> answer = router.TakeAnswer(*client.awaited);
      if (!answer) return;
      scripts_[rank].OnAnswer(*answer);
      client.awaited.reset();
    } else if (!scripts_[rank].is_finished()) {
      const std::optional<v1::Operation> operation = scripts_[rank].Next(router);
      if (!operation) return;
      const std::uint64_t request = router.Cast(*operation);
      if (IsAwaited(*operation)) client.awaited = request;
    } else if (!router.has_pending() && !std::exchange(client.leaving, true)) {
      v1::AttachRequest goodbye;
      goodbye.mutable_goodbye();
      client.backlog.Add(goodbye, {});
    } else if (client.leaving && !client.stream) {
      Exit(rank);  // A rank does not wait for a coordinator that is away.
    }
  }

  void Exit(std::size_t rank) {
    clients_[rank].gone = true;
    v1::AttachRequest exit;
    exit.mutable_rank_exit()->set_rank(rank);
    clients_.back().backlog.Add(exit, {});
  }

  void WriteBatch(Client& client) {
    if (!client.stream) return;
    FakeStream& stream = streams_[*client.stream];
    for (v1::AttachRequest& message : client.backlog.Take({})) {
      if (!stream.end) stream.up.push_back(std::move(message));
    }
  }

  void Heartbeat(Client& client, bool is_prompted) {
    v1::AttachRequest message;
    message.mutable_heartbeat()->set_prompted(is_prompted);
    client.backlog.Add(std::move(message), {});
    WriteBatch(client);
  }

  void Connect(Client& client) {
    v1::AttachRequest hello = client.hello;
    if (std::exchange(client.has_had_stream, true)) {
      internal::CountAttempt(client.hello);
      hello = client.hello;
      if (client.router) *hello.mutable_hello()->mutable_resume() = client.router->Describe();
    }
    client.backlog.Connect(hello, {});
    client.stream = streams_.size();
    streams_.emplace_back();
    WriteBatch(client);
  }

  void Receive(std::size_t index) {
    Client& client = clients_[index];
    if (!client.stream) {
      if (!faults_.stays_away && dice_.Percent(20)) Connect(client);
      return;
    }
    FakeStream& stream = streams_[*client.stream];
    if (stream.down.empty()) {
      if (!stream.end) return;
      const absl::Status end = *stream.end;
      ASSERT_TRUE((end.ok() && client.leaving) || absl::IsUnavailable(end)) << end;
      stream.client_attached = false;
      client.stream.reset();
      client.backlog.Disconnect();
      if (end.ok()) Exit(index);
      return;
    }
    const v1::AttachResponse message = std::move(stream.down.front());
    stream.down.pop_front();
    if (message.pong().prompt()) Heartbeat(client, /*is_prompted=*/true);
    const v1::Finding& finding = message.notice().finding();
    ASSERT_LE(finding.severity(), v1::SEVERITY_NOTE) << finding.DebugString();
    Count();
  }

  void ServerReads() {
    std::vector<std::size_t> readable;
    for (std::size_t index = 0; index < streams_.size(); ++index) {
      const FakeStream& stream = streams_[index];
      // For every third stream, the coordinator never learns that the client has closed it.
      const bool notices = !stream.client_attached && index % 3 != 0;
      if (stream.server_attached && (!stream.up.empty() || notices)) readable.push_back(index);
    }
    if (readable.empty()) return;
    const std::size_t index = readable[dice_.Below(readable.size())];
    FakeStream& stream = streams_[index];
    if (!std::exchange(stream.opened, true)) Apply(core_->OnStreamOpened(index, now_));
    if (stream.up.empty()) {
      stream.server_attached = false;
      return Apply(core_->OnStreamBroken(index, now_));
    }
    v1::AttachRequest message = std::move(stream.up.front());
    stream.up.pop_front();
    Apply(core_->OnMessage(index, std::move(message), now_));
    Count();
  }

  void Apply(const server::Effects& effects) {
    for (const server::Send& send : effects.sends) {
      if (!streams_[send.stream].end) streams_[send.stream].down.push_back(send.Whole());
    }
    for (const server::Close& close : effects.closes) {
      FakeStream& stream = streams_[close.stream];
      stream.server_attached = false;
      if (!stream.end) stream.end = close.status;
    }
  }

  void Tick() {
    now_ += server::kTickInterval;
    Apply(core_->OnTick(now_));
    for (Client& client : clients_) {
      if (!client.gone && dice_.Percent(30)) Heartbeat(client, /*is_prompted=*/false);
    }
  }

  // Breaks a stream. Each end still receives a random prefix of what was on its way.
  void Break(FakeStream& stream) {
    if (!stream.client_attached) return;
    stream.up.resize(dice_.Below(stream.up.size() + 1));
    stream.down.resize(dice_.Below(stream.down.size() + 1));
    stream.end = absl::UnavailableError("broken");
  }

  void Crash() {
    ++crashes_;
    core_ = std::make_unique<Coordinator>("");
    for (FakeStream& stream : streams_) {
      Break(stream);
      stream.server_attached = false;
    }
  }

  void Count() {
    if (++messages_ == faults_.crash_after) Crash();
  }

  void Disturb() {
    if (dice_.Percent(1)) Tick();
    if (dice_.Below(2000) < faults_.per_mille) Crash();
    const Client& client = clients_[dice_.Below(clients_.size())];
    if (client.stream && dice_.Below(1000) < faults_.per_mille) Break(streams_[*client.stream]);
  }

  Dice dice_;
  Faults faults_;
  std::unique_ptr<Coordinator> core_ = std::make_unique<Coordinator>("");
  server::Time now_;
  std::vector<ScriptedRank> scripts_;
  std::deque<Client> clients_;      // The ranks, then the launcher.
  std::deque<FakeStream> streams_;  // By stream.
  int messages_ = 0;
  int crashes_ = 0;
};

class ScheduleTest : public testing::TestWithParam<std::uint32_t> {};

TEST_P(ScheduleTest, RandomBreaksAndCrashes) {
  int crashes = 0;
  for (std::uint32_t seed = GetParam() * 300; seed < (GetParam() + 1) * 300; ++seed) {
    Schedule schedule(seed, {.per_mille = (seed % 5) * 5});
    schedule.Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    crashes += schedule.crashes();
  }
  EXPECT_GT(crashes, 200);
}

TEST_P(ScheduleTest, CrashAtEachMessageInTurn) {
  for (std::uint32_t seed = GetParam() * 2; seed < (GetParam() + 1) * 2; ++seed) {
    Schedule undisturbed(seed, {});
    undisturbed.Run();
    for (int message = 1; message <= undisturbed.messages(); ++message) {
      Schedule schedule(seed, {.crash_after = message, .stays_away = seed % 2 == 0});
      schedule.Run();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", message " << message;
      ASSERT_EQ(schedule.crashes(), 1);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, ScheduleTest, testing::Range(0U, 4U));

}  // namespace
}  // namespace gradsync
