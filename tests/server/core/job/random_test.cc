// Tests with seeded random schedules: that verdicts equal those of a naive oracle, and that one
// job's damaged messages never disturb another job.

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "common/bitmap.h"
#include "tests/dice.h"
#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

v1::Operation RandomStep(Dice& dice, const std::vector<std::uint32_t>& use_percent,
                         std::uint64_t plan_version) {
  v1::Operation operation;
  v1::SetReport& report = *operation.mutable_step()->add_reports();
  report.set_set(1);
  report.set_plan_version(plan_version);
  report.set_skipped(dice.Percent(10));
  for (std::uint32_t index = 0; index < use_percent.size(); ++index) {
    if (dice.Percent(1)) SetBit(*report.mutable_late(), index);
    const bool used = dice.Percent(use_percent[index]);
    if (used) {
      SetBit(*report.mutable_used(), index);
      report.add_arrival_order(index);
    }
    if (!used && dice.Percent(80)) continue;
    if (dice.Percent(index == 0 ? 80 : 1)) {
      v1::SparseGradient& sparse = *report.add_sparse();
      sparse.set_parameter(index);
      sparse.set_sparse_dims(dice.Percent(90) ? 1 : 0);
      sparse.set_rows(report.skipped() ? 0 : dice.Below(5));
    } else if (!report.skipped()) {
      SetBit(*report.mutable_dense(), index);
    }
  }
  return operation;
}

// Computes the verdict as operation.proto describes it, one parameter at a time.
v1::SetVerdict Oracle(const std::vector<v1::Operation>& operations, const v1::Plan& plan,
                      std::uint32_t parameter_count) {
  v1::SetVerdict verdict;
  std::vector<std::uint32_t> active;
  std::vector<std::uint32_t> skipped;
  for (std::uint32_t member = 0; member < operations.size(); ++member) {
    const v1::Operation& operation = operations[member];
    if (!operation.follow().leave_divisor()) verdict.set_divisor(verdict.divisor() + 1);
    if (operation.has_step())
      (operation.step().reports(0).skipped() ? skipped : active).push_back(member);
  }
  verdict.set_buffer_root(active.empty() ? skipped.front() : active.front());

  std::set<int> buckets;
  for (std::uint32_t index = 0; index < parameter_count; ++index) {
    bool used = false;
    bool dense = false;
    bool late = false;
    std::set<std::uint32_t> dims;
    v1::SparseExchange exchange;
    exchange.set_parameter(index);
    for (const v1::Operation& operation : operations) {
      std::uint64_t rows = 0;
      for (const v1::SetReport& report : operation.step().reports()) {
        used |= TestBit(report.used(), index);
        dense |= TestBit(report.dense(), index);
        late |= TestBit(report.late(), index);
        for (const v1::SparseGradient& sparse : report.sparse()) {
          if (sparse.parameter() != index) continue;
          dims.insert(sparse.sparse_dims());
          rows = sparse.rows();
        }
      }
      exchange.add_rows(rows);
    }
    if (!used) continue;
    SetBit(*verdict.mutable_used(), index);
    if (!dense && dims.size() == 1) {
      exchange.set_sparse_dims(*dims.begin());
      *verdict.add_sparse() = exchange;
      continue;
    }
    for (int position = 0; position < plan.buckets_size(); ++position) {
      const v1::Bucket& bucket = plan.buckets(position);
      const bool unsent = bucket.launch() == v1::LAUNCH_DEFERRED || late || !dims.empty();
      if (unsent && std::ranges::count(bucket.parameters(), index) > 0) buckets.insert(position);
    }
  }
  for (const int position : buckets) verdict.add_buckets(position);
  return verdict;
}

void ExpectSoundPlan(const v1::Plan& plan, std::uint32_t parameter_count) {
  std::vector<std::uint32_t> planned;
  for (const v1::Bucket& bucket : plan.buckets()) {
    EXPECT_FALSE(bucket.parameters().empty());
    planned.insert(planned.end(), bucket.parameters().begin(), bucket.parameters().end());
  }
  std::ranges::sort(planned);
  std::vector<std::uint32_t> all(parameter_count);
  std::iota(all.begin(), all.end(), 0);
  EXPECT_EQ(planned, all);
  EXPECT_TRUE(std::ranges::is_sorted(plan.buckets(), {}, &v1::Bucket::launch));
}

// Delivers each rank's operations in order, and interleaves the ranks at random.
void Interleave(std::vector<std::deque<v1::Operation>> queues, Dice& dice, Harness& harness,
                FakeJob& job) {
  while (!std::ranges::all_of(queues, [](const auto& queue) { return queue.empty(); })) {
    const std::uint32_t rank = dice.Below(queues.size());
    if (queues[rank].empty()) continue;
    v1::AttachRequest message;
    *message.mutable_operation() = queues[rank].front();
    queues[rank].pop_front();
    job.Send(rank, message);
    if (dice.Percent(10)) harness.Run(kTickInterval);
  }
}

TEST(RandomScheduleTest, EveryMemberGetsTheOraclesVerdict) {
  const auto collective = Parse<v1::Operation>("framework_collective {}");
  int plans = 0;
  for (std::uint32_t seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    Harness harness;
    FakeJob job(harness, {.ranks = 1 + dice.Below(seed % 5 == 0 ? 20 : 5)});
    std::vector<std::uint32_t> use_percent(1 + dice.Below(20));
    for (std::uint32_t& percent : use_percent)
      percent = std::vector{0, 5, 50, 100, 100}[dice.Below(5)];
    const std::uint32_t count = use_percent.size();
    v1::Plan plan = job.Register(absl::StrCat(Parameters(static_cast<int>(count)),
                                              " bucket_bytes: ", dice.Below(80)))
                        .plan();
    for (std::uint64_t step = 0; step < 40; ++step) {
      const std::uint32_t sure_to_step = dice.Below(job.size());
      const std::uint32_t collectives = dice.Below(3);
      std::vector<v1::Operation> operations(job.size());
      std::vector<std::deque<v1::Operation>> queues(job.size());
      for (std::uint32_t rank = 0; rank < job.size(); ++rank) {
        if (rank != sure_to_step && dice.Percent(15)) {
          operations[rank].mutable_follow()->set_leave_divisor(dice.Percent(50));
        } else {
          operations[rank] = RandomStep(dice, use_percent, plan.version());
        }
        queues[rank].assign(collectives, collective);
        queues[rank].push_back(operations[rank]);
      }
      Interleave(queues, dice, harness, job);

      v1::SetVerdict verdict = FakeJob::OnlySet(job.TakeAll());
      v1::SetVerdict expected = Oracle(operations, plan, count);
      expected.set_set(1);
      expected.set_step(step);
      if (verdict.has_next_plan()) {
        EXPECT_EQ(verdict.next_plan().version(), plan.version() + 1);
        plan = verdict.next_plan();
        ExpectSoundPlan(plan, count);
        ++plans;
      }
      verdict.clear_next_plan();
      verdict.clear_wants_arrival_order();
      ASSERT_EQ(verdict.SerializeAsString(), expected.SerializeAsString())
          << verdict.DebugString() << "but expected\n"
          << expected.DebugString();
    }
    EXPECT_TRUE(job.Printed().empty());
    EXPECT_EQ(job.Status().sets(0).steps(), 40);
    EXPECT_EQ(job.Status().sets(0).plan_version(), plan.version());
  }
  EXPECT_GT(plans, 200);
}

TEST(RandomScheduleTest, DamagedMessagesNeverDisturbAnotherJob) {
  const std::string report = "operation { step { reports { set: 1 plan_version: 1 ";
  std::vector<std::string> corpus;
  for (const std::string& text : std::vector<std::string>{
           "hello { protocol_version: 3 job { name: 'job' world_size: 2 } process {} }",
           "open_group { handle: 1 ranks: [1, 0] }",
           "release_set { set: 1 }",
           "close_group {}",
           "set_timeout { timeout_ms: 1 }",
           "shutdown { signal: 15 }",
           "non_finite_update { outcome: 1 }",
           "peer_transfer { send: true peer: 1 }",
           "peer_transfer {}",
           "transport_failure {}",
           "goodbye {}",
           "goodbye { error: 'x' }",
           "rank_exit { rank: 1 exit_code: 1 }",
           "rank_exit { signal: 9 }",
           "operation { follow { refuse_uneven: true } }",
           "operation { register_set { " + Parameters(2) + " } }",
           "operation { exchange {} }",
           "operation { framework_collective {} }",
           "operation { framework_collective { sends: [1, 2] receives: 2 blocking: true } }",
           "heartbeat { wait { waited_ms: 999 transfer { peer: 1 count: 1 } } }",
           "batch { messages { operation { exchange {} } } marks { decided: 9 } }",
           "new_plan { set: 1 plan { version: 1 buckets { parameters: [0, 1, 2] launch: 1 } } }",
           "address_query { rank: 1 }",
           "non_finite { parameters: 'a' }",
           "device_claim { gpu: 'x' }",
           "stack { text: 'x' }",
           "fingerprint { set: 1 norms: [1, 2, 3] projections: [1, 2, 3] }",
           "hello { protocol_version: 3 job { name: 'back' world_size: 1 } process {} resume { "
           "groups "
           "{ decided: 1 last_set: 1 sets { set: 1 declaration { " +
               Parameters(1) +
               " } plan { buckets "
               "{ parameters: 0 launch: 1 } } } operations { request: 2 exchange {} } } } }",
           "operation { collective { kind: 2 dtype: 3 root: 1 shape { sizes: 2 } } }",
           report +
               R"(used: '\5' late: '\1' sparse { parameter: 2 rows: 1 } arrival_order: 2 } } })",
           report + "applied_bypassed: true } } }",
           report + Parameters(9) + R"( used: '\1\1' } } })"}) {
    corpus.push_back(Parse<v1::AttachRequest>(text).SerializeAsString());
  }
  const google::protobuf::LogSilencer invalid_utf8_is_expected;
  Harness harness;
  FakeJob bystander(harness, {.name = "bystander"});
  bystander.Register();
  std::set<std::string> stops;
  for (std::uint32_t seed = 0; seed < 600; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    FakeJob job(harness, {.ranks = 2, .launch_id = seed, .launcher = true});
    job.Register();
    const std::vector<StreamId> streams{job.stream(0), job.stream(1), job.launcher(),
                                        harness.Open()};
    for (std::uint32_t left = 1 + dice.Below(8); left > 0; --left) {
      std::string bytes = corpus[dice.Below(corpus.size())];
      if (dice.Percent(40))
        bytes[dice.Below(bytes.size())] = static_cast<char>(dice.Below(dice.Percent(50) ? 256 : 8));
      v1::AttachRequest message;
      const bool parsed = message.ParseFromString(bytes);
      // Usually send the message from both ranks, so that it matches and reaches the code behind
      // the matching.
      for (const StreamId stream : streams) {
        if (!dice.Percent((stream == job.launcher()) == message.has_rank_exit() ? 75 : 5)) continue;
        parsed ? harness.Send(stream, message) : harness.SendGarbage(stream);
      }
    }
    harness.Run(std::chrono::milliseconds(dice.Below(1200)));
    stops.insert(job.Stop().substr(0, job.Stop().find(' ')));
    for (const StreamId stream : streams) {
      harness.Break(stream);
      harness.Freeze(stream);
    }
    bystander.StepAll();
    ASSERT_EQ(bystander.Status().sets(0).steps(), seed + 1);
  }
  EXPECT_TRUE(bystander.Printed().empty());
  for (const char* kind :
       {"", "operation-mismatch", "protocol-error", "rank-died", "rank-left", "stall"}) {
    EXPECT_TRUE(stops.contains(kind)) << "no schedule ended in \"" << kind << "\"";
  }
}

}  // namespace
}  // namespace gradsync::server
