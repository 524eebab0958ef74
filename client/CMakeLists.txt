add_subdirectory(transport)

gradsync_library(gradsync_client
  SOURCES buckets.cc collectives.cc environment.cc finding_status.cc group_link.cc grpc_channel.cc
          link.cc progress.cc reducer.cc sparse.cc step.cc tensors.cc wire.cc worker.cc
  PUBLIC gradsync_common gradsync_transport absl::inlined_vector
  PRIVATE gradsync_services absl::cleanup)
target_include_directories(gradsync_client PUBLIC include)
add_library(gradsync::gradsync ALIAS gradsync_client)

if(GRADSYNC_PYTHON)
  add_subdirectory(python)
endif()
