// Times the coordinator's core alone, with no network, on simulated jobs of several sizes. Each
// takes ten steps in a simulated second, with its heartbeats and ticks. The jobs take turns, second
// by second. Prints a line of JSON for each job, with the real seconds that a step took per rank,
// and the heap that the job holds per rank.
#include <malloc.h>

#include <algorithm>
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
    const double before = HeapBytes();
    const v1::AttachRequest start = job_.Start();
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Take(core_.OnStreamOpened(rank + 1, now_));
      Take(core_.OnMessage(rank + 1, job_.Hello(rank), now_));
      Take(core_.OnMessage(rank + 1, start, now_));
    }
    Take(core_.OnMessage(1, job_.NewPlan(), now_));
    heap_bytes_ = peak_heap_bytes_ = HeapBytes() - before;
  }

  // The ranks' batches are spread evenly over the second.
  void TimeSecond() {
    const std::uint32_t ticks = std::chrono::seconds(1) / kTickInterval;
    const v1::AttachRequest batch = job_.NextSecond();
    const double before = HeapBytes();
    std::chrono::duration<double> taken{};
    for (std::uint32_t tick = 0; tick < ticks; ++tick) {
      const auto began = std::chrono::steady_clock::now();
      for (std::uint32_t rank = tick; rank < ranks_; rank += ticks) {
        Take(core_.OnMessage(rank + 1, batch, now_));
      }
      Take(core_.OnTick(now_ += kTickInterval));
      taken += std::chrono::steady_clock::now() - began;
      if (tick == ticks - 2)
        peak_heap_bytes_ = std::max(peak_heap_bytes_, heap_bytes_ + HeapBytes() - before);
    }
    heap_bytes_ += HeapBytes() - before;
    if (core_.Summaries("").at(0).steps() != job_.steps()) Fail("a step was not recorded");
    seconds_.push_back(taken.count() / ranks_ / SimulatedJob::kStepsPerSecond);
  }

  void Print() const {
    std::cout << R"({"ranks": )" << ranks_ << R"(, "parameters": )" << parameters_
              << R"(, "KiB_per_rank": )" << peak_heap_bytes_ / ranks_ / 1024 << R"(, "seconds": [)"
              << absl::StrJoin(seconds_, ", ") << "]}\n";
  }

 private:
  static double HeapBytes() {
    const struct mallinfo2 heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd);
  }

  static void Take(const Effects& effects) {
    for (const Send& send : effects.sends) {
      if (send.message.has_notice()) Fail(send.Whole().notice().finding().summary());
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
  double heap_bytes_ = 0;
  double peak_heap_bytes_ = 0;
};

}  // namespace
}  // namespace gradsync::server

int main() {
  std::deque<gradsync::server::Simulation> jobs;
  for (const std::uint32_t ranks : {1'000, 10'000, 100'000}) jobs.emplace_back(ranks, 1'000);
  jobs.emplace_back(1'000, 10'000);
  for (int second = 0; second < 6; ++second) {
    for (auto& job : jobs) job.TimeSecond();
  }
  for (const auto& job : jobs) job.Print();
  return 0;
}
