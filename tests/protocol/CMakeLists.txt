# The real core against the real client's protocol logic, with no gRPC, so that TSan can judge it.
gradsync_test(protocol_test
  SOURCES schedule_test.cc scripted_job.cc threads_test.cc
  LIBRARIES gradsync_link gradsync_dispatcher)
