#!/bin/bash
# sbatch deploy/train.sbatch train.py [ARGUMENT...]
#
# Runs a training script on Slurm with `gradsync run`. The job starts a coordinator of its own. To
# use the cluster's instead, export GRADSYNC_COORDINATOR and GRADSYNC_TOKEN_FILE before sbatch.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
set -euo pipefail

export GRADSYNC_JOB=$SLURM_JOB_NAME-$SLURM_JOB_ID
export GRADSYNC_FINDINGS_FILE=$PWD/findings-$SLURM_JOB_ID.jsonl

# Slurm runs this script on the job's first node. Each node's one task starts all of that node's
# ranks, so it needs all of the node's CPUs.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" \
  gradsync run --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
  --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" \
  --rdzv-endpoint "$SLURMD_NODENAME:$((20000 + SLURM_JOB_ID % 9000))" "$@"
