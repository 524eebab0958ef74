# The state machine. It has no threads, clock, I/O or gRPC.
gradsync_library(gradsync_core
  SOURCES
    core/bucket_times.cc
    core/finding_log.cc
    core/coordinator.cc
    core/coordinator_admin.cc
    core/detectors/bad_device.cc
    core/detectors/bypass.cc
    core/detectors/collective_arguments.cc
    core/detectors/deadlock.cc
    core/detectors/evidence.cc
    core/detectors/first_cause.cc
    core/detectors/hang.cc
    core/detectors/late_gradient.cc
    core/detectors/missing_gradients.cc
    core/detectors/model_mismatch.cc
    core/detectors/non_finite.cc
    core/detectors/operation_mismatch.cc
    core/detectors/protocol_error.cc
    core/detectors/rank_died.cc
    core/detectors/rank_left.cc
    core/detectors/rank_silent.cc
    core/detectors/replica_drift.cc
    core/detectors/replica_groups.cc
    core/detectors/stall.cc
    core/detectors/straggler.cc
    core/group.cc
    core/groups.cc
    core/job.cc
    core/job_admin.cc
    core/job_delivery.cc
    core/answer_log.cc
    core/parameter_set.cc
    core/peer_transfers.cc
    core/planner.cc
    core/resume.cc
    core/sequence.cc
    core/status.cc
    core/timeline.cc
    core/usage.cc
    core/validation.cc
    core/waits.cc
  PUBLIC gradsync_common)

find_package(spdlog CONFIG REQUIRED)

# Each folder may use the core and the folders above it, except that os and flags use no other
# folder, rpc and web do not use each other, and only daemon uses those two.
add_subdirectory(os)
add_subdirectory(flags)
add_subdirectory(history)
add_subdirectory(service)
add_subdirectory(rpc)
add_subdirectory(web)
add_subdirectory(daemon)
add_subdirectory(ctl)

if(GRADSYNC_PYTHON)
  install(TARGETS gradsyncd gradsyncctl RUNTIME DESTINATION gradsync/bin)
else()
  install(TARGETS gradsyncd gradsyncctl)
endif()
