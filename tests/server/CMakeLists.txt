add_subdirectory(core)

# Everything around the core that can be tested without starting a program.
gradsync_test(daemon_test
  SOURCES ctl/options_test.cc daemon/logging_test.cc daemon/options_test.cc flags/flags_test.cc
          history/directory_test.cc os/address_test.cc service/dispatcher_test.cc
          service/pending_connections_test.cc service/rate_limiter_test.cc
  LIBRARIES gradsync_ctl_options gradsync_daemon)
