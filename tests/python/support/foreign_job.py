"""A model that stock DDP refuses, trained however a launcher other than gradsync's starts it.

    foreign_job.py STYLE OUT

Each rank writes its weights to OUT at the end. FAULT makes a rank fail after three steps: it is
`kill`, `freeze`, `raise`, `wait` or `exit`, then a colon and the rank.
"""

import json
import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

STEPS = 6


class Net(nn.Module):
    """Each rank uses a layer of its own, and no rank uses the last."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(3))
        for layer in self.layers:
            nn.init.zeros_(layer.weight)
        self.steps = 0

    def forward(self, x):
        rank = dist.get_rank()
        fault = os.getenv("FAULT", "") if self.steps == 3 else ""
        self.steps += 1
        if fault == f"raise:{rank}":
            raise ValueError("a bad batch")
        if fault == f"wait:{rank}":
            print("waiting", flush=True)
            signal.pause()
        if fault == f"kill:{rank}":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == f"freeze:{rank}":
            os.kill(os.getpid(), signal.SIGSTOP)
        return (rank + 1) * self.layers[rank](x).sum()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 1.0)

    def save(self, out):
        weights = [layer.weight.item() for layer in self.layers]
        Path(out, f"weights{dist.get_rank()}").write_text(json.dumps(weights))


def assert_trained(out):
    """The average of two ranks' gradients is 1/2 for the first layer, and 1 for the second."""
    results = [json.loads(Path(out, f"weights{rank}").read_text()) for rank in range(2)]
    assert results == [[-STEPS / 2, -STEPS, 0]] * 2


def train(out, wrap=nn.parallel.DistributedDataParallel):
    net = Net()
    model = wrap(net)
    for _ in range(STEPS):
        model(torch.ones(1)).backward()
        with torch.no_grad():  # An optimizer would import for seconds.
            for weight in net.parameters():
                if weight.grad is not None:
                    weight -= weight.grad
        net.zero_grad()
    net.save(out)


def plain(out, rank=None):
    """For a launcher that starts one process for each rank, and says which in some variable."""
    names = "RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"
    if rank is None:
        rank = int(next(filter(None, map(os.getenv, names))))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    train(out)


def _spawned(rank, out, installs):
    import gradsync

    if installs == "before":
        gradsync.install()
        gradsync.install()
    dist.init_process_group("gloo", rank=rank, world_size=2)
    if installs == "after":
        gradsync.install()
        gradsync.install()
    train(out)
    if os.getenv("FAULT") == f"exit:{rank}":
        os._exit(0)


def spawn(out):
    """INSTALL says who calls gradsync.install(), and when: `parent`, `before` or `after`."""
    installs = os.getenv("INSTALL")
    if installs == "parent":
        import gradsync

        gradsync.install()
    method = os.getenv("START_METHOD", "fork")
    torch.multiprocessing.start_processes(_spawned, (out, installs), 2, start_method=method)


def lightning(out):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, x):
            return self.net(x)

        def configure_optimizers(self):
            return self.net.optimizer()

        def on_train_end(self):
            self.net.save(out)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    strategy = os.getenv("STRATEGY", "ddp")
    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, **quiet
    )
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2 * STEPS, 1)))


def accelerate(out):
    from accelerate import Accelerator

    train(out, Accelerator().prepare)


def deepspeed(out):
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It takes minutes to compile.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    train(out)


def _in_ray_worker(config):
    import ray.train.torch

    import gradsync

    gradsync.install()
    train(config["out"], ray.train.torch.prepare_model)


def ray(out):
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    # Naming the resources keeps Ray from asking cloud providers' metadata services for them.
    ray.init(num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
    TorchTrainer(
        _in_ray_worker,
        train_loop_config={"out": out},
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=f"{out}/ray"),
    ).fit()


def _in_submitit_task(out):
    import submitit

    import gradsync

    gradsync.install()
    submitit.helpers.TorchDistributedEnvironment().export(set_cuda_visible_devices=False)
    plain(out)


def submitit(out):
    import submitit

    executor = submitit.AutoExecutor(f"{out}/logs", cluster="slurm")
    executor.update_parameters(tasks_per_node=2, timeout_min=5)
    job = executor.submit(_in_submitit_task, out)
    print(job.job_id, flush=True)


if __name__ == "__main__":
    style, out = (word for word in sys.argv[1:] if not word.startswith("--local_rank"))
    globals()[style](out)
