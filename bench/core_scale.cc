// Times the coordinator's core alone, with no network, on simulated jobs of several sizes. Each
// step takes 100 ms of simulated time, with its heartbeats and ticks. The jobs take turns, step by
// step. Prints a line of JSON for each job, with the real seconds that each step took per rank.
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <deque>
#include <iostream>
#include <vector>

#include "absl/strings/str_join.h"
#include "bench/simulated_job.h"
#include "server/core/coordinator.h"

namespace gradsync::server {
namespace {

class Simulation {
 public:
  Simulation(std::uint32_t ranks, int parameters)
      : ranks_(ranks), parameters_(parameters), job_(ranks, parameters) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Take(core_.OnStreamOpened(rank + 1, now_));
      Take(core_.OnMessage(rank + 1, job_.Hello(rank), now_));
      Take(core_.OnMessage(rank + 1, SimulatedJob::OpenWorld(), now_));
    }
    Operate(job_.Registration());
    for (int step = 0; step < 3; ++step) Operate(job_.Step());
  }

  void TimeStep() {
    constexpr int kStepsPerHeartbeat = 10;
    const v1::AttachRequest heartbeat = job_.Heartbeat();
    const auto began = std::chrono::steady_clock::now();
    for (std::uint64_t rank = job_.steps() % kStepsPerHeartbeat; rank < ranks_;
         rank += kStepsPerHeartbeat) {
      Take(core_.OnMessage(rank + 1, heartbeat, now_));
    }
    for (const Time end = now_ + std::chrono::milliseconds(100); now_ < end;) {
      Take(core_.OnTick(now_ += kTickInterval));
    }
    Operate(job_.Step());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    seconds_.push_back(taken.count() / ranks_);
  }

  void Print() const {
    std::cout << R"({"ranks": )" << ranks_ << R"(, "parameters": )" << parameters_
              << R"(, "seconds": [)" << absl::StrJoin(seconds_, ", ") << "]}\n";
  }

 private:
  void Operate(const v1::AttachRequest& request) {
    const std::uint64_t steps_before = job_.steps();
    for (std::uint32_t rank = 0; rank < ranks_; ++rank) {
      Take(core_.OnMessage(rank + 1, request, now_));
    }
    if (job_.steps() == steps_before) Fail("an operation was not answered");
  }

  void Take(const Effects& effects) {
    for (const Send& send : effects.sends) {
      if (send.message.has_notice()) Fail(send.message.notice().finding().summary());
      if (send.message.has_answer() && send.stream == 1) job_.Adopt(send.Whole().answer());
    }
  }

  [[noreturn]] static void Fail(const std::string& why) {
    std::cerr << "core_scale: " << why << '\n';
    std::exit(1);
  }

  const std::uint32_t ranks_;
  const int parameters_;
  SimulatedJob job_;
  Coordinator core_{""};
  Time now_;
  std::vector<double> seconds_;
};

}  // namespace
}  // namespace gradsync::server

int main() {
  std::deque<gradsync::server::Simulation> jobs;
  for (const std::uint32_t ranks : {1'000, 10'000, 100'000}) jobs.emplace_back(ranks, 1'000);
  jobs.emplace_back(1'000, 10'000);
  for (int step = 0; step < 20; ++step) {
    for (auto& job : jobs) job.TimeStep();
  }
  for (const auto& job : jobs) job.Print();
  return 0;
}
