# The state machine. It has no threads, clock, I/O or gRPC.
gradsync_library(gradsync_core
  SOURCES
    core/blocked_questions.cc
    core/bulletin.cc
    core/coordinator.cc
    core/detectors/bad_device.cc
    core/detectors/bypass.cc
    core/detectors/collective_arguments.cc
    core/detectors/deadlock.cc
    core/detectors/evidence.cc
    core/detectors/first_cause.cc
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
    core/detectors/stall.cc
    core/detectors/straggler.cc
    core/group.cc
    core/groups.cc
    core/job.cc
    core/job_delivery.cc
    core/ledger.cc
    core/parameter_set.cc
    core/peer_transfers.cc
    core/planner.cc
    core/resume.cc
    core/sequence.cc
    core/status.cc
    core/usage.cc
    core/validation.cc
    core/waits.cc
  PUBLIC gradsync_common)

# What surrounds the core, short of gRPC.
gradsync_library(gradsync_shell
  SOURCES dispatcher.cc flags.cc process.cc registry.cc status_text.cc
  PUBLIC gradsync_core)

find_library(GRPC_REFLECTION_ARCHIVE libgrpc++_reflection.a REQUIRED)
add_executable(gradsyncd gradsyncd.cc rpc_server.cc)
target_link_libraries(gradsyncd PRIVATE ${GRPC_REFLECTION_ARCHIVE})
add_executable(gradsyncctl gradsyncctl.cc)
foreach(program gradsyncd gradsyncctl)
  target_link_libraries(${program} PRIVATE gradsync_shell gradsync_services)
  target_compile_definitions(${program} PRIVATE GRADSYNC_VERSION="${PROJECT_VERSION}")
endforeach()
