gradsync_test(server_test
  SOURCES core/timeline_test.cc lifecycle_test.cc observation_test.cc pause_test.cc
          planner_test.cc random_test.cc sequence_test.cc straggler_test.cc waiting_test.cc
  LIBRARIES gradsync_reports)

# Everything around the core that can be tested without starting a program.
gradsync_test(daemon_test
  SOURCES ctl/options_test.cc daemon/logging_test.cc daemon/options_test.cc flags/flags_test.cc
          history/directory_test.cc os/address_test.cc service/pending_connections_test.cc
          service/rate_limiter_test.cc
  LIBRARIES gradsync_ctl_options gradsync_daemon)
