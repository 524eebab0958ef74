# gradsyncd. Its options are a library so that tests can link them without the servers.
gradsync_library(gradsync_daemon_options SOURCES options.cc PUBLIC gradsync_flags gradsync_service)

add_executable(gradsyncd gradsyncd.cc)
target_link_libraries(gradsyncd PRIVATE gradsync_daemon_options gradsync_rpc gradsync_web)
