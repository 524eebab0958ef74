# The coordinator as a state machine. It has no threads, clock, I/O or gRPC.
#
# Each folder may include only the folders that come before it:
#   base/       Plain types that the core shares with its callers: time, effects and limits.
#   state/      What is known about a job's ranks, groups and parameter sets.
#   findings/   The building blocks of findings, and a job's log of findings.
#   detectors/  One file for each diagnosis. detectors/detectors.h says how to add one.
#   job/        Handles one job's messages: updates the state, and calls the detectors.
# coordinator.h is the entry point, and routes each event to its job.
gradsync_library(gradsync_core
  SOURCES
    state/bucket_times.cc
    state/group.cc
    state/late_gradients.cc
    state/matching.cc
    state/parameter_set.cc
    state/peer_transfers.cc
    state/record_matcher.cc
    state/step_times.cc
    state/timeline.cc
    state/validation.cc
    state/waits.cc
    state/watched_models.cc
    findings/descriptions.cc
    findings/evidence.cc
    findings/finding_log.cc
    detectors/bad_device.cc
    detectors/bypass.cc
    detectors/collective_arguments.cc
    detectors/deadlock.cc
    detectors/detectors.cc
    detectors/first_cause.cc
    detectors/hang.cc
    detectors/late_gradient.cc
    detectors/missing_gradients.cc
    detectors/mixed_parameters.cc
    detectors/model_mismatch.cc
    detectors/non_finite.cc
    detectors/operation_mismatch.cc
    detectors/protocol_error.cc
    detectors/rank_died.cc
    detectors/rank_left.cc
    detectors/rank_silent.cc
    detectors/repeated_data.cc
    detectors/replica_checks.cc
    detectors/replica_clusters.cc
    detectors/replica_drift.cc
    detectors/stall.cc
    detectors/straggler.cc
    detectors/unsupported.cc
    detectors/watched_gradients.cc
    job/groups.cc
    job/job.cc
    job/job_admin.cc
    job/job_delivery.cc
    job/job_observations.cc
    job/sequence.cc
    job/status.cc
    coordinator.cc
    coordinator_admin.cc
  PUBLIC gradsync_common)
