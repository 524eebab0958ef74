# gradsyncctl. Its options and its rendering are libraries so that tests can link them without gRPC.
gradsync_library(gradsync_ctl_options SOURCES options.cc PUBLIC gradsync_flags gradsync_os)
gradsync_library(gradsync_reports SOURCES job_table.cc status_text.cc trace.cc PUBLIC gradsync_core)

add_executable(gradsyncctl
  commands.cc dashboard.cc gradsyncctl.cc remote_admin.cc sources.cc watch.cc)
target_link_libraries(gradsyncctl PRIVATE
  gradsync_ctl_options gradsync_reports gradsync_web gradsync_grpc_stubs)
