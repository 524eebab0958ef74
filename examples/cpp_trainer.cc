// A data-parallel trainer with no Python: a two-layer network learns whether a point lies inside a
// circle.
//
//   gradsync run --nproc-per-node 2 --no-python cpp_trainer [STEPS]
//
// Or start each rank by hand, with RANK, WORLD_SIZE, GRADSYNC_COORDINATOR and GRADSYNC_JOB set.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "gradsync/worker.h"

namespace {

constexpr std::int64_t kInputs = 3;  // x, y and a constant for the bias.
constexpr std::int64_t kHidden = 16;
constexpr int kBatch = 32;
constexpr int kTestPoints = 500;
constexpr float kLearningRate = 1.0F;

struct Sample {
  std::array<float, kInputs> input;
  bool inside;
};

Sample Draw(std::mt19937& random) {
  std::uniform_real_distribution<float> coordinate(-2, 2);
  const float x = coordinate(random);
  const float y = coordinate(random);
  return {{x, y, 1}, std::hypot(x, y) < 1.5F};
}

struct Layer {
  Layer(std::int64_t rows, std::int64_t columns, std::mt19937& random)
      : shape{rows, columns}, weights(rows * columns), gradient(rows * columns) {
    std::normal_distribution<float> normal(0, 0.5F);
    std::ranges::generate(weights, [&] { return normal(random); });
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

 private:
  Layer first_;
  Layer second_;
};

absl::Status Train(gradsync::Worker& worker, int steps) {
  gradsync::Group& world = worker.world();
  std::mt19937 random(world.member());
  Network network(random);
  const auto set = world.Register(network.Describe());  // Every rank now has rank 0's weights.
  if (!set.ok()) return set.status();
  std::printf("rank %d: training\n", world.member());
  std::fflush(stdout);

  std::vector<Activations> batch(kBatch);
  for (int step = 0; step < steps; ++step) {
    worker.Enter(gradsync::Phase::kForward);  // Optional; findings then name the phase.
    std::ranges::generate(batch, [&] { return network.Forward(Draw(random)); });
    if (absl::Status status = network.Step(batch, **set); !status.ok()) return status;
  }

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

absl::Status Run(int steps) {
  const auto options = gradsync::WorkerOptions::FromEnvironment();
  if (!options.ok()) return options.status();
  const auto worker = gradsync::Worker::Connect(*options);
  if (!worker.ok()) return worker.status();
  const absl::Status status = Train(**worker, steps);
  if (!status.ok()) (*worker)->Leave(status.ToString());
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  int steps = 500;
  if (argc > 2 || (argc == 2 && !absl::SimpleAtoi(argv[1], &steps))) {
    std::fputs("usage: cpp_trainer [STEPS]\n", stderr);
    return 2;
  }
  const absl::Status status = Run(steps);
  if (status.ok()) return 0;
  std::fprintf(stderr, "cpp_trainer: %s\n", std::string(status.message()).c_str());
  return 1;
}
