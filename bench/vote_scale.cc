// Measures the vote of a step at scale, for a model of 1,000 parameters. Prints a line of JSON for
// each group.
//
//   vote_scale real MEMBERS...       Each member is a process, and votes over real sockets.
//   vote_scale simulated MEMBERS...  One thread merges every member's ballot, and encodes and
//   parses
//                                    each message, but sends nothing.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <ctime>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "bench/simulated_job.h"
#include "client/vote/net/frames.h"
#include "client/vote/tree.h"
#include "client/vote/vote_node.h"

namespace gradsync::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kParameters = 1000;
constexpr int kFirstSteps = 3;  // These make the plan, and are not timed.

[[noreturn]] void Fail(const std::string& why) {
  std::cerr << "vote_scale: " << why << '\n';
  _exit(1);
}

double SecondsSince(Clock::time_point began) {
  return std::chrono::duration<double>(Clock::now() - began).count();
}

// What a member's process shares with the others, in place of a store.
struct Slot {
  std::array<char, 512> address;
  std::atomic<std::size_t> address_size;
  double cpu_seconds;
  double step_seconds;
};

class QuietListener final : public VoteListener {
  void OnReport(v1::AttachRequest /*message*/) override {}
  void OnDecided(std::uint32_t /*handle*/, std::uint64_t /*decided*/) override {}
  void OnRefused(const v1::Refusal& refusal, const v1::Operation& /*operation*/) override {
    Fail(refusal.ShortDebugString());
  }
  void OnPeerStop(const v1::Finding& finding) override { Fail(finding.summary()); }
};

void RunMember(std::uint32_t member, std::span<Slot> slots) {
  constexpr int kSteps = 100;
  const std::uint32_t size = slots.size();
  QuietListener listener;
  const auto node =
      VoteNode::Start({.rank = member, .world_size = size, .one_node = true, .has_store = true},
                      listener)
          .value();
  Slot& own = slots[member];
  own.address_size = node->address().copy(own.address.data(), own.address.size());
  const Slot& parent = slots[member == 0 ? 0 : ParentOf(member)];
  while (parent.address_size == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
  std::vector<std::uint32_t> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  const std::uint32_t handle = node->With([&](VoteRouter& router) {
    router.LinkToParent();
    router.ProvideAddress(&parent - slots.data(), {parent.address.data(), parent.address_size});
    return router.Open("world", ranks, {});
  });

  SimulatedJob job(size, kParameters);
  const auto decide = [&](v1::Operation operation) {
    operation.set_group(handle);
    const std::uint64_t request = node->Cast(std::move(operation));
    const auto take = [&](VoteRouter& router) {
      const std::optional<v1::Answer> answer = router.TakeAnswer(request);
      if (answer) job.Adopt(*answer);
      return answer.has_value();
    };
    if (!node->Await(handle, std::chrono::minutes(2), take)) Fail("no answer came");
  };
  decide(job.Registration().operation());
  for (int step = 0; step < kFirstSteps; ++step) decide(job.Step().operation());
  const v1::Operation step = job.Step().operation();
  const std::clock_t cpu_before = std::clock();
  const Clock::time_point began = Clock::now();
  for (int count = 0; count < kSteps; ++count) decide(step);
  own.step_seconds = SecondsSince(began) / kSteps;
  own.cpu_seconds = static_cast<double>(std::clock() - cpu_before) / CLOCKS_PER_SEC / kSteps;
  node->Close(/*finished=*/true);
}

void MeasureReal(std::uint32_t size) {
  void* const shared =
      mmap(nullptr, size * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (shared == MAP_FAILED) Fail("no memory");
  const std::span<Slot> slots(static_cast<Slot*>(shared), size);
  for (std::uint32_t member = 0; member < size; ++member) {
    const pid_t child = fork();
    if (child < 0) Fail("cannot start a member");
    if (child > 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    RunMember(member, slots);
    _exit(0);
  }
  for (int status = 0; wait(&status) > 0;) {
    if (status != 0) Fail("a member failed");
  }
  double busiest = 0;
  for (const Slot& slot : slots) busiest = std::max(busiest, slot.cpu_seconds);
  std::cout << R"({"members": )" << size << R"(, "step_seconds": )" << slots[0].step_seconds
            << R"(, "busiest_seconds": )" << busiest << "}\n"
            << std::flush;
}

// Runs one member's subtree at a time, so that memory does not grow with the group.
class Simulation {
 public:
  explicit Simulation(std::uint32_t size)
      : size_(size), root_(0, size, {}), job_(size, kParameters) {}

  void Measure() {
    constexpr int kSteps = 5;
    Decide(job_.Registration().operation());
    for (int step = 0; step < kFirstSteps; ++step) Decide(job_.Step().operation());
    std::vector<double> seconds(kSteps);
    for (double& each : seconds) each = Decide(job_.Step().operation());
    std::ranges::sort(seconds);
    std::cout << R"({"members": )" << size_ << R"(, "depth": )" << depth_ << R"(, "children": )"
              << ChildrenOf(0, size_).size() << R"(, "busiest_seconds": )" << seconds[kSteps / 2]
              << R"(, "busiest_bytes": )" << root_bytes_ << R"(, "bytes": )" << all_bytes_ << "}\n";
  }

 private:
  static std::string Encode(v1::Vote vote) {
    v1::Frame frame;
    *frame.mutable_vote() = std::move(vote);
    return EncodeFrame(frame);
  }

  static v1::Vote Parse(const std::string& bytes) {
    FrameReader reader;
    reader.Append(bytes);
    return reader.Next(bytes.size()).value().value_or(v1::Frame()).vote();
  }

  // Returns the frame that `member` sends to its parent.
  // NOLINTNEXTLINE(misc-no-recursion): as deep as the tree.
  std::string BallotFrom(std::uint32_t member, const v1::Operation& operation, int level) {
    depth_ = std::max(depth_, level);
    Voter voter(member, size_, {});
    VoteEffects effects;
    voter.Cast(operation, effects);
    for (const std::uint32_t child : ChildrenOf(member, size_)) {
      voter.Receive(child, Parse(BallotFrom(child, operation, level + 1)), effects);
    }
    std::string bytes = Encode(std::move(effects.sends.at(0).vote));
    all_bytes_ += bytes.size();
    return bytes;
  }

  // Returns the root's seconds. It has the most children, and decides too, so it is the busiest.
  double Decide(const v1::Operation& operation) {
    all_bytes_ = root_bytes_ = 0;
    const std::vector<std::uint32_t> children = ChildrenOf(0, size_);
    std::vector<std::string> ballots;
    for (const std::uint32_t child : children) {
      v1::Vote vote = Parse(BallotFrom(child, operation, 1));
      vote.set_sequence(root_.decided());
      root_bytes_ += ballots.emplace_back(Encode(std::move(vote))).size();
    }
    const Clock::time_point began = Clock::now();
    VoteEffects effects;
    root_.Cast(operation, effects);
    for (std::size_t i = 0; i < children.size(); ++i)
      root_.Receive(children[i], Parse(ballots[i]), effects);
    const std::size_t answer_bytes = Encode(effects.sends.at(0).vote).size();
    const double seconds = SecondsSince(began);
    root_bytes_ += answer_bytes * children.size();
    all_bytes_ += answer_bytes * (size_ - 1);
    job_.Adopt(effects.decided.at(0).answer);
    return seconds;
  }

  const std::uint32_t size_;
  Voter root_;
  SimulatedJob job_;
  int depth_ = 0;
  std::size_t root_bytes_ = 0;
  std::size_t all_bytes_ = 0;
};

}  // namespace
}  // namespace gradsync::internal

int main(int argc, char** argv) {
  const std::string mode = argc > 2 ? argv[1] : "";
  if (mode != "real" && mode != "simulated") {
    gradsync::internal::Fail("usage: vote_scale real|simulated MEMBERS...");
  }
  for (const char* word : std::span(argv, argc).subspan(2)) {
    std::uint32_t size = 0;
    if (!absl::SimpleAtoi(word, &size) || size < 2)
      gradsync::internal::Fail("bad number of members");
    mode == "real" ? gradsync::internal::MeasureReal(size)
                   : gradsync::internal::Simulation(size).Measure();
  }
  return 0;
}
