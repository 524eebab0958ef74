// Compares the CUDA kernels with the host's code on GPU 0. Exits with 0 if they agree, 1 if not,
// and 77 if there is no GPU. With --bandwidth, it times them instead.
#include <iostream>
#include <string>

#include "client/transport/gpu/cuda_api.h"
#include "tests/client/transport/gpu/kernel_bandwidth.h"
#include "tests/client/transport/gpu/kernel_comparison.h"

int main(int argc, char** argv) {
  const absl::StatusOr<gradsync::internal::CudaApi*> cuda = gradsync::internal::LoadCuda();
  if (!cuda.ok()) {
    std::cout << "skipped: " << cuda.status().message() << '\n';
    return 77;
  }
  if (argc == 2 && std::string(argv[1]) == "--bandwidth") {
    const absl::StatusOr<std::string> rates = gradsync::internal::MeasureBandwidth(**cuda);
    std::cout << rates.value_or(rates.status().ToString()) << '\n';
    return rates.ok() ? 0 : 1;
  }
  const std::string card = (*cuda)->DeviceName(0).value_or("an unknown GPU");
  const absl::StatusOr<int> cases = gradsync::internal::CompareKernelsWithHost(**cuda, 0);
  if (!cases.ok()) {
    std::cout << "FAILED on " << card << ": " << cases.status().message() << '\n';
    return 1;
  }
  std::cout << "passed: " << *cases << " cases on " << card << '\n';
  return 0;
}
