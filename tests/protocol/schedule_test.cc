// Runs the coordinator's core against the ranks' journals on one thread. A seed decides the order
// of all events. The streams delay, repeat and lose messages, and the coordinator crashes.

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

#include "client/control/hello.h"
#include "client/control/journal.h"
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
struct Client {
  internal::Journal journal;
  v1::AttachRequest hello;
  std::optional<std::size_t> stream;
  bool started = false;
  bool leaving = false;
  bool gone = false;
};

struct Faults {
  // The chance, in thousandths, that a stream breaks at each event. A crash is half as likely.
  std::uint32_t per_mille = 0;
  // The coordinator crashes after this many messages, counting both directions.
  std::optional<int> crash_after = {};
};

class Schedule {
 public:
  Schedule(std::uint32_t seed, Faults faults) : dice_(seed), faults_(faults) {
    const std::uint32_t size = 2 + dice_.Below(3);
    WorkerOptions options{
        .job = "job", .launch_id = seed % 2, .world_size = static_cast<int>(size)};
    std::map<int, int> pids;
    for (; options.rank < options.world_size; ++options.rank) {
      scripts_.emplace_back(seed, options.rank, size);
      clients_.push_back({.hello = *internal::RankHello(options, false)});
      clients_.back().hello.mutable_hello()->clear_pid_space();
      pids[options.rank] = 1;
    }
    clients_.push_back({.hello = internal::LauncherHello(options, pids)});
  }

  void Run() {
    int idle_ticks = 0;
    while (!std::all_of(clients_.begin(), clients_.end() - 1, [](auto& c) { return c.gone; })) {
      if (testing::Test::HasFailure()) return;
      Disturb();
      if (Move()) continue;
      ASSERT_LT(++idle_ticks, 200) << "deadlock\n" << core_->Status("").DebugString();
      Tick();
    }
    ExpectOneHistory(scripts_);
  }

  int messages() const { return messages_; }
  int crashes() const { return crashes_; }

 private:
  // Picks one of the events that could happen next, and carries it out. Returns false if there is
  // none.
  bool Move() {
    std::vector<std::pair<bool, std::size_t>> moves;
    for (std::size_t index = 0; index < streams_.size(); ++index) {
      const FakeStream& stream = streams_[index];
      // For every third stream, the coordinator never learns that the client has closed it.
      const bool notices = !stream.client_attached && index % 3 != 0;
      if (stream.server_attached && (!stream.up.empty() || notices))
        moves.emplace_back(true, index);
    }
    for (std::size_t index = 0; index < clients_.size(); ++index) {
      if (CanReceive(clients_[index]) || CanAct(index)) moves.emplace_back(false, index);
    }
    if (moves.empty()) return false;
    const auto [at_server, index] = moves[dice_.Below(moves.size())];
    if (at_server) {
      ServerReads(index);
    } else if (CanAct(index) && (!CanReceive(clients_[index]) || dice_.Percent(50))) {
      Act(index);
    } else {
      Receive(index);
    }
    return true;
  }

  bool CanAct(std::size_t index) const {
    const Client& client = clients_[index];
    return client.started && index < scripts_.size() && !client.leaving &&
           !client.journal.awaits_answer();
  }

  bool CanReceive(const Client& client) const {
    if (client.gone) return false;
    return !client.stream || !streams_[*client.stream].down.empty() || streams_[*client.stream].end;
  }

  void Act(std::size_t rank) {
    std::optional<v1::AttachRequest> message = scripts_[rank].Next();
    if (!message) message.emplace().mutable_goodbye();
    clients_[rank].leaving = message->has_goodbye();
    Send(clients_[rank], *std::move(message));
  }

  void Send(Client& client, v1::AttachRequest message) {
    client.journal.Record(message);
    if (!client.stream || streams_[*client.stream].end) return;
    std::deque<v1::AttachRequest>& up = streams_[*client.stream].up;
    if (message.has_operation() && dice_.Percent(5)) up.push_back(message);
    up.push_back(std::move(message));
  }

  void Heartbeat(Client& client) {
    v1::AttachRequest message;
    client.journal.AddMarks(*message.mutable_heartbeat());
    if (client.started) Send(client, std::move(message));
  }

  void Connect(Client& client) {
    std::vector<v1::AttachRequest> opening{client.hello};
    if (std::exchange(client.started, true) || &client == &clients_.back()) {
      internal::CountAttempt(client.hello);
      opening = client.journal.Replay(client.hello, {});
    }
    client.stream = streams_.size();
    streams_.push_back({.up = {opening.begin(), opening.end()}});
  }

  void Receive(std::size_t index) {
    Client& client = clients_[index];
    if (!client.stream) return Connect(client);
    FakeStream& stream = streams_[*client.stream];
    if (stream.down.empty()) {
      const absl::Status end = stream.end.value_or(absl::UnknownError(""));
      ASSERT_TRUE((end.ok() && client.leaving) || absl::IsUnavailable(end)) << end;
      stream.client_attached = false;
      client.stream.reset();
      client.gone = end.ok();
      v1::AttachRequest exit;
      exit.mutable_rank_exit()->set_rank(index);
      if (client.gone) Send(clients_.back(), exit);
      return;
    }
    const v1::AttachResponse message = stream.down.front();
    // Sometimes leave the message in the stream, so that it is delivered twice.
    if (!dice_.Percent(5)) stream.down.pop_front();
    if (message.has_answer() && client.journal.OnAnswer(message.answer())) {
      scripts_[index].OnAnswer(message.answer());
    }
    client.journal.OnPong(message.pong());
    if (message.pong().prompt()) Heartbeat(client);
    if (message.has_notice()) {
      const v1::Finding& finding = message.notice().finding();
      ASSERT_EQ(finding.severity(), v1::SEVERITY_NOTE) << finding.DebugString();
    }
    Count();
  }

  void ServerReads(std::size_t index) {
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
      if (dice_.Percent(30)) Heartbeat(client);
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
    if (dice_.Percent(2)) Tick();
    // Stop injecting faults eventually, or the job might never finish.
    if (messages_ > 2000) return;
    if (dice_.Below(2000) < faults_.per_mille) Crash();
    const Client& client = clients_[dice_.Below(clients_.size())];
    if (client.stream && dice_.Below(1000) < faults_.per_mille) Break(streams_[*client.stream]);
  }

  Dice dice_;
  Faults faults_;
  std::unique_ptr<Coordinator> core_ = std::make_unique<Coordinator>("");
  server::Time now_;
  std::vector<ScriptedRank> scripts_;
  std::vector<Client> clients_;     // The ranks, then the launcher.
  std::deque<FakeStream> streams_;  // By stream.
  int messages_ = 0;
  int crashes_ = 0;
};

class ScheduleTest : public testing::TestWithParam<std::uint32_t> {};

TEST_P(ScheduleTest, RandomBreaksAndCrashes) {
  int crashes = 0;
  for (std::uint32_t seed = GetParam() * 500; seed < (GetParam() + 1) * 500; ++seed) {
    Schedule schedule(seed, {.per_mille = (seed % 5) * 15});
    schedule.Run();
    ASSERT_FALSE(HasFailure()) << "seed " << seed;
    crashes += schedule.crashes();
  }
  EXPECT_GT(crashes, 500);
}

TEST_P(ScheduleTest, CrashAtEachMessageInTurn) {
  for (std::uint32_t seed = GetParam() * 3; seed < (GetParam() + 1) * 3; ++seed) {
    Schedule undisturbed(seed, {});
    undisturbed.Run();
    for (int message = 1; message <= undisturbed.messages(); ++message) {
      Schedule schedule(seed, {.crash_after = message});
      schedule.Run();
      ASSERT_FALSE(HasFailure()) << "seed " << seed << ", message " << message;
      ASSERT_EQ(schedule.crashes(), 1);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seeds, ScheduleTest, testing::Range(0U, 4U));

}  // namespace
}  // namespace gradsync
