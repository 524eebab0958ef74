// Drives the core with a fake clock, and keeps what each stream was sent. Messages are written in
// protobuf's text format.
#ifndef GRADSYNC_TESTS_SERVER_CORE_HARNESS_H_
#define GRADSYNC_TESTS_SERVER_CORE_HARNESS_H_

#include <google/protobuf/text_format.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "common/finding_text.h"
#include "common/policy.h"
#include "common/protocol.h"
#include "server/core/coordinator.h"
#include "tests/client/vote/voting_group.h"

namespace gradsync::server {

template <typename Message>
Message Parse(const std::string& text) {
  Message message;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

// All that the coordinator has sent to one stream, and the answers that its rank has from the vote.
struct Inbox {
  bool welcomed = false;
  std::deque<v1::Answer> answers;
  std::vector<v1::Notice> notices;
  int prompts = 0;
  int stack_requests = 0;
  bool closed = false;
  absl::Status status;
};

class Harness {
 public:
  StreamId Open() {
    Apply(core_.OnStreamOpened(++last_stream_, now_));
    return last_stream_;
  }

  // Opens a stream that sends heartbeats until Freeze().
  StreamId Connect(const std::string& hello) {
    const StreamId stream = Open();
    Send(stream, hello);
    beating_.insert(stream);
    return stream;
  }

  void Send(StreamId stream, v1::AttachRequest message) {
    Apply(core_.OnMessage(stream, std::move(message), now_));
  }
  void Send(StreamId stream, const std::string& text) {
    Send(stream, Parse<v1::AttachRequest>(text));
  }
  void SendGarbage(StreamId stream) { Apply(core_.OnUnparsable(stream, now_)); }
  void Break(StreamId stream) { Apply(core_.OnStreamBroken(stream, now_)); }
  void Freeze(StreamId stream) { beating_.erase(stream); }
  void Thaw(StreamId stream) { beating_.insert(stream); }
  // From now on the stream sends a heartbeat on every tick, which says that it is blocked on
  // `wait`.
  void Block(StreamId stream, const std::string& wait) {
    blocked_[stream] = {Parse<v1::Wait>(wait), now_};
  }
  // Makes later probes of `pid` find the process gone.
  void EndProcess(std::uint32_t pid) { gone_.insert(pid); }

  // Lets time pass, with ticks and heartbeats.
  void Run(Duration duration) {
    v1::AttachRequest heartbeat;
    heartbeat.mutable_heartbeat()->set_phase(v1::PHASE_OTHER);
    for (const Time end = now_ + duration; now_ < end;) {
      now_ += kTickInterval;
      if (now_.time_since_epoch() % std::chrono::seconds(1) == Duration::zero()) {
        for (const StreamId stream : beating_) Send(stream, heartbeat);
      }
      for (const auto& [stream, blocked] : blocked_) {
        v1::AttachRequest waiting = heartbeat;
        v1::Wait& wait = *waiting.mutable_heartbeat()->mutable_wait() = blocked.first;
        wait.set_waited_ms((now_ - blocked.second) / std::chrono::milliseconds(1));
        Send(stream, waiting);
      }
      Apply(core_.OnTick(now_));
    }
  }
  // Lets time pass with no event at all, as if the coordinator's process were stopped.
  void Suspend(Duration duration) { now_ += duration; }

  Inbox& inbox(StreamId stream) { return inboxes_[stream]; }
  const Coordinator& core() const { return core_; }

 private:
  void Apply(const Effects& effects) {
    for (const server::Send& send : effects.sends) {
      Inbox& to = inbox(send.stream);
      EXPECT_FALSE(to.closed) << "sent after the close: " << send.message.DebugString();
      to.welcomed |= send.message.has_welcome();
      if (send.message.pong().prompt()) ++to.prompts;
      if (send.message.has_stack_request()) ++to.stack_requests;
      if (send.message.has_notice()) to.notices.push_back(send.Whole().notice());
    }
    for (const Close& close : effects.closes) {
      EXPECT_FALSE(std::exchange(inbox(close.stream).closed, true)) << "closed twice";
      inbox(close.stream).status = close.status;
    }
    for (const ProcessProbe& probe : effects.probes) {
      if (gone_.contains(probe.pid)) Apply(core_.OnProcessGone(probe, now_));
    }
  }

  Coordinator core_{"here"};
  Time now_;
  StreamId last_stream_ = 0;
  std::map<StreamId, Inbox> inboxes_;
  std::set<StreamId> beating_;
  std::map<StreamId, std::pair<v1::Wait, Time>> blocked_;
  std::set<std::uint32_t> gone_;
};

struct JobOptions {
  std::string name = "job";
  std::uint32_t ranks = 3;
  std::uint64_t launch_id = 7;
  std::uint32_t generation = 0;
  std::uint64_t timeout_ms = 0;
  std::uint64_t hang_timeout_ms = 0;
  std::uint64_t silence_timeout_ms = 0;
  std::uint64_t stall_warning_ms = 0;
  std::string pid_space = "elsewhere";
  bool launcher = false;
  std::set<std::uint32_t> absent;  // Ranks that do not connect by themselves.
  std::string policies;
  std::string hello;  // Further fields for each rank's `Hello`.
};

// A declaration of float32 parameters of `size` elements, named "a", "b" and so on.
inline std::string Parameters(int count, int size = 4) {
  std::string text = "parameters { backend: BACKEND_CPU";
  for (int i = 0; i < count; ++i) {
    absl::StrAppend(&text, " specs { name: '", std::string(1, static_cast<char>('a' + i)),
                    "' dtype: DATA_TYPE_FLOAT32 shape { sizes: ", size, " } }");
  }
  return text + " }";
}

// Plays all processes of a job. The ranks have pids from 100, and open the group of all ranks as
// handle 0. They decide their operations with the real vote, and report each at once.
class FakeJob {
 public:
  FakeJob(Harness& harness, JobOptions options) : harness_(harness), options_(std::move(options)) {
    if (options_.launcher) {
      std::string hello = absl::StrCat("launcher_hello { protocol_version: 3 ", Key());
      for (std::uint32_t rank = 0; rank < size(); ++rank) hello += " processes " + Process(rank);
      launcher_ = harness_.Connect(hello + "}");
    }
    streams_.resize(size());
    for (std::uint32_t rank = 0; rank < size(); ++rank) {
      if (!options_.absent.contains(rank)) Connect(rank);
    }
  }

  std::uint32_t size() const { return options_.ranks; }
  StreamId stream(std::uint32_t rank) const { return streams_[rank]; }
  StreamId launcher() const { return launcher_; }
  Inbox& inbox(std::uint32_t rank) { return harness_.inbox(stream(rank)); }

  void Connect(std::uint32_t rank) {
    v1::Settings settings = Policies();
    settings.set_stall_warning_ms(options_.stall_warning_ms);
    settings.set_hang_timeout_ms(options_.hang_timeout_ms);
    settings.set_silence_timeout_ms(options_.silence_timeout_ms);
    streams_[rank] = harness_.Connect(
        absl::StrCat("hello { protocol_version: 3 ", Key(), " process ", Process(rank),
                     " pid_space: '", options_.pid_space, "' timeout_ms: ", options_.timeout_ms,
                     " settings { ", settings.ShortDebugString(), " } ", options_.hello, " }"));
    Send(rank, "open_group { name: 'world' }");
  }

  void Send(std::uint32_t rank, const std::string& text) {
    Send(rank, Parse<v1::AttachRequest>(text));
  }
  void Send(std::uint32_t rank, const v1::AttachRequest& message) {
    const bool was_stopped = std::ranges::any_of(inbox(rank).notices, [](const v1::Notice& notice) {
      return notice.finding().severity() == v1::SEVERITY_STOP;
    });
    if (!cut_off_.contains(rank)) harness_.Send(stream(rank), message);
    if (was_stopped || inbox(rank).closed) return;
    if (message.has_open_group()) Open(rank, message.open_group());
    if (message.has_operation()) Vote(rank, message.operation());
  }
  // From now on the rank still votes, but nothing that it sends reaches the coordinator.
  void CutOff(std::uint32_t rank) {
    cut_off_.insert(rank);
    harness_.Freeze(stream(rank));
  }
  void Operate(std::uint32_t rank, const std::string& text) {
    Send(rank, "operation { " + text + " }");
  }
  void OperateAll(const std::string& text) {
    for (std::uint32_t rank = 0; rank < size(); ++rank) Operate(rank, text);
  }
  void Exit(std::uint32_t rank, const std::string& how) {
    harness_.Send(launcher_, absl::StrCat("rank_exit { rank: ", rank, " ", how, " }"));
  }

  // The oldest answer that `rank` has not taken yet.
  v1::Answer Take(std::uint32_t rank) {
    if (inbox(rank).answers.empty()) {
      ADD_FAILURE() << "rank " << rank << " has no answer. Findings:\n" << Findings();
      return {};
    }
    v1::Answer answer = std::move(inbox(rank).answers.front());
    inbox(rank).answers.pop_front();
    for (const v1::SetVerdict& set : answer.verdict().sets()) {
      if (set.has_redeclared()) versions_[set.set()] = set.redeclared().plan().version();
      if (set.has_next_plan()) versions_[set.set()] = set.next_plan().version();
    }
    if (answer.has_registered()) versions_[answer.registered().set()] = 1;
    return answer;
  }

  // Takes every rank's oldest answer, and expects them all to be equal.
  v1::Answer TakeAll() {
    v1::Answer first = Take(0);
    for (std::uint32_t rank = 1; rank < size(); ++rank) {
      // The text sorts the entries of a map, and the bytes have them in any order.
      EXPECT_EQ(Take(rank).DebugString(), first.DebugString());
    }
    return first;
  }

  v1::Registered Register(const std::string& parameters = Parameters(3)) {
    OperateAll("register_set { name: 'Net' " + parameters + " }");
    return TakeAll().registered();
  }

  // A report for the parameter set `set`, with the version of its current plan.
  std::string Report(const std::string& fields = "", std::uint32_t set = 1) {
    return absl::StrCat(" reports { set: ", set, " plan_version: ", versions_[set], " ", fields,
                        " }");
  }
  std::string Step(const std::string& fields = "") { return "step {" + Report(fields) + "}"; }
  v1::SetVerdict StepAll(const std::string& fields = "") {
    OperateAll(Step(fields));
    return OnlySet(TakeAll());
  }
  static v1::SetVerdict OnlySet(const v1::Answer& answer) {
    EXPECT_EQ(answer.verdict().sets_size(), 1);
    return answer.verdict().sets().empty() ? v1::SetVerdict() : answer.verdict().sets(0);
  }

  // The status of the latest job with this name.
  v1::JobStatus Status() const {
    const v1::GetStatusResponse status = harness_.core().Status(options_.name);
    return status.jobs().empty() ? v1::JobStatus() : *status.jobs().rbegin();
  }
  std::string Findings() const {
    const v1::JobStatus status = Status();
    std::string text;
    for (const v1::Finding& finding : status.findings()) text += RenderFinding(finding, "");
    return text;
  }
  // What a user would have seen: the findings that were printed.
  std::vector<std::string> Printed() {
    std::vector<std::string> printed;
    for (const v1::Notice& notice :
         (launcher_ == 0 ? inbox(0) : harness_.inbox(launcher_)).notices) {
      if (!notice.quiet()) printed.push_back(RenderFinding(notice.finding(), ""));
    }
    return printed;
  }
  // The kind and the culprits of the finding that stopped the job, such as "rank-died 2".
  std::string Stop() const {
    const v1::JobStatus status = Status();
    if (status.state() != v1::JOB_STATE_STOPPED) return "";
    const v1::Finding& finding = *status.findings().rbegin();
    std::string text(KindName(finding.kind()));
    for (const v1::Process& culprit : finding.culprits())
      absl::StrAppend(&text, " ", culprit.rank());
    return text;
  }

 private:
  struct Group {
    std::vector<std::uint32_t> ranks;
    internal::VotingGroup vote;
    std::map<std::uint32_t, std::uint32_t> handles = {};  // By member.
  };

  v1::Settings Policies() const {
    v1::Settings settings;
    EXPECT_EQ(ParsePolicies(options_.policies, settings), absl::OkStatus());
    return settings;
  }

  void Open(std::uint32_t rank, const v1::OpenGroup& open) {
    std::vector<std::uint32_t> ranks(open.ranks().begin(), open.ranks().end());
    for (std::uint32_t each = 0; open.ranks().empty() && each < size(); ++each)
      ranks.push_back(each);
    const v1::Settings settings = Policies();
    const internal::VotePolicy policy{
        Tolerates(settings, v1::FINDING_KIND_OPERATION_MISMATCH),
        ActionFor(settings, v1::FINDING_KIND_MISSING_GRADIENT) == v1::ACTION_STOP};
    const std::string key = absl::StrCat(open.name(), open.instance(), absl::StrJoin(ranks, ","));
    if (!groups_.contains(key))
      groups_.emplace(key, Group{ranks, internal::VotingGroup(ranks.size(), policy)});
    Group& group = groups_.at(key);
    const std::uint32_t member = std::ranges::find(ranks, rank) - ranks.begin();
    group.handles[member] = open.handle();
    memberships_[{rank, open.handle()}] = {&group, member};
  }

  void Vote(std::uint32_t rank, const v1::Operation& operation) {
    const auto [group, member] = memberships_.at({rank, operation.group()});
    group->vote.Cast(member, operation);
    group->vote.DeliverAll();
    for (const auto& [each, handle] : group->handles) {
      for (const auto& [own, answer] : std::exchange(group->vote.decided(each), {})) {
        const std::uint32_t decider = group->ranks[each];
        if (IsAwaited(own)) inbox(decider).answers.push_back(answer);
        v1::AttachRequest message = BatchAfter(answer, handle, each);
        message.mutable_batch()->mutable_marks(0)->set_decided(group->vote.voter(each).decided());
        if (!cut_off_.contains(decider)) harness_.Send(stream(decider), message);
      }
    }
  }

  // A batch with a mark of the group, and from member 0 with any new plans.
  static v1::AttachRequest BatchAfter(const v1::Answer& answer, std::uint32_t handle,
                                      std::uint32_t member) {
    v1::AttachRequest message;
    message.mutable_batch()->add_marks()->set_group(handle);
    const auto add = [&](std::uint32_t set, const v1::Plan& plan) {
      if (member != 0 || plan.version() == 0) return;
      v1::NewPlan& news = *message.mutable_batch()->add_messages()->mutable_new_plan();
      news.set_group(handle);
      news.set_set(set);
      *news.mutable_plan() = plan;
    };
    add(answer.registered().set(), answer.registered().plan());
    for (const v1::SetVerdict& set : answer.verdict().sets()) {
      add(set.set(), set.has_next_plan() ? set.next_plan() : set.redeclared().plan());
    }
    return message;
  }

  std::string Key() const {
    return absl::StrCat("job { name: '", options_.name, "' launch_id: ", options_.launch_id,
                        " generation: ", options_.generation, " world_size: ", size(), " }");
  }
  static std::string Process(std::uint32_t rank) {
    return absl::StrCat("{ rank: ", rank, " host: 'node' pid: ", 100 + rank, " }");
  }

  Harness& harness_;
  JobOptions options_;
  StreamId launcher_ = 0;
  std::vector<StreamId> streams_;
  std::map<std::uint32_t, std::uint64_t> versions_;
  std::set<std::uint32_t> cut_off_;
  std::map<std::string, Group> groups_;
  // By rank and handle, the group and the rank's member number.
  std::map<std::pair<std::uint32_t, std::uint32_t>, std::pair<Group*, std::uint32_t>> memberships_;
};

inline constexpr const char* kBarrier = "collective { kind: COLLECTIVE_KIND_BARRIER }";

}  // namespace gradsync::server

#endif  // GRADSYNC_TESTS_SERVER_CORE_HARNESS_H_
