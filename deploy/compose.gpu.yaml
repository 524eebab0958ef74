# Overrides compose.pytorch.yaml, to give each worker a GPU of its own. This needs NVIDIA's
# container toolkit. It has never been run on a machine with a GPU.
#
#   SCRIPT=$PWD/train.py docker compose -f deploy/compose.yaml -f deploy/compose.pytorch.yaml \
#     -f deploy/compose.gpu.yaml up --build

x-gpu: &gpu { driver: nvidia, capabilities: [gpu] }

services:
  worker-0:
    build: { args: { CUDA: "1" } }
    ulimits: { memlock: -1 }
    deploy: { resources: { reservations: { devices: [{ <<: *gpu, device_ids: ["0"] }] } } }
  worker-1:
    ulimits: { memlock: -1 }
    deploy: { resources: { reservations: { devices: [{ <<: *gpu, device_ids: ["1"] }] } } }
  worker-2:
    ulimits: { memlock: -1 }
    deploy: { resources: { reservations: { devices: [{ <<: *gpu, device_ids: ["2"] }] } } }
