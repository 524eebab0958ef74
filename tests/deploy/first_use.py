"""What a new user does after installing. It runs in that user's environment, in an empty folder."""

import json
import subprocess
import sys
import urllib.request
from pathlib import Path

import gradsync._native

SCRIPT = """
{imports}
import os, torch
torch.distributed.init_process_group("gloo")
layers = torch.nn.ModuleList([torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)])
layers.forward = layers[0].forward
model = torch.nn.parallel.DistributedDataParallel(layers)
for step in range(5):
    model(torch.ones(1) * torch.distributed.get_rank()).backward()
    assert layers[0].weight.grad == 0.5 * (step + 1)
    if step == 2 and os.environ["RANK"] == os.getenv("VICTIM"):
        os.kill(os.getpid(), 9)
assert grpc_tools.protoc.main(["protoc", "-I.", "--python_out=.", "a.proto"]) == 0
torch.utils.tensorboard.SummaryWriter().close()
"""
OTHERS = "grpc, grpc_tools.protoc, tensorboard.compat.proto.event_pb2, torch.utils.tensorboard"
RANKS = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]

assert Path(gradsync._native.__file__).is_relative_to(sys.prefix)
Path("a.proto").write_text('syntax = "proto3"; message A {}')
subprocess.run(["gradsyncd", "--version"], check=True)
for launcher, imports in [
    (["run"], f"import {OTHERS}"),
    (["exec", "--", *TORCHRUN], f"import gradsync._native, {OTHERS}"),
]:
    Path("train.py").write_text(SCRIPT.format(imports=imports))
    subprocess.run(["gradsync", *launcher, *RANKS], check=True)
assert subprocess.run(["env", "VICTIM=1", "gradsync", "run", *RANKS]).returncode == 1

with subprocess.Popen(["gradsyncctl", "dashboard", "--json"], stdout=subprocess.PIPE) as dashboard:
    try:
        url = json.loads(dashboard.stdout.readline())["url"]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        jobs = json.load(opener.open(url + "api/jobs"))["jobs"]
    finally:
        dashboard.terminate()
assert [job["state"] for job in jobs] == ["JOB_STATE_FINISHED"] * 2 + ["JOB_STATE_STOPPED"], jobs
print(jobs[-1]["headline"])
