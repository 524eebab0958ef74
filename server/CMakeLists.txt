add_subdirectory(core)

# The core behind its lock. TSan's tests need no more than this.
gradsync_library(gradsync_dispatcher SOURCES service/dispatcher.cc os/process.cc PUBLIC gradsync_core)

find_package(SQLite3 REQUIRED)
gradsync_library(gradsync_shell
  SOURCES
    service/access.cc service/catalog.cc daemon/options.cc flags.cc service/pending_connections.cc os/registry.cc os/sockets.cc
    history/database.cc history/directory.cc history/history.cc history/store.cc
  PUBLIC gradsync_dispatcher
  PRIVATE SQLite::SQLite3)

gradsync_library(gradsync_reports
  SOURCES ctl/job_table.cc ctl/status_text.cc ctl/trace.cc
  PUBLIC gradsync_core)

add_subdirectory(web)

find_library(GRPC_REFLECTION_ARCHIVE libgrpc++_reflection.a REQUIRED)
add_executable(gradsyncd daemon/gradsyncd.cc rpc/gate.cc rpc/rpc_server.cc rpc/worker_service.cc)
target_link_libraries(gradsyncd PRIVATE gradsync_web ${GRPC_REFLECTION_ARCHIVE})
add_executable(gradsyncctl
  ctl/commands.cc ctl/gradsyncctl.cc ctl/options.cc ctl/remote.cc ctl/sources.cc ctl/watch.cc)
target_link_libraries(gradsyncctl PRIVATE gradsync_reports)
foreach(program gradsyncd gradsyncctl)
  target_link_libraries(${program} PRIVATE gradsync_shell gradsync_services)
  target_compile_definitions(${program} PRIVATE GRADSYNC_VERSION="${PROJECT_VERSION}")
endforeach()

if(GRADSYNC_PYTHON)
  install(TARGETS gradsyncd gradsyncctl RUNTIME DESTINATION gradsync/bin)
else()
  install(TARGETS gradsyncd gradsyncctl)
endif()
