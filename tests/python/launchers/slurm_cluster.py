"""A real Slurm cluster of one node, in network, mount and host-name namespaces of its own."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.harness import PATIENCE, wait_for

# The node claims more CPUs than it has, and two devices stand in for GPUs.
_CONFIGURATION = """
ClusterName=test
SlurmctldHost=localhost
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
SlurmUser=root
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
GresTypes=gpu
MailProg=/bin/true
NodeName=localhost CPUs=4 RealMemory=8000 Gres=gpu:2 State=UNKNOWN
PartitionName=all Nodes=localhost Default=YES MaxTime=INFINITE State=UP
"""
# Slurm looks names up only for kinds of address that some interface other than loopback has.
_START = """
hostname localhost && ip link set lo up && mount -t tmpfs none /run &&
ip link add name stub type veth peer name stub2 && ip address add 10.77.9.1/24 dev stub &&
ip link set stub up || exit
slurmctld -D & controller=$!
slurmd -D & node=$!
read line
kill $controller $node
wait
"""


class Cluster:
    def __init__(self, pid, configuration):
        self.prefix = ["nsenter", f"--target={pid}", "--net", "--mount", "--uts"]
        self.prefix += ["env", f"SLURM_CONF={configuration}"]

    def ask(self, *words, check=True):
        command = list(map(str, [*self.prefix, *words]))
        result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert result.returncode == 0 or not check, result.stderr
        return result.stdout.strip()

    def state(self, job):
        return self.ask("squeue", "--states=all", "--noheader", "--format=%T", f"--job={job}")

    def end_state(self, job):
        going = "PENDING", "CONFIGURING", "RUNNING", "COMPLETING"
        return wait_for(lambda: (state := self.state(job)) not in going and state)


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm-") as home:
        configuration, log = Path(home, "slurm.conf"), Path(home, "log")
        configuration.write_text(_CONFIGURATION.format(home=home))
        Path(home, "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
        Path(home, "spool").mkdir()
        env = {"SLURM_CONF": configuration, "PATH": os.environ["PATH"] + ":/usr/sbin"}
        command = ["unshare", "--net", "--mount", "--uts", "sh", "-c", _START]
        with log.open("w") as output:
            daemons = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=output, stderr=output, env=env
            )
        try:
            running = Cluster(daemons.pid, configuration)
            wait_for(lambda: Path(home, "slurmd.pid").exists() or daemons.poll() is not None)
            wait_for(lambda: running.ask("sinfo", "--noheader", "--format=%T") == "idle")
            yield running
            running.ask("scancel", "--user=root")
            wait_for(lambda: not running.ask("squeue", "--noheader"))
        finally:
            daemons.communicate(timeout=PATIENCE)
            print(log.read_text())
