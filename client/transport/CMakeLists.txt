include(${PROJECT_SOURCE_DIR}/cmake/Cuda.cmake)

find_library(GLOO_LIBRARY gloo REQUIRED)
find_path(GLOO_INCLUDE_DIR gloo/transport/context.h REQUIRED)
find_package(hwy CONFIG REQUIRED GLOBAL)
find_path(FP16_INCLUDE_DIR fp16.h REQUIRED)

gradsync_library(gradsync_transport
  SOURCES
    backend.cc cpu_transport.cc ../base/fork_guard.cc host/fingerprint.cc host/pack.cc host/reduce.cc
    host/vector.cc layout.cc monitor.cc transport.cc
    gloo/collectives.cc gloo/mesh.cc gloo/worker.cc
    gpu/communicator.cc gpu/device.cc gpu/kernel_table.cc gpu/nccl_api.cc gpu/nccl_transport.cc
    gpu/nccl_worker.cc gpu/staged_transport.cc gpu/staging.cc gpu/timeline.cc
    shm/hierarchy.cc shm/region.cc shm/ring.cc
  PUBLIC gradsync_base absl::function_ref
  PRIVATE absl::cleanup hwy::hwy ${GLOO_LIBRARY} Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(gradsync_transport SYSTEM
  PUBLIC ${FP16_INCLUDE_DIR} PRIVATE ${GLOO_INCLUDE_DIR})

# Highway is a hundred times as slow unless it is inlined, so sanitizers get it optimised too.
# It must round as the scalar code does. The last flag lets GCC vectorise that code for float16.
set_source_files_properties(host/vector.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "$<$<BOOL:${GRADSYNC_SANITIZE}>:-O1>;-ffp-contract=off;-fno-trapping-math"
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

if(GRADSYNC_HAVE_CUDA)
  target_sources(gradsync_transport PRIVATE gpu/cuda_api.cu)
  target_link_libraries(gradsync_transport PRIVATE ${CUDART_ARCHIVE} rt)
  if(NCCL_INCLUDE_DIR)
    target_sources(gradsync_transport PRIVATE gpu/nccl_abi_check.cc)
    target_include_directories(gradsync_transport SYSTEM
      PRIVATE ${NCCL_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  endif()
else()
  target_sources(gradsync_transport PRIVATE gpu/cuda_absent.cc)
endif()
