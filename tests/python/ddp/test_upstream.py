"""The DDP tests that PyTorch ships and that need no GPU. docs/ddp.md gives the outcome."""

import sys
from pathlib import Path

import pytest
from support.harness import Command

pytestmark = pytest.mark.long


def upstream(name, scratch):
    for directory in ("barrier", "test_dir"):
        (scratch / directory).mkdir()
    env = {"BACKEND": "gloo", "WORLD_SIZE": "2", "TEMP_DIR": str(scratch)}
    script = Path(__file__).with_name("upstream.py")
    return Command(sys.executable, script, f"Upstream.{name}", env=env).wait()


@pytest.mark.parametrize(
    "name",
    [
        "test_DistributedDataParallelCPU",
        "test_DistributedDataParallelCPU_grad_is_view",
        "test_DistributedDataParallel_requires_grad",
        "test_ddp_create_graph",
        "test_grads_same_across_ranks_with_no_sync",
        "test_static_graph_api_cpu",
    ],
)
def test_passes(name, tmp_path):
    run = upstream(name, tmp_path)
    assert run.code == 0 and run.output.rstrip().endswith("\nOK"), run.output


def test_timings_of_ddps_own_reducer_are_not_made_up(tmp_path):
    run = upstream("test_ddp_logging_data_cpu", tmp_path)
    assert run.code != 0 and "not support DDP's reducer._set_ddp_runtime_logging" in run.output, (
        run.output
    )
