// Times an in-place float32 all-reduce in gradsync's transport, in Open MPI and in Gloo. The three
// take turns, so that all see the same conditions. Only gradsync also scales the values and looks
// for NaN. Prints one line of JSON for each size.
//
//   mpirun -n 2 all_reduce EMPTY_DIRECTORY
#include <gloo/allreduce.h>
#include <gloo/math.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/tcp/device.h>
#include <mpi.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "client/transport/factory/connect_transport.h"
#include "client/transport/transport.h"

namespace gradsync::internal {
namespace {

constexpr int kLongestExchange = 4096;

void Require(const absl::Status& status) {
  if (status.ok()) return;
  std::cerr << "all_reduce: " << status << '\n';
  MPI_Abort(MPI_COMM_WORLD, 1);
}

std::vector<std::string> ExchangeOverMpi(int size, std::string value) {
  value += '.';  // Marks where the padding begins.
  value.resize(kLongestExchange);
  std::string all(value.size() * size, '\0');
  MPI_Allgather(value.data(), kLongestExchange, MPI_CHAR, all.data(), kLongestExchange, MPI_CHAR,
                MPI_COMM_WORLD);
  std::vector<std::string> values;
  for (int member = 0; member < size; ++member) {
    value = all.substr(member * value.size(), value.size());
    values.push_back(value.substr(0, value.rfind('.')));
  }
  return values;
}

// One of the implementations that are compared, and its timings. `scale` is the factor by which it
// multiplies the sum.
struct Contender {
  const char* name;
  std::function<void(std::vector<float>&)> all_reduce;
  float scale;
  std::vector<double> seconds;
};

// Runs one all-reduce, checks its result, and returns the seconds that the slowest rank took.
double Time(const Contender& contender, std::vector<float>& values, int rank, int size) {
  std::ranges::fill(values, static_cast<float>(rank + 1));
  MPI_Barrier(MPI_COMM_WORLD);
  const auto began = std::chrono::steady_clock::now();
  contender.all_reduce(values);
  double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  const float expected = contender.scale * static_cast<float>(size * (size + 1)) / 2;
  if (std::ranges::count(values, expected) != std::ssize(values)) {
    Require(absl::DataLossError(std::string(contender.name) + " gave a wrong sum"));
  }
  return seconds;
}

void Compare(int rank, int size, const std::string& directory) {
  const auto transport = ConnectTransport(
      {.member = rank, .size = size, .exchange = std::bind_front(ExchangeOverMpi, size)});
  Require(transport.status());
  if (!(*transport)->route().is_direct()) Require(absl::UnavailableError("no shared memory"));
  const std::unique_ptr<Slot> slot = (*transport)->NewSlot();
  const auto ours = [&](std::vector<float>& values) {
    std::uint32_t flag = 0;
    const Segment all = {
        .data = values.data(), .count = std::ssize(values), .non_finite_flag = &flag};
    Require((*transport)
                ->Run(*slot, {.dtype = DType::kFloat32, .count = all.count, .mark = 1},
                      {{&all, 1}, {&all, 1}, 0.5}, nullptr));
  };
  const auto mpi = [](std::vector<float>& values) {
    MPI_Allreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_FLOAT, MPI_SUM,
                  MPI_COMM_WORLD);
  };
  const auto context = std::make_shared<gloo::rendezvous::Context>(rank, size);
  gloo::rendezvous::FileStore store(directory);
  auto device = gloo::transport::tcp::CreateDevice("127.0.0.1");
  context->connectFullMesh(store, device);
  const auto over_gloo = [&](std::vector<float>& values) {
    gloo::AllreduceOptions options(context);
    options.setOutput(values.data(), values.size());
    options.setReduceFunction([](void* sum, const void* a, const void* b, std::size_t count) {
      gloo::sum<float>(sum, a, b, count);
    });
    gloo::allreduce(options);
  };

  for (const std::size_t mebibytes : {1, 25, 100}) {
    std::vector<float> values((mebibytes << 20U) / sizeof(float));
    std::vector<Contender> contenders = {
        {"gradsync", ours, 0.5}, {"Open MPI", mpi, 1}, {"Gloo", over_gloo, 1}};
    constexpr int kUntimed = 3;
    for (int round = 0; round < kUntimed + (mebibytes == 1 ? 300 : 30); ++round) {
      for (std::size_t turn = 0; turn < contenders.size(); ++turn) {
        Contender& contender = contenders[(round + turn) % contenders.size()];
        // Run once untimed, so that no implementation pays for the state in which the previous one
        // left the caches.
        Time(contender, values, rank, size);
        const double seconds = Time(contender, values, rank, size);
        if (round >= kUntimed) contender.seconds.push_back(seconds);
      }
    }
    if (rank != 0) continue;
    std::cout << R"({"MiB": )" << mebibytes;
    for (const Contender& contender : contenders) {
      std::cout << ", \"" << contender.name << "\": [" << absl::StrJoin(contender.seconds, ", ")
                << "]";
    }
    std::cout << "}\n" << std::flush;
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace gradsync::internal

int main(int argc, char** argv) {
  if (argc != 2) {
    std::cerr << "usage: mpirun -n 2 all_reduce EMPTY_DIRECTORY\n";
    return 2;
  }
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  gradsync::internal::Compare(rank, size, argv[1]);
  MPI_Finalize();
  return 0;
}
