// The public client against a real gradsyncd, over real gRPC and Gloo. Ranks are threads here, and
// processes in trainer_test.cc.
#include "gradsync/worker.h"

#include <array>
#include <atomic>
#include <cmath>
#include <complex>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/client/api/process.h"

namespace gradsync {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

MATCHER(IsOk, "") { return arg.ok(); }

MATCHER_P2(FailsWith, code, text, "") {
  return arg.code() == code && std::string(arg.message()).find(text) != std::string::npos;
}

auto IsInvalid(const char* text) { return FailsWith(absl::StatusCode::kInvalidArgument, text); }

void ExpectFinding(const absl::Status& status, const std::string& kind, int culprit) {
  const Finding finding = FindingOf(status).value_or(Finding{});
  EXPECT_EQ(finding.kind, kind) << status;
  EXPECT_THAT(finding.ranks, ElementsAre(culprit)) << status;
}

template <typename T>
std::vector<T> As(const Group::Gathered& gathered) {
  std::vector<T> values(gathered.bytes.size() / sizeof(T));
  if (!values.empty()) std::memcpy(values.data(), gathered.bytes.data(), gathered.bytes.size());
  return values;
}

// Three parameters, not in the order of their names, each in a bucket of its own; and a buffer.
struct Net {
  explicit Net(int rank, std::int64_t last_size = 2)
      : values{Floats(2, rank), Floats(2, rank), Floats(last_size, rank)},
        gradients{Floats(2, -1), Floats(2, -1), Floats(last_size, -1)},
        counter(rank) {}

  static std::vector<float> Floats(std::int64_t size, int value) {
    return std::vector<float>(size, static_cast<float>(value));  // NOLINT: braces would list them.
  }

  Model Describe() {
    Model model{.buffers = {{"counter", {&counter, DType::kInt64}}}, .bucket_bytes = 1};
    const std::array<const char*, 3> names = {"c", "a", "b"};
    for (std::size_t i = 0; i < names.size(); ++i) {
      const Dims shape = {std::ssize(values[i])};
      model.parameters.push_back({names[i],
                                  {values[i].data(), DType::kFloat32, shape},
                                  {gradients[i].data(), DType::kFloat32, shape}});
    }
    return model;
  }

  void Mark(ParameterSet& set, std::size_t index, int value) {
    std::ranges::fill(gradients[index], static_cast<float>(value));
    EXPECT_THAT(set.MarkReady(index), IsOk());
  }

  // After these, the buckets are eager.
  void WarmUp(ParameterSet& set) {
    for (int step = 0; step < 3; ++step) {
      for (std::size_t index = 0; index < 3; ++index) Mark(set, index, 0);
      EXPECT_THAT(set.FinishStep(), IsOk());
    }
  }

  std::array<std::vector<float>, 3> values;
  std::array<std::vector<float>, 3> gradients;
  std::int64_t counter;
};

// With and without shared memory.
class WorkerTest : public ::testing::TestWithParam<bool> {
 protected:
  static void SetUpTestSuite() { setenv("GLOO_SOCKET_IFNAME", "lo", 1); }

  [[nodiscard]] WorkerOptions Options(int rank, int world_size) const {
    WorkerOptions options = settings_;
    options.coordinator = daemon_.address();
    options.rank = rank;
    options.world_size = world_size;
    return options;
  }

  void RunJob(int world_size, const std::function<void(Worker&, int)>& rank_main) const {
    std::vector<std::unique_ptr<Worker>> workers;
    for (int rank = 0; rank < world_size; ++rank) {
      auto worker = Worker::Connect(Options(rank, world_size));
      ASSERT_THAT(worker.status(), IsOk());
      workers.push_back(*std::move(worker));
    }
    std::vector<std::jthread> threads;
    threads.reserve(world_size);
    for (int rank = 0; rank < world_size; ++rank) {
      threads.emplace_back([&, rank] {
        rank_main(*workers[rank], rank);
        workers[rank].reset();
      });
    }
  }

  void RunNets(int world_size, const std::function<void(Group&, Net&, ParameterSet&)>& body) const {
    RunJob(world_size, [&](Worker& worker, int rank) {
      Net net(rank);
      const auto set = worker.world().Register(net.Describe());
      ASSERT_THAT(set.status(), IsOk());
      body(worker.world(), net, **set);
    });
  }

  testing::Daemon daemon_;
  WorkerOptions settings_{.job = "test", .shared_memory = GetParam()};
};
INSTANTIATE_TEST_SUITE_P(, WorkerTest, ::testing::Bool());

TEST_P(WorkerTest, RegisteringGivesEveryRankTheFirstRanksState) {
  RunNets(3, [](Group& /*world*/, Net& net, ParameterSet& /*set*/) {
    EXPECT_THAT(net.values, Each(Each(0)));
    EXPECT_EQ(net.counter, 0);
  });
}

TEST_P(WorkerTest, StepAveragesWhatSomeRankMarkedAndLeavesTheRest) {
  RunNets(4, [](Group& world, Net& net, ParameterSet& set) {
    for (int step = 0; step < 5; ++step) {
      net.counter = world.member() + step;
      net.Mark(set, 0, 2 * world.member());
      if (world.member() == step % 4) net.Mark(set, 1, 8);
      ASSERT_THAT(set.FinishStep(), IsOk());
      EXPECT_THAT(net.gradients, ElementsAre(Each(3), Each(2), Each(-1)));
      EXPECT_TRUE(set.WasUsed(0) && set.WasUsed(1) && !set.WasUsed(2) && !set.WasUsed(3));
      EXPECT_EQ(net.counter, step);
    }
  });
}

TEST_P(WorkerTest, GradientMarkedAgainAfterItsBucketLeftIsRedone) {
  RunNets(2, [](Group& world, Net& net, ParameterSet& set) {
    net.WarmUp(set);
    for (std::size_t index = 0; index < 3; ++index) net.Mark(set, index, 2);
    if (world.member() == 1) net.Mark(set, 0, 10);
    ASSERT_THAT(set.FinishStep(), IsOk());
    EXPECT_THAT(net.gradients, ElementsAre(Each(6), Each(2), Each(2)));
  });
}

TEST_P(WorkerTest, SkippingRankContributesZerosWhateverItHasSent) {
  RunNets(2, [](Group& world, Net& net, ParameterSet& set) {
    net.WarmUp(set);
    net.counter = 10 + world.member();
    for (std::size_t index = 0; index < 2; ++index) net.Mark(set, index, 4 + (96 * world.member()));
    ASSERT_THAT(world.member() == 0 ? set.SkipStep() : set.FinishStep(), IsOk());
    EXPECT_THAT(net.gradients, ElementsAre(Each(50), Each(50), Each(0)));
    EXPECT_EQ(net.counter, 11);
  });
}

TEST_P(WorkerTest, JoinedRanksFollowAndEndWithTheLastRanksValues) {
  RunNets(3, [](Group& world, Net& net, ParameterSet& set) {
    for (int step = 0; step < std::array{2, 4, 0}[world.member()]; ++step) {
      net.Mark(set, 0, 3);
      ASSERT_THAT(set.FinishStep(), IsOk());
      net.values[0][0] += net.gradients[0][0];
    }
    ASSERT_THAT(world.Join(), IsOk());
    EXPECT_FLOAT_EQ(net.values[0][0], 2 + 2 + 1 + 1);
  });
}

TEST_P(WorkerTest, StridedGradientsMeetElementByElement) {
  RunJob(2, [](Worker& worker, int rank) {
    std::array<double, 6> value = {};
    std::array<double, 6> gradient = rank == 0 ? std::array<double, 6>{1, 4, 2, 5, 3, 6}
                                               : std::array<double, 6>{1, 2, 3, 4, 5, 6};
    const std::array<double, 6> expected = gradient;
    const Dims strides = rank == 0 ? Dims{1, 2} : Dims{};
    const auto set = worker.world().Register(
        {.parameters = {{"w",
                         {value.data(), DType::kFloat64, {2, 3}},
                         {gradient.data(), DType::kFloat64, {2, 3}, strides}}}});
    ASSERT_THAT(set.status(), IsOk());
    ASSERT_THAT((*set)->MarkReady(0), IsOk());
    ASSERT_THAT((*set)->FinishStep(), IsOk());
    EXPECT_EQ(gradient, expected);
  });
}

TEST_P(WorkerTest, BroadcastAllReduceAndBarrier) {
  RunJob(3, [](Worker& worker, int rank) {
    Group& world = worker.world();
    std::array<std::int32_t, 4> values = {rank, rank, 2 * rank, rank};
    const TensorView even{values.data(), DType::kInt32, {2}, {2}};
    ASSERT_THAT(world.AllReduce(even), IsOk());
    EXPECT_THAT(values, ElementsAre(3, rank, 6, rank));
    ASSERT_THAT(world.Broadcast({&values[1], DType::kInt32, {2}, {2}}, 2), IsOk());
    EXPECT_THAT(values, ElementsAre(3, 2, 6, 2));

    double most = rank;
    ASSERT_THAT(world.AllReduce({&most, DType::kFloat64}, Reduction::kMax), IsOk());
    EXPECT_EQ(most, 2);
    std::complex<float> sum(1, static_cast<float>(rank));
    ASSERT_THAT(world.AllReduce({&sum, DType::kComplex64}), IsOk());
    EXPECT_EQ(sum, std::complex<float>(3, 3));
    EXPECT_THAT(world.Barrier(), IsOk());
  });
}

TEST_P(WorkerTest, GatherTakesStridedScalarEmptyAndUnequalTensors) {
  RunJob(4, [](Worker& worker, int rank) {
    std::array<std::int16_t, 12> values = {};
    std::iota(values.begin(), values.end(), 100 * rank);
    const std::array<TensorView, 4> views = {{
        {values.data(), DType::kInt16, {3, 2}, {1, 6}},
        {values.data(), DType::kInt16},
        {nullptr, DType::kInt16, {0, 5}},
        {&values[2], DType::kInt16, {2, 2}, {0, -1}},
    }};
    const auto gathered = worker.world().Gather(views[rank]);
    ASSERT_THAT(gathered.status(), IsOk());
    for (int from = 0; from < 4; ++from) EXPECT_EQ((*gathered)[from].shape, views[from].shape);
    EXPECT_THAT(As<std::int16_t>((*gathered)[0]), ElementsAre(0, 6, 1, 7, 2, 8));
    EXPECT_THAT(As<std::int16_t>((*gathered)[1]), ElementsAre(100));
    EXPECT_THAT(As<std::int16_t>((*gathered)[2]), ElementsAre());
    EXPECT_THAT(As<std::int16_t>((*gathered)[3]), ElementsAre(302, 301, 302, 301));
    EXPECT_THAT(worker.world().Gather(views[2]).status(), IsOk());
  });
}

TEST_P(WorkerTest, SubgroupCountsMembersInTheOrderGiven) {
  RunJob(3, [](Worker& worker, int rank) {
    if (rank == 1) return;
    const auto group = worker.NewGroup("ends", {2, 0});
    ASSERT_THAT(group.status(), IsOk());
    ASSERT_THAT((*group)->Broadcast({&rank, DType::kInt32}, 0), IsOk());
    EXPECT_EQ(rank, 2);
  });
}

TEST_P(WorkerTest, MismatchedModelNamesTheRankAndTheParameter) {
  RunJob(3, [](Worker& worker, int rank) {
    Net net(rank, rank == 1 ? 5 : 2);
    const absl::Status status = worker.world().Register(net.Describe()).status();
    ExpectFinding(status, "model-mismatch", 1);
    EXPECT_THAT(FindingOf(status).value_or(Finding{}).parameters, ElementsAre("b"));
  });
}

TEST_P(WorkerTest, MismatchedCollectiveMovesNoData) {
  RunJob(3, [](Worker& worker, int rank) {
    std::vector<float> values(rank == 2 ? 3 : 4, 1);
    ExpectFinding(worker.world().AllReduce({values.data(), DType::kFloat32, {std::ssize(values)}}),
                  "operation-mismatch", 2);
    EXPECT_THAT(values, Each(1));
  });
}

TEST_P(WorkerTest, RankThatLeavesIsQuoted) {
  RunJob(2, [](Worker& worker, int rank) {
    if (rank == 1) worker.Leave("disk full \xff");
    const absl::Status status = worker.world().Barrier();
    EXPECT_THAT(std::string(status.message()), HasSubstr(rank == 1 ? "has left" : "disk full"));
    if (rank == 0) ExpectFinding(status, "rank-left", 1);
  });
}

TEST_P(WorkerTest, StallNamesTheLateRanksPhaseAndItsBuckets) {
  std::atomic<int> told = 0;
  std::mutex mutex;
  std::string text;
  settings_.stall_warning = std::chrono::seconds(4);
  settings_.on_finding = [&](const Finding& finding) {
    const std::scoped_lock lock(mutex);
    text = finding.text;
    ++told;
    told.notify_all();
  };
  RunNets(2, [&](Group& world, Net& net, ParameterSet& set) {
    net.WarmUp(set);
    net.Mark(set, 0, 1);
    if (world.member() == 1) told.wait(0);
    net.Mark(set, 1, 1);
    net.Mark(set, 2, 1);
    EXPECT_THAT(set.FinishStep(), IsOk());
  });
  EXPECT_EQ(told, 2);
  const std::string launched = GetParam() ? "0 buckets launched" : "1 bucket launched";
  EXPECT_THAT(text, ::testing::ContainsRegex("rank 1 .*: alive, in backward, " + launched));
}

TEST_P(WorkerTest, ValuesThatDriftApartAndGradientsThatAreNotFiniteAreFound) {
  for (const std::string kind : {"replica-drift", "non-finite"}) {
    settings_ = {.job = kind, .shared_memory = GetParam(), .policies = "non-finite=stop"};
    RunJob(3, [&](Worker& worker, int rank) {
      Net net(rank);
      const auto set = worker.world().Register(net.Describe());
      absl::Status status = set.status();
      while (status.ok()) {
        if (rank == 1 && kind == "replica-drift") net.values[1][0] += 1;
        worker.Enter(Phase::kForward);
        net.gradients[1][1] = rank == 1 && kind == "non-finite" ? NAN : 0;
        status = (*set)->MarkReady(1);
        if (status.ok()) status = (*set)->FinishStep();
      }
      ExpectFinding(status, kind, 1);
      EXPECT_THAT(FindingOf(status).value_or(Finding{}).parameters, ElementsAre("a"));
    });
  }
}

TEST_P(WorkerTest, JobStopsOnlyOnceAGradientThatIsNotFiniteHasBeenApplied) {
  RunJob(2, [&](Worker& worker, int rank) {
    Net net(rank);
    const auto set = worker.world().Register(net.Describe());
    absl::Status status = set.status();
    int step = 0;
    for (; status.ok() && step < 100; ++step) {
      net.gradients[1][1] = rank == 1 && step % 3 == 1 ? NAN : 0;
      status = (*set)->MarkReady(1);
      if (status.ok()) status = (*set)->FinishStep();
      if (step != 1) net.values[1][1] -= net.gradients[1][1];
    }
    EXPECT_EQ(step, 6);
    ExpectFinding(status, "non-finite", 1);
    EXPECT_THAT(std::string(status.message()), HasSubstr("spoiled from step 4 on"));
  });
}

TEST_P(WorkerTest, WithoutTheCoordinatorRanksMakeGroupsTrainAndRefuseAMismatch) {
  RunJob(3, [&](Worker& worker, int rank) {
    ASSERT_THAT(worker.world().Barrier(), IsOk());
    if (rank == 0) daemon_.Kill();
    ASSERT_THAT(worker.world().Barrier(), IsOk());
    // Ranks 0 and 1 have never needed the address of rank 2.
    const auto group = worker.NewGroup("reversed", {2, 1, 0});
    Net net(rank);
    const auto set = (*group)->Register(net.Describe());
    ASSERT_THAT(set.status(), IsOk());
    net.gradients[1][1] = static_cast<float>(3 * rank);
    ASSERT_THAT((*set)->MarkReady(1), IsOk());
    ASSERT_THAT((*set)->FinishStep(), IsOk());
    EXPECT_FLOAT_EQ(net.gradients[1][1], 3);

    float value = 1;
    const TensorView tensor{.data = &value, .dtype = DType::kFloat32};
    const absl::Status status =
        worker.world().AllReduce(tensor, rank == 1 ? Reduction::kMax : Reduction::kSum);
    EXPECT_EQ(FindingOf(status).value_or(Finding()).kind, "operation-mismatch") << status;
    EXPECT_EQ(value, 1);
  });
}

TEST_P(WorkerTest, RankCannotStartWithoutTheCoordinator) {
  daemon_.Kill();
  WorkerOptions options = Options(1, 2);
  options.connect_timeout = std::chrono::milliseconds(100);
  EXPECT_THAT(Worker::Connect(options).status(),
              FailsWith(absl::StatusCode::kUnavailable, "cannot reach the coordinator"));
}

TEST_P(WorkerTest, DuplicateRankIsRefusedAndTheJobGoesOn) {
  RunJob(2, [&](Worker& worker, int rank) {
    EXPECT_THAT(Worker::Connect(Options(rank, 2)).status(),
                FailsWith(absl::StatusCode::kAlreadyExists, "already taken"));
    EXPECT_THAT(worker.world().Barrier(), IsOk());
  });
}

TEST_P(WorkerTest, BadArgumentsAreRefusedAndChangeNothing) {
  EXPECT_THAT(Worker::Connect(Options(2, 2)).status(), IsInvalid("rank 2"));
  EXPECT_THAT(Worker::Connect({.coordinator = "nowhere"}).status(), IsInvalid("HOST:PORT"));
  RunJob(1, [](Worker& worker, int rank) {
    Group& world = worker.world();
    Net net(rank);
    const auto register_with = [&](const std::function<void(Parameter&)>& spoil) {
      Model model = net.Describe();
      spoil(model.parameters[0]);
      return world.Register(model).status();
    };
    EXPECT_THAT(register_with([](Parameter& p) { p.name = "a"; }), IsInvalid("named \"a\""));
    EXPECT_THAT(register_with([](Parameter& p) { p.name = "\xff"; }), IsInvalid("UTF-8"));
    EXPECT_THAT(register_with([](Parameter& p) { p.value.data = nullptr; }), IsInvalid("memory"));
    EXPECT_THAT(register_with([](Parameter& p) { p.value.shape = {3}; }), IsInvalid("shaped"));
    EXPECT_THAT(register_with([](Parameter& p) { p.gradient.dtype = DType::kInt32; }),
                IsInvalid("floating-point"));
    EXPECT_THAT(world.Register({}).status(), IsInvalid("no parameters"));
    EXPECT_THAT(world.Broadcast({&rank, DType::kInt32}, 1), IsInvalid("root 1"));
    EXPECT_THAT(world.AllReduce({&rank, DType::kBool}), IsInvalid("bool"));
    EXPECT_THAT(world.AllReduce({&rank, DType::kInt32, {-1}}), IsInvalid("[-1]"));
    EXPECT_THAT(world.Gather({&rank, DType::kInt32, {1}, {1, 1}}).status(), IsInvalid("strides"));
    EXPECT_THAT(worker.NewGroup("twice", {0, 0}).status(), IsInvalid("[0, 0]"));

    const auto set = world.Register(net.Describe());
    ASSERT_THAT(set.status(), IsOk());
    EXPECT_THAT((*set)->MarkReady(3), IsInvalid("parameter 3"));
    net.WarmUp(**set);
  });
}

}  // namespace
}  // namespace gradsync
