add_subdirectory(transport)

# The link to the coordinator, over any channel. It needs neither gRPC nor a transport's code.
gradsync_library(gradsync_link
  SOURCES finding_output.cc finding_status.cc hello.cc journal.cc link.cc progress.cc run_summary.cc
  PUBLIC gradsync_common absl::cord absl::inlined_vector Threads::Threads)
target_include_directories(gradsync_link PUBLIC include)

gradsync_library(gradsync_client
  SOURCES buckets.cc collectives.cc environment.cc finite_watch.cc group_link.cc grpc_channel.cc
          reducer.cc sparse.cc step.cc tensors.cc wire.cc worker.cc
  PUBLIC gradsync_link gradsync_transport
  PRIVATE gradsync_services absl::cleanup)
add_library(gradsync::gradsync ALIAS gradsync_client)

if(GRADSYNC_PYTHON)
  add_subdirectory(python)
endif()
