# gradsyncd. Its options and its log are a library so that tests can link them without the servers.
gradsync_library(gradsync_daemon
  SOURCES logging.cc options.cc
  PUBLIC gradsync_flags gradsync_service spdlog::spdlog)

add_executable(gradsyncd gradsyncd.cc)
target_link_libraries(gradsyncd PRIVATE gradsync_daemon gradsync_daemon_site gradsync_rpc)
