gradsync_test(core_test
  SOURCES
    decide/planner_test.cc
    detectors/hang_test.cc
    detectors/observation_test.cc
    detectors/straggler_test.cc
    detectors/waiting_test.cc
    job/lifecycle_test.cc
    job/random_test.cc
    job/sequence_test.cc
  LIBRARIES gradsync_core gradsync_reports)
