gradsync_test(core_test
  SOURCES
    detectors/bad_device_test.cc
    detectors/collective_arguments_test.cc
    detectors/hang_test.cc
    detectors/missing_gradients_test.cc
    detectors/non_finite_test.cc
    detectors/replica_drift_test.cc
    detectors/straggler_test.cc
    detectors/waiting_test.cc
    detectors/watched_test.cc
    job/gaps_test.cc
    job/lifecycle_test.cc
    job/random_test.cc
    job/sequence_test.cc
    state/record_matcher_test.cc
    state/timeline_test.cc
  LIBRARIES gradsync_core gradsync_reports gradsync_vote)
