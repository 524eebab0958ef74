add_subdirectory(transport)

# The link to the coordinator, over any channel. It needs neither gRPC nor a transport's code.
gradsync_library(gradsync_link
  SOURCES control/finding_output.cc control/finding_status.cc control/hello.cc control/journal.cc control/coordinator_client.cc observe/activity_tracker.cc observe/run_summary.cc
  PUBLIC gradsync_common absl::cord absl::inlined_vector Threads::Threads)
target_include_directories(gradsync_link PUBLIC include)

gradsync_library(gradsync_client
  SOURCES reduce/buckets.cc reduce/collectives.cc api/environment.cc observe/non_finite_tracker.cc control/group_client.cc control/grpc_channel.cc
          reduce/overlap.cc reduce/reducer.cc reduce/sparse.cc reduce/step.cc reduce/tensors.cc reduce/group_transport.cc api/worker.cc
  PUBLIC gradsync_link gradsync_transport
  PRIVATE gradsync_services absl::cleanup)

# What users link. It is shared so that its gRPC stays hidden from any that they have themselves.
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
  LINK_LIBRARY_OVERRIDE "WHOLE_ARCHIVE,gradsync_client,gradsync_link,gradsync_base"
  EXCLUDE_FROM_ALL ${GRADSYNC_PYTHON})

if(GRADSYNC_PYTHON)
  add_subdirectory(python)
else()
  include(${PROJECT_SOURCE_DIR}/cmake/Package.cmake)
endif()
