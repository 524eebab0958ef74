// Feeds the core sequences of mutated messages. Whatever one job sends, the core must not crash,
// must still describe that job, and must let another job go on undisturbed.

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "server/ctl/status_text.h"
#include "server/ctl/trace.h"
#include "tests/fuzz/mutate.h"
#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using testing::Choices;

constexpr std::uint32_t kRanks = 3;

// The messages that mutations start from. Each is valid in a job that has registered three
// parameters.
const std::vector<v1::AttachRequest>& Templates() {
  const std::string key = "protocol_version: 3 job { name: 'job' launch_id: 7 world_size: 3 }";
  const std::string declaration = "name: 'Net' " + Parameters(3);
  const std::string step =
      R"(step { reports { set: 1 used: '\7' dense: '\7' arrival_order: [2, 1, 0]
      times { input_us: 9 backward_us: 9 } } })";
  const auto operation = [](const std::string& text) { return "operation { " + text + " }"; };
  static const std::vector<v1::AttachRequest> templates = [&] {
    std::vector<v1::AttachRequest> parsed;
    for (
        const std::string& text : std::vector<std::string>{
            operation(step),
            operation("register_set { " + declaration + " }"),
            operation("follow {}"),
            operation("exchange { value: 'x' }"),
            operation(kBarrier),
            operation(
                "collective { kind: 3 dtype: 3 shape { sizes: 2 } reduction: 'sum' backend: 1 }"),
            operation("framework_collective { description: 'a' signature: 'a' blocking: true }"),
            "heartbeat { phase: 2 prompted: true }",
            "batch { messages { " + operation(step) + " } marks { decided: 2 } }",
            "new_plan { set: 1 plan { version: 2 buckets { parameters: [2, 1, 0] launch: 1 } } }",
            "stop { kind: 6 }",
            "heartbeat { phase: 4 wait { waited_ms: 70000 transfer { peer: 1 count: 1 } } }",
            "open_group { handle: 1 name: 'pair' ranks: [0, 1] }",
            "release_set { set: 1 }",
            "close_group { group: 1 }",
            "set_timeout { timeout_ms: 1 }",
            "shutdown { signal: 15 }",
            "non_finite_update { model: 'Net' outcome: 1 }",
            "fingerprint { set: 1 projections: [1, 2, 3] norms: [3, 2, 1] between_steps: true }",
            "peer_transfer { send: true peer: 1 count: 1 bytes: 4 }",
            "non_finite { model: 'Net' parameters: 'a' parameter_count: 1 }",
            "fingerprint { set: 1 projections: [1, 2, 3] norms: [1, 2, 3] learning_rates: 1 }",
            "device_claim { gpu: 'a' }",
            "data_parallel_use {}",
            "watched_model { id: 1 name: 'Net' " + Parameters(3) + " }",
            R"(backward_record { like_ranks: true times { forward_us: 9 } models { model: 1 used: '\3' } })",
            operation("framework_collective { contents { model: 1 parameters: [0, 2] } }"),
            "address_query { rank: 1 }",
            "replica_check { likeness: 2 " + Parameters(1) +
                " values { projections: 1 norms: 1 } gradients { projections: 1 norms: 1 } }",
            "unreduced_update { parameters: 'a' }",
            "batch_digest { count: 8 digest: 1 }",
            "repeated_order {}",
            "recovery { resumed_step: 3 }",
            "stack { text: 'a' }",
            "transport_failure { error: 'a' }",
            "goodbye {}",
            "rank_exit { rank: 1 signal: 9 }",
            "launcher_hello { " + key + " processes { rank: 1 } }",
            "hello { " + key + " process {} settings { policies { kind: 9 action: 3 } } }",
            absl::StrCat("hello { ", key,
                         R"( process {} attempt { incarnation: 1 number: 2 } resume { groups {
                 open { name: 'world' } decided: 2 last_set: 1
                 sets { set: 1 declaration { )",
                         declaration, R"( }
                        plan { version: 1 buckets { parameters: [0, 1, 2] launch: 3 } } }
                 operations { exchange {} } } } })")}) {
      parsed.push_back(Parse<v1::AttachRequest>(text));
    }
    return parsed;
  }();
  return templates;
}

class Session {
 public:
  explicit Session(Choices& choices)
      : choices_(choices),
        bystander_(harness_, {.name = "bystander", .ranks = 1, .launch_id = 8}),
        job_(harness_, {.ranks = kRanks,
                        .launcher = true,
                        .absent = AbsentRanks(choices),
                        .hello = "attempt { incarnation: 1 number: 1 } has_stacks: true"}) {
    for (std::uint32_t rank = 0; rank < kRanks; ++rank) {
      streams_[rank] = job_.stream(rank);
      if (streams_[rank] != 0)
        job_.Operate(rank, "register_set { name: 'Net' " + Parameters(3) + " }");
    }
    streams_[kRanks] = job_.launcher();
  }

  void Act() {
    StreamId& stream = streams_[choices_.Below(streams_.size())];
    switch (choices_.Below(16)) {
      case 15:
        return harness_.Break(stream);
      case 14:
        return harness_.Run(std::chrono::milliseconds(50 << choices_.Below(8)));
      case 13:
        return harness_.Freeze(stream);
      case 12:
        return SendRaw(stream);
      default:
        return SendMutated();
    }
  }

  void Check() {
    RenderStatus(harness_.core().Status(""));
    for (const v1::JobSummary& job : harness_.core().Summaries("")) {
      RenderTrace(harness_.core().Detail(job.id()).value());
    }
    bystander_.Register();
    EXPECT_EQ(bystander_.Status().sets_size(), 1);
    EXPECT_EQ(bystander_.Findings(), "");
  }

 private:
  static std::set<std::uint32_t> AbsentRanks(Choices& choices) {
    return choices.Below(4) == 3 ? std::set<std::uint32_t>{0, 1, 2} : std::set<std::uint32_t>{};
  }

  void SendRaw(StreamId stream) {
    v1::AttachRequest message;
    if (!message.ParseFromString(choices_.Bytes(choices_.Below(64))))
      return harness_.SendGarbage(stream);
    harness_.Send(stream, message);
  }

  // Sends one template to a chosen subset of the streams. Mutations add up from stream to stream,
  // so some streams get the same message and others a slightly different message.
  void SendMutated() {
    v1::AttachRequest message = Templates()[choices_.Below(Templates().size())];
    const auto skipped = static_cast<unsigned>(choices_.Below(16)) ^ (1U << kRanks);
    for (std::uint32_t index = 0; index < streams_.size(); ++index) {
      if (((skipped >> index) & 1U) != 0) continue;
      if (message.has_hello() || message.has_launcher_hello()) streams_[index] = harness_.Open();
      if (message.has_hello()) message.mutable_hello()->mutable_process()->set_rank(index);
      for (int count = choices_.Below(4); count > 0; --count) testing::Mutate(message, choices_);
      // A job of this size is legal, but would slow the fuzzer down.
      if (message.hello().job().world_size() == 65536 ||
          message.launcher_hello().job().world_size() == 65536)
        return;
      harness_.Send(streams_[index], message);
    }
  }

  Choices& choices_;
  Harness harness_;
  FakeJob bystander_;
  FakeJob job_;
  std::array<StreamId, kRanks + 1> streams_ = {};  // The ranks' streams, and then the launcher's.
};

}  // namespace
}  // namespace gradsync::server

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  GTEST_FLAG_SET(break_on_failure, true);
  google::protobuf::SetLogHandler(nullptr);
  gradsync::testing::Choices choices({data, size});
  gradsync::server::Session session(choices);
  while (!choices.empty()) session.Act();
  session.Check();
  return 0;
}
