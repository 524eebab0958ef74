# Overrides compose.yaml, so that the three workers are the nodes of a PyTorch job. SCRIPT is the
# path of the training script; the default is one of the examples.
#
#   docker compose -f deploy/compose.yaml -f deploy/compose.pytorch.yaml up

x-node: &node
  image: ${IMAGES:-gradsync}-pytorch-worker
  command: [--nnodes=3, --master-addr=worker-0, --master-port=29500, /job/train.py]
  read_only: false
  shm_size: 1gb
  volumes: ["${SCRIPT:-../examples/digits_early_exit.py}:/job/train.py:ro"]

services:
  worker-0:
    <<: *node
    build: { target: pytorch-worker }
    environment: { GRADSYNC_JOB: pytorch, PET_NODE_RANK: "0" }
  worker-1:
    <<: *node
    environment: { GRADSYNC_JOB: pytorch, PET_NODE_RANK: "1" }
  worker-2:
    <<: *node
    environment: { GRADSYNC_JOB: pytorch, PET_NODE_RANK: "2" }
