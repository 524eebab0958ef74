# Tests the real coordinator core against the real client. Neither side links gRPC, so these tests
# can run under TSan.
gradsync_test(protocol_test
  SOURCES schedule_test.cc scripted_job.cc threads_test.cc
  LIBRARIES gradsync_control gradsync_dispatcher)
