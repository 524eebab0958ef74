// A data-parallel trainer with no Python: a two-layer network learns whether a point lies inside a
// circle.
//
//   gradsync run --nproc-per-node 2 --no-python cpp_trainer [STEPS [PAUSE_MS]]
//
// Or start each rank by hand, with RANK, WORLD_SIZE, GRADSYNC_COORDINATOR and GRADSYNC_JOB set.
// PAUSE_MS stands in for loading a batch. SIGTERM to any rank ends the training early, and in
// order.
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/numbers.h"
#include "gradsync/worker.h"

namespace {

constexpr std::int64_t kInputs = 3;  // x, y and a constant for the bias.
constexpr std::int64_t kHidden = 16;
constexpr int kBatch = 32;
constexpr int kTestPoints = 500;
constexpr int kStepsBetweenStopChecks = 10;
constexpr float kLearningRate = 1.0F;

volatile std::sig_atomic_t asked_to_stop = 0;

// Unlike the standard distributions, this gives the same numbers everywhere.
float Uniform(std::mt19937& random, float bound) {
  return bound * ((static_cast<float>(random() >> 8U) / (1U << 23U)) - 1);
}

struct Sample {
  std::array<float, kInputs> input;
  bool inside;
};

Sample Draw(std::mt19937& random) {
  const float x = Uniform(random, 2);
  const float y = Uniform(random, 2);
  return {{x, y, 1}, std::hypot(x, y) < 1.5F};
}

struct Layer {
  Layer(std::int64_t rows, std::int64_t columns, std::mt19937& random)
      : shape{rows, columns}, weights(rows * columns), gradient(rows * columns) {
    std::ranges::generate(weights, [&] { return Uniform(random, 1); });
  }

  gradsync::Parameter Describe(const std::string& name) {
    return {name,
            {weights.data(), gradsync::DType::kFloat32, shape},
            {gradient.data(), gradsync::DType::kFloat32, shape}};
  }

  void Descend() {
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= kLearningRate * gradient[i];
  }

  gradsync::Dims shape;
  std::vector<float> weights;
  std::vector<float> gradient;
};

struct Activations {
  Sample sample;
  std::array<float, kHidden> hidden = {};
  float error = 0;  // The predicted probability less the label.
};

class Network {
 public:
  static constexpr std::size_t kFirst = 0;
  static constexpr std::size_t kSecond = 1;

  explicit Network(std::mt19937& random)
      : first_(kHidden, kInputs, random), second_(1, kHidden, random) {}

  gradsync::Model Describe() {
    return {.name = "circle", .parameters = {first_.Describe("first"), second_.Describe("second")}};
  }

  [[nodiscard]] Activations Forward(const Sample& sample) const {
    Activations result{sample};
    float logit = 0;
    for (std::int64_t unit = 0; unit < kHidden; ++unit) {
      float sum = 0;
      for (std::int64_t i = 0; i < kInputs; ++i) {
        sum += first_.weights[(unit * kInputs) + i] * sample.input[i];
      }
      result.hidden[unit] = std::tanh(sum);
      logit += second_.weights[unit] * result.hidden[unit];
    }
    result.error = (1 / (1 + std::exp(-logit))) - (sample.inside ? 1.0F : 0.0F);
    return result;
  }

  // Each layer's gradient can be on its way while the next is computed.
  absl::Status Step(const std::vector<Activations>& batch, gradsync::ParameterSet& set) {
    std::ranges::fill(second_.gradient, 0);
    for (const Activations& each : batch) {
      for (std::int64_t unit = 0; unit < kHidden; ++unit) {
        second_.gradient[unit] += each.error * each.hidden[unit] / kBatch;
      }
    }
    if (absl::Status status = set.MarkReady(kSecond); !status.ok()) return status;

    std::ranges::fill(first_.gradient, 0);
    for (const Activations& each : batch) {
      for (std::int64_t unit = 0; unit < kHidden; ++unit) {
        const float slope = 1 - (each.hidden[unit] * each.hidden[unit]);
        for (std::int64_t i = 0; i < kInputs; ++i) {
          first_.gradient[(unit * kInputs) + i] +=
              each.error * second_.weights[unit] * slope * each.sample.input[i] / kBatch;
        }
      }
    }
    if (absl::Status status = set.MarkReady(kFirst); !status.ok()) return status;

    if (absl::Status status = set.FinishStep(); !status.ok()) return status;
    first_.Descend();
    second_.Descend();
    return absl::OkStatus();
  }

  [[nodiscard]] const std::vector<float>& output_weights() const { return second_.weights; }

 private:
  Layer first_;
  Layer second_;
};

absl::Status Train(gradsync::Worker& worker, int steps, std::chrono::milliseconds pause) {
  gradsync::Group& world = worker.world();
  std::mt19937 random(world.member());
  Network network(random);
  const auto set = world.Register(network.Describe());  // Every rank now has rank 0's weights.
  if (!set.ok()) return set.status();
  std::printf("rank %d: training\n", world.member());
  std::fflush(stdout);

  std::vector<Activations> batch(kBatch);
  int step = 0;
  for (std::int32_t stop = 0; step < steps && stop == 0;) {
    std::this_thread::sleep_for(pause);
    worker.Enter(gradsync::Phase::kForward);  // Optional; findings then name the phase.
    std::ranges::generate(batch, [&] { return network.Forward(Draw(random)); });
    if (absl::Status status = network.Step(batch, **set); !status.ok()) return status;
    if (++step % kStepsBetweenStopChecks != 0) continue;
    stop = asked_to_stop;  // All ranks must stop after the same step.
    if (absl::Status status = world.AllReduce({&stop, gradsync::DType::kInt32}); !status.ok())
      return status;
  }
  std::printf("rank %d: after %d steps, the output weights are", world.member(), step);
  for (const float weight : network.output_weights()) std::printf(" %.7g", weight);
  std::printf("\n");

  std::int64_t correct = 0;
  for (int point = 0; point < kTestPoints; ++point) {
    if (std::abs(network.Forward(Draw(random)).error) < 0.5F) ++correct;
  }
  const absl::Status status = world.AllReduce({&correct, gradsync::DType::kInt64});
  if (status.ok() && world.member() == 0) {
    std::printf("accuracy %.1f%%\n",
                100.0 * static_cast<double>(correct) / (kTestPoints * world.size()));
  }
  return status;
}

absl::Status Run(int steps, std::chrono::milliseconds pause) {
  const auto options = gradsync::WorkerOptions::FromEnvironment();
  if (!options.ok()) return options.status();
  const auto worker = gradsync::Worker::Connect(*options);
  if (!worker.ok()) return worker.status();
  const absl::Status status = Train(**worker, steps, pause);
  if (!status.ok()) (*worker)->Leave(status.ToString());
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  int steps = 500;
  int pause_ms = 0;
  if (argc > 3 || (argc > 1 && !absl::SimpleAtoi(argv[1], &steps)) ||
      (argc > 2 && !absl::SimpleAtoi(argv[2], &pause_ms))) {
    std::fputs("usage: cpp_trainer [STEPS [PAUSE_MS]]\n", stderr);
    return 2;
  }
  std::signal(SIGTERM, [](int /*signal*/) { asked_to_stop = 1; });
  const absl::Status status = Run(steps, std::chrono::milliseconds(pause_ms));
  if (status.ok()) return 0;
  std::fprintf(stderr, "cpp_trainer: %s\n", std::string(status.message()).c_str());
  return 1;
}
