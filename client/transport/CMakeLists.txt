# The transports, which move tensors between ranks. Start with transport.h, the contract.
# folders.ini, at the repository's root, says what each subfolder holds and may include.

include(${PROJECT_SOURCE_DIR}/cmake/Cuda.cmake)

gradsync_library(gradsync_transport
  SOURCES
    layout.cc transport.cc
    support/backend.cc support/flat_array.cc support/monitor.cc support/thread.cc
    host/fingerprint.cc host/pack.cc host/reduce.cc host/vector.cc
    gpu/device.cc gpu/event_timeline.cc gpu/kernel_table.cc gpu/staging.cc
    shm/hosts.cc shm/region.cc shm/ring.cc
    gloo/collectives.cc gloo/worker_thread.cc
    nccl/api.cc nccl/communicator.cc nccl/worker_thread.cc
    backends/cpu_transport.cc backends/hierarchy.cc backends/nccl_transport.cc
    backends/process_group_transport.cc backends/staged_transport.cc
    factory/connect_transport.cc
  PUBLIC gradsync_base gradsync_client_base absl::function_ref
  PRIVATE absl::cleanup hwy::hwy Threads::Threads ${CMAKE_DL_LIBS})

if(GLOO_LIBRARY)
  target_sources(gradsync_transport PRIVATE gloo/mesh.cc)
  target_link_libraries(gradsync_transport PRIVATE ${GLOO_LIBRARY})
else()
  message(STATUS "No Gloo: building without connections of our own between hosts' CPUs")
  target_sources(gradsync_transport PRIVATE gloo/mesh_absent.cc)
endif()

# Highway is a hundred times as slow unless it is inlined, so this file is optimised even under
# sanitizers. Contraction is off so that the vector code rounds as the scalar code does. Without
# trapping math, GCC can vectorise the scalar code for float16.
set_source_files_properties(host/vector.cc PROPERTIES
  SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_OPTIONS "$<$<BOOL:${GRADSYNC_SANITIZE}>:-O1>;-ffp-contract=off;-fno-trapping-math"
  COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SSE4)")

if(GRADSYNC_HAVE_CUDA)
  target_sources(gradsync_transport PRIVATE gpu/cuda_api.cu)
  target_link_libraries(gradsync_transport PRIVATE ${CUDART_ARCHIVE} rt)
  if(NCCL_INCLUDE_DIR)
    target_sources(gradsync_transport PRIVATE nccl/abi_check.cc)
    target_include_directories(gradsync_transport SYSTEM
      PRIVATE ${NCCL_INCLUDE_DIR} ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  endif()
else()
  target_sources(gradsync_transport PRIVATE gpu/cuda_absent.cc)
endif()
