find_library(GLOO_LIBRARY gloo REQUIRED)
find_path(GLOO_INCLUDE_DIR gloo/transport/context.h REQUIRED)
find_path(FP16_INCLUDE_DIR fp16.h REQUIRED)

gradsync_library(gradsync_transport
  SOURCES
    backend.cc cpu_transport.cc fork_guard.cc host_pack.cc host_reduce.cc layout.cc monitor.cc
    transport.cc gloo/collectives.cc gloo/mesh.cc gloo/worker.cc
  PUBLIC gradsync_base absl::function_ref
  PRIVATE absl::cleanup ${GLOO_LIBRARY} Threads::Threads)
target_include_directories(gradsync_transport SYSTEM PUBLIC ${FP16_INCLUDE_DIR})
target_include_directories(gradsync_transport SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})

# Lets GCC vectorise the selections in the float16 conversions. It changes no result.
set_source_files_properties(host_pack.cc host_reduce.cc
  PROPERTIES COMPILE_OPTIONS -fno-trapping-math)
