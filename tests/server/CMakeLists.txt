add_subdirectory(core)

gradsync_test(server_test
  SOURCES bounds_test.cc directory_test.cc
  LIBRARIES gradsync_reports gradsync_shell)
