// The real CudaApi, and the entry points of the kernels. No other file needs nvcc.
#include <cuda.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <limits>
#include <string>

#include "client/transport/gpu/cuda_api.h"
#include "client/transport/support/scaling.h"
#include "common/status_macros.h"

namespace gradsync::internal {
namespace {

static_assert(CudaApi::kStreamNonBlocking == cudaStreamNonBlocking);

struct Words {
  std::int64_t values[CudaApi::kMaxWordsPerWrite];
};

// The second launch bound asks for two blocks on each multiprocessor. Without that bound, ptxas
// spills registers in order to fit more blocks.
template <CopyDirection kDirection, typename Scaling>
__global__ void __launch_bounds__(kThreadsPerTile, 2)
    CopyKernel(const KernelArguments arguments, const Scaling scaling) {
  CopyTile<kDirection>(arguments, scaling, blockIdx.x, static_cast<int>(threadIdx.x));
}

__global__ void WriteKernel(const __grid_constant__ Words words, std::int64_t* to) {
  to[threadIdx.x] = words.values[threadIdx.x];
}

template <typename Scaling>
auto CopyKernelFor(CopyDirection direction, Scaling /*scaling*/) {
  return direction == CopyDirection::kPack ? CopyKernel<CopyDirection::kPack, Scaling>
                                           : CopyKernel<CopyDirection::kUnpack, Scaling>;
}

absl::Status Check(cudaError_t error, const char* call) {
  if (error == cudaSuccess) return absl::OkStatus();
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          std::string(call) + " failed: " + cudaGetErrorString(error)};
}

cudaStream_t Native(Stream stream) { return static_cast<cudaStream_t>(stream); }
cudaEvent_t Native(CudaEvent event) { return reinterpret_cast<cudaEvent_t>(event); }

absl::StatusOr<CudaEvent> NewEvent(unsigned flags) {
  cudaEvent_t event = nullptr;
  GRADSYNC_RETURN_IF_ERROR(
      Check(cudaEventCreateWithFlags(&event, flags), "cudaEventCreateWithFlags"));
  return reinterpret_cast<CudaEvent>(event);
}

template <typename... Parameters, typename... Arguments>
absl::Status Launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, Stream stream,
                    const Arguments&... arguments) {
  cudaLaunchConfig_t config = {};
  config.gridDim = dim3(blocks);
  config.blockDim = dim3(threads);
  config.stream = Native(stream);
  return Check(cudaLaunchKernelEx(&config, kernel, arguments...), "cudaLaunchKernelEx");
}

template <typename Kernel>
absl::Status LoadKernel(Kernel* kernel) {
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, kernel);
  if (error == cudaSuccess) return absl::OkStatus();
  return absl::FailedPreconditionError(
      std::string("gradsync's kernels do not load on this GPU (") + cudaGetErrorString(error) +
      "); build it with the GPU's architecture in CMAKE_CUDA_ARCHITECTURES");
}

class RealCuda final : public CudaApi {
 public:
  RealCuda(decltype(&cuCtxGetCurrent) get_context, decltype(&cuCtxSetCurrent) set_context)
      : get_context_(get_context), set_context_(set_context) {}

  absl::StatusOr<std::string> DeviceName(int device) override {
    cudaDeviceProp properties;
    GRADSYNC_RETURN_IF_ERROR(
        Check(cudaGetDeviceProperties(&properties, device), "cudaGetDeviceProperties"));
    return std::string(properties.name);
  }

  absl::Status SetDevice(int device) override {
    return Check(cudaSetDevice(device), "cudaSetDevice");
  }

  CudaContext CurrentContext() override {
    CUcontext context = nullptr;
    get_context_(&context);
    return reinterpret_cast<CudaContext>(context);
  }

  void SetCurrentContext(CudaContext context) override {
    set_context_(reinterpret_cast<CUcontext>(context));
  }

  absl::Status RelaxCaptureMode() override {
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    return Check(cudaThreadExchangeStreamCaptureMode(&mode), "cudaThreadExchangeStreamCaptureMode");
  }

  absl::StatusOr<int> HighestStreamPriority() override {
    int lowest = 0;
    int highest = 0;
    GRADSYNC_RETURN_IF_ERROR(Check(cudaDeviceGetStreamPriorityRange(&lowest, &highest),
                                   "cudaDeviceGetStreamPriorityRange"));
    return highest;
  }

  absl::StatusOr<Stream> CreateStream(unsigned flags, int priority) override {
    cudaStream_t stream = nullptr;
    GRADSYNC_RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(&stream, flags, priority),
                                   "cudaStreamCreateWithPriority"));
    return static_cast<Stream>(stream);
  }

  absl::Status DestroyStream(Stream stream) override {
    return Check(cudaStreamDestroy(Native(stream)), "cudaStreamDestroy");
  }

  absl::StatusOr<bool> IsCapturing(Stream stream) override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    const cudaError_t error = cudaStreamIsCapturing(Native(stream), &capture);
    if (error == cudaErrorStreamCaptureImplicit) return true;
    GRADSYNC_RETURN_IF_ERROR(Check(error, "cudaStreamIsCapturing"));
    return capture != cudaStreamCaptureStatusNone;
  }

  absl::StatusOr<CudaEvent> CreateEvent() override { return NewEvent(cudaEventDisableTiming); }

  absl::StatusOr<CudaEvent> CreateTimedEvent() override { return NewEvent(cudaEventDefault); }

  absl::StatusOr<float> MillisecondsBetween(CudaEvent start, CudaEvent end) override {
    float elapsed = 0;
    GRADSYNC_RETURN_IF_ERROR(
        Check(cudaEventElapsedTime(&elapsed, Native(start), Native(end)), "cudaEventElapsedTime"));
    return elapsed;
  }

  absl::Status DestroyEvent(CudaEvent event) override {
    return Check(cudaEventDestroy(Native(event)), "cudaEventDestroy");
  }

  absl::Status RecordEvent(CudaEvent event, Stream stream) override {
    return Check(cudaEventRecord(Native(event), Native(stream)), "cudaEventRecord");
  }

  absl::Status StreamWaitEvent(Stream stream, CudaEvent event) override {
    return Check(cudaStreamWaitEvent(Native(stream), Native(event)), "cudaStreamWaitEvent");
  }

  absl::StatusOr<bool> IsComplete(CudaEvent event) override {
    const cudaError_t error = cudaEventQuery(Native(event));
    if (error == cudaErrorNotReady) return false;
    GRADSYNC_RETURN_IF_ERROR(Check(error, "cudaEventQuery"));
    return true;
  }

  absl::StatusOr<void*> MallocAsync(std::int64_t bytes, Stream stream) override {
    void* memory = nullptr;
    GRADSYNC_RETURN_IF_ERROR(
        Check(cudaMallocAsync(&memory, bytes, Native(stream)), "cudaMallocAsync"));
    return memory;
  }

  absl::Status FreeAsync(void* memory, Stream stream) override {
    return Check(cudaFreeAsync(memory, Native(stream)), "cudaFreeAsync");
  }

  absl::StatusOr<void*> MallocPinned(std::int64_t bytes) override {
    void* memory = nullptr;
    GRADSYNC_RETURN_IF_ERROR(
        Check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable | cudaHostAllocMapped),
              "cudaHostAlloc"));
    return memory;
  }

  absl::Status LoadKernels() override {
    absl::Status status = LoadKernel(WriteKernel);
    const auto load = [&](auto scaling) {
      status.Update(LoadKernel(CopyKernelFor(CopyDirection::kPack, scaling)));
      status.Update(LoadKernel(CopyKernelFor(CopyDirection::kUnpack, scaling)));
    };
    for (const DType dtype :
         {DType::kUInt8, DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64}) {
      VisitScaling(dtype, 1, load);
      VisitScaling(dtype, 2, load);
    }
    load(Narrowing<Float16>{});
    load(Narrowing<BFloat16>{});
    return status;
  }

  absl::Status LaunchCopy(const CopyLaunch& launch, Stream stream) override {
    if (launch.tiles > std::numeric_limits<int>::max()) {
      return absl::InvalidArgumentError("a transfer is too large for one kernel");
    }
    absl::Status status;
    launch.Visit([&](auto scaling) {
      status.Update(Launch(CopyKernelFor(launch.direction, scaling), launch.tiles, kThreadsPerTile,
                           stream, launch.arguments, scaling));
    });
    return status;
  }

  absl::Status LaunchWrite(std::span<const std::int64_t> words, std::int64_t* to,
                           Stream stream) override {
    Words argument = {};
    std::copy(words.begin(), words.end(), argument.values);
    return Launch(WriteKernel, 1, words.size(), stream, argument, to);
  }

 private:
  decltype(&cuCtxGetCurrent) const get_context_;
  decltype(&cuCtxSetCurrent) const set_context_;
};

absl::StatusOr<CudaApi*> Load() {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (driver == nullptr) {
    return absl::FailedPreconditionError(std::string("this host has no NVIDIA driver: ") +
                                         dlerror());
  }
  int devices = 0;
  if (const cudaError_t error = cudaGetDeviceCount(&devices); error != cudaSuccess) {
    return absl::FailedPreconditionError(
        "CUDA " + std::to_string(CUDART_VERSION / 1000) +
        ", which gradsync was built with, finds no usable GPU: " + cudaGetErrorString(error));
  }
  auto* const get = reinterpret_cast<decltype(&cuCtxGetCurrent)>(dlsym(driver, "cuCtxGetCurrent"));
  auto* const set = reinterpret_cast<decltype(&cuCtxSetCurrent)>(dlsym(driver, "cuCtxSetCurrent"));
  if (get == nullptr || set == nullptr) {
    return absl::FailedPreconditionError("libcuda.so.1 lacks cuCtxGetCurrent or cuCtxSetCurrent");
  }
  return new RealCuda(get, set);
}

}  // namespace

absl::StatusOr<CudaApi*> LoadCuda() {
  static const auto* const cuda = new absl::StatusOr<CudaApi*>(Load());
  return *cuda;
}

}  // namespace gradsync::internal
