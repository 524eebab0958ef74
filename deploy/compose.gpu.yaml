# Gives each PyTorch worker a GPU of its own. It needs NVIDIA's container toolkit, and has not been
# run on a GPU.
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
