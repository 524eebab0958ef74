// Tests the straggler detector on simulated step times. bench/straggler_sim.cc runs the same
// simulation at full size.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <string>
#include <utility>
#include <vector>

#include "bench/straggler_simulation.h"
#include "tests/server/core/harness.h"

namespace gradsync::server {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;
using ::testing::SizeIs;

using Phases = StragglerSimulation::Phases;

std::vector<std::string> Texts(const StragglerSimulation& simulation) {
  std::vector<std::string> texts;
  for (const FindingDraft& draft : simulation.findings()) {
    if (draft.quiet && draft.fold_key == "rotating") continue;  // Noise alone can cause this note.
    texts.push_back(RenderFinding(draft.finding, ""));
  }
  return texts;
}

TEST(StragglerTest, RankThatIsATenthSlowerIsNamedWithinAHundredSteps) {
  for (const auto& [ranks, runs] : {std::pair(2, 300), {3, 200}, {8, 100}, {1024, 2}}) {
    int named = 0;
    for (int run = 0; run < runs; ++run) {
      named += StragglerSimulation(ranks, run).StepsToName(100) > 0 ? 1 : 0;
    }
    EXPECT_GE(named * 100, runs * 99) << ranks << " ranks";
  }
}

TEST(StragglerTest, HealthyStepsRaiseNoWarning) {
  for (const auto& [ranks, steps] : {std::pair(2, 100'000), {3, 50'000}, {256, 1000}}) {
    StragglerSimulation simulation(ranks, 1);
    for (int step = 0; step < steps; ++step) simulation.Step();
    EXPECT_THAT(Texts(simulation), IsEmpty()) << ranks << " ranks";
  }
}

TEST(StragglerTest, NamesThePhaseAndTheCostAndThenTheRecovery) {
  const std::array<std::string, 4> names = {"input", "forward", "backward", "optimizer"};
  for (std::size_t phase = 0; phase < names.size(); ++phase) {
    StragglerSimulation simulation(2, phase);
    for (int step = 0; step < 500; ++step) {
      simulation.Step([&](std::uint32_t rank, Phases& phases) { phases[phase] += rank * 50e3; });
    }
    EXPECT_THAT(Texts(simulation),
                ElementsAre(AllOf(HasSubstr("rank 1 is "), HasSubstr(names[phase] + " phase"),
                                  testing::ContainsRegex("costs the job [45][0-9] ms a step"))));
    for (int step = 0; step < 100; ++step) simulation.Step();
    ASSERT_THAT(Texts(simulation), SizeIs(2));
    EXPECT_THAT(Texts(simulation).back(), HasSubstr("note (straggler): rank 1 has recovered"));
  }
}

// The findings after 200 steps of two ranks that each work for 10 ms. By rank, `waits_us` is how
// long the rank waits for its DataLoader, and `needs_us` how long the DataLoader needs for a batch.
std::vector<FindingDraft> WithLoaders(std::array<int, 2> waits_us, std::array<int, 2> needs_us) {
  std::array<v1::PhaseTimes, 2> times;
  for (std::size_t rank = 0; rank < times.size(); ++rank) {
    times[rank].set_backward_us(10'000);
    times[rank].set_input_us(waits_us[rank]);
    times[rank].set_loader_wait_us(waits_us[rank]);
    times[rank].set_loader_us(needs_us[rank]);
  }
  const std::array<const v1::PhaseTimes*, 2> pointers = {times.data(), &times[1]};
  const std::array<std::uint32_t, 2> ranks = {0, 1};
  StragglerDetector detector;
  std::vector<FindingDraft> findings;
  for (int step = 0; step < 200; ++step) detector.Observe(pointers, ranks, Roster(2), findings);
  return findings;
}

TEST(StragglerTest, RankThatLagsBehindEquallySlowLoadersIsNotBlamed) {
  for (const int first_wait : {0, 90'000}) {
    const std::vector<FindingDraft> findings =
        WithLoaders({first_wait, 90'000}, {100'000, 100'000});
    ASSERT_THAT(findings, SizeIs(1));
    EXPECT_THAT(RenderFinding(findings[0].finding, ""),
                HasSubstr("note (straggler): the job is bound by its input"));
    EXPECT_EQ(findings[0].quiet, first_wait > 0);
  }
}

TEST(StragglerTest, SlowestLoaderCostsOnlyWhatTheOthersCouldGain) {
  const std::vector<FindingDraft> findings = WithLoaders({0, 140'000}, {100'000, 150'000});
  ASSERT_THAT(findings, SizeIs(1));
  EXPECT_THAT(findings[0].finding.summary(),
              AllOf(HasSubstr("rank 1 is 50% slower"), HasSubstr("input"), HasSubstr("50 ms")));
}

TEST(StragglerTest, RanksOfOneSlowHostShareAFindingButASlowMajorityIsNotBlamed) {
  for (const std::uint32_t slow : {8, 13}) {
    StragglerSimulation simulation(16, 1);
    for (int step = 0; step < 300; ++step) {
      simulation.Step(
          [&](std::uint32_t rank, Phases& times) { times[2] += rank < slow ? 40e3 : 0; });
    }
    if (slow == 8) {
      EXPECT_THAT(Texts(simulation), ElementsAre(HasSubstr("ranks 0-7 are ")));
    } else {
      EXPECT_THAT(simulation.Warnings(), IsEmpty());
    }
  }
}

TEST(StragglerTest, ImbalanceThatRotatesIsAQuietNote) {
  for (const bool collects_garbage : {false, true}) {
    StragglerSimulation simulation(3, 1);
    for (int step = 0; step < 20'000; ++step) {
      simulation.Step([&](std::uint32_t /*rank*/, Phases& phases) {
        const double draw = simulation.Uniform();
        phases[1] += collects_garbage ? (draw < 0.3 ? 150e3 : 0) : draw * 150e3;
      });
    }
    EXPECT_THAT(simulation.Warnings(), IsEmpty());
    ASSERT_THAT(simulation.findings(), Not(IsEmpty()));
    EXPECT_TRUE(simulation.findings()[0].quiet);
    EXPECT_THAT(simulation.findings()[0].finding.summary(), HasSubstr("take turns"));
  }
}

TEST(StragglerTest, WholeJobSlowingDownBlamesNobody) {
  StragglerSimulation simulation(4, 1);
  for (int step = 0; step < 600; ++step) {
    simulation.Step(
        [&](std::uint32_t /*rank*/, Phases& times) { times[0] += step > 200 ? 60e3 : 0; });
  }
  EXPECT_THAT(Texts(simulation),
              ElementsAre(AllOf(HasSubstr("note (straggler): the whole job"), HasSubstr("input"))));
}

TEST(StragglerTest, NeedsARatioAFloorAndPersistence) {
  const auto warns = [](double usual, double excess, int steps, std::uint64_t starved = 0) {
    StragglerSimulation simulation(2, 1);
    simulation.Starve(1, starved);
    for (int step = 0; step < steps; ++step) {
      simulation.Step(
          [&](std::uint32_t rank, Phases& phases) { phases = {usual + (rank * excess), 0, 0, 0}; });
    }
    return !simulation.Warnings().empty();
  };
  EXPECT_TRUE(warns(20e3, 5e3, 200));
  EXPECT_FALSE(warns(1e6, 20e3, 5000));
  EXPECT_FALSE(warns(2e3, 2e3, 5000));
  EXPECT_FALSE(warns(20e3, 5e3, 100));
  EXPECT_FALSE(warns(100e3, 10e6, 20));
  EXPECT_FALSE(warns(100e3, 50e3, 300, 50'000));
  EXPECT_TRUE(warns(100e3, 50e3, 500, 50'000));
}

TEST(StragglerTest, StepReportsReachTheDetectorAndVerdictsTellTheWait) {
  Harness harness;
  FakeJob job(harness, {.ranks = 2, .policies = "straggler=stop"});
  job.Register();
  int steps = 0;
  for (; steps < 100; ++steps) {
    for (const std::uint32_t rank : {0, 1}) {
      job.Operate(rank, job.Step(absl::StrCat("times { optimizer_us: ", rank + 1, "00000 }")));
    }
    if (!job.Stop().empty()) break;
    EXPECT_EQ(job.TakeAll().verdict().wait_us(), steps == 0 ? 0 : 50'000);
  }
  EXPECT_EQ(job.Stop(), "straggler 1");
  EXPECT_EQ(steps, 30);
}

}  // namespace
}  // namespace gradsync::server
