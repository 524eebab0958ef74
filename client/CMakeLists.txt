add_subdirectory(transport)

# The coordinator client, over any channel. It needs neither gRPC nor a transport's code, so TSan's
# tests can link it.
gradsync_library(gradsync_control
  SOURCES
    control/activity_tracker.cc control/backlog.cc control/coordinator_client.cc
    control/coordinator_stream.cc control/finding_output.cc control/finding_status.cc
    control/group_client.cc control/hello.cc control/local_findings.cc control/pending_stop.cc
    control/run_summary.cc
  PUBLIC gradsync_vote absl::cord absl::inlined_vector Threads::Threads)
target_include_directories(gradsync_control PUBLIC include)

gradsync_library(gradsync_client
  SOURCES
    api/environment.cc api/worker.cc
    control/grpc_channel.cc
    observe/fingerprint_reporter.cc observe/non_finite_guard.cc observe/non_finite_tracker.cc
    observe/watched_model.cc
    reduce/backward_state.cc reduce/bucket_queue.cc reduce/collectives.cc reduce/group_transport.cc
    reduce/hook_carrier.cc reduce/hook_plan.cc reduce/host_checks.cc reduce/join.cc
    reduce/launch_history.cc reduce/launch_order.cc reduce/model_declaration.cc reduce/aliasing.cc
    reduce/reducer.cc reduce/sparse.cc reduce/step.cc reduce/tensors.cc reduce/transport_carrier.cc
  PUBLIC gradsync_control gradsync_transport
  PRIVATE gradsync_grpc_stubs absl::cleanup)

# The library that C++ trainers link. It is shared and exports only the public API, so that its gRPC
# cannot clash with a trainer's own.
file(CONFIGURE OUTPUT empty.cc CONTENT "")
add_library(gradsync SHARED ${CMAKE_CURRENT_BINARY_DIR}/empty.cc)
add_library(gradsync::gradsync ALIAS gradsync)
target_link_libraries(gradsync
  PUBLIC absl::inlined_vector absl::status absl::statusor absl::strings
  PRIVATE gradsync_client)
target_compile_features(gradsync PUBLIC cxx_std_20)
target_include_directories(gradsync PUBLIC
  "$<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/common/include>")
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(gradsync PRIVATE LINKER:--version-script=${exports})
set_target_properties(gradsync PROPERTIES
  VERSION ${PROJECT_VERSION}
  SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR}
  LINK_DEPENDS ${exports}
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,gradsync_client,gradsync_control,gradsync_base"
  EXCLUDE_FROM_ALL ${GRADSYNC_PYTHON})

if(GRADSYNC_PYTHON)
  add_subdirectory(python)
else()
  include(${PROJECT_SOURCE_DIR}/cmake/Package.cmake)
endif()
