#!/bin/bash
# sbatch deploy/train.sbatch train.py [ARGUMENT...]
#
# Runs a training script on Slurm with `gradsync run --recover`. After pre-emption, or shortly before
# its time limit, the job saves its newest snapshot, is queued again, and later goes on from there.
# The snapshots are in GRADSYNC_RECOVER or, without that, in ./recovery-JOB_ID.
#
# The job starts a coordinator of its own. To use the cluster's instead, export
# GRADSYNC_COORDINATOR and GRADSYNC_TOKEN_FILE before sbatch.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

export GRADSYNC_JOB=$SLURM_JOB_NAME-$SLURM_JOB_ID
export GRADSYNC_FINDINGS_FILE=$PWD/findings-$SLURM_JOB_ID.jsonl
snapshots=${GRADSYNC_RECOVER:-$PWD/recovery-$SLURM_JOB_ID}

# USR1 says that the time limit is near. A job without a snapshot keeps the rest of its time, because
# it would only start over. SIGTERM goes through scancel, because srun would turn it into SIGKILL.
is_out_of_time=
on_time_limit() {
  if compgen -G "$snapshots/step-*" >/dev/null; then
    is_out_of_time=1
    scancel --signal=TERM "$SLURM_JOB_ID"
  fi
}
trap on_time_limit USR1

# Slurm runs this script on the job's first node. Each node's one task starts all of that node's
# ranks, so it needs all of the node's CPUs.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  gradsync run --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --recover "$snapshots" \
  --rdzv-endpoint "$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 9000))" "$@" &
step=$!

# The trap ends the first wait early.
wait "$step" || true
wait "$step" && status=0 || status=$?
if [[ -n $is_out_of_time && $status != 0 ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
