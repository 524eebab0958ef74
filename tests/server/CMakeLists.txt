gradsync_test(server_test
  SOURCES bounds_test.cc directory_test.cc lifecycle_test.cc observation_test.cc pause_test.cc
          planner_test.cc random_test.cc sequence_test.cc straggler_test.cc waiting_test.cc
  LIBRARIES gradsync_reports gradsync_shell)
