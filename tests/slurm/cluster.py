"""A real Slurm with two nodes on this machine, in a network that has nothing but localhost."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "ip")
NODES = ("127.0.0.1", "127.0.0.2")
# Slurm looks at time limits twice a minute.
PATIENCE = 400
_CLONE_NEWUTS, _CLONE_NEWNET = 0x04000000, 0x40000000

CONFIGURATION = """
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
# A job that was requeued waits for its credential to expire.
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/{tracking}
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
# The script has to override these two.
KillOnBadExit=1
WaitTime=1
NodeName=127.0.0.1 Port=6818 CPUs=4
NodeName=127.0.0.2 Port=6819 CPUs=4
PartitionName=DEFAULT Nodes=ALL State=UP
PartitionName=plain PriorityTier=1 Default=YES
PartitionName=graceful PriorityTier=1 GraceTime=120
PartitionName=urgent PriorityTier=2
"""


def wait_until(condition, explain=str):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, explain()
        time.sleep(0.2)


class Cluster:
    def __init__(self, folder):
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(("SLURM", "SBATCH"))}
        self.env["SLURM_CONF"] = str(folder / "slurm.conf")

    def run(self, *command, cwd=None, check=True, **env):
        done = subprocess.run(
            list(map(str, command)), cwd=cwd, env=self.env | env, capture_output=True, text=True
        )
        assert not (check and done.returncode), done.stderr
        return done.stdout.strip()

    def show(self, job):
        words = self.run("scontrol", "--oneliner", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def drain(self):
        self.run("scancel", "--user=root")
        wait_until(lambda: not self.run("squeue", "--noheader"))


def isolate():
    """From now on, this process and its children can neither reach the network nor be reached."""
    missing = [name for name in PROGRAMS if not shutil.which(name)]
    assert not missing, f"Not on the PATH: {missing}. See docs/slurm.md."
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(_CLONE_NEWNET | _CLONE_NEWUTS) == 0, "This check has to run as root."
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # With 127.0.0.1 alone, the C library takes IPv4 for absent.
    subprocess.run(["ip", "address", "add", f"{NODES[1]}/8", "dev", "lo"], check=True)


@contextlib.contextmanager
def running(tracking):
    """`tracking` is how Slurm finds the processes of a job, and so which of them get a signal."""
    with contextlib.ExitStack() as stack:
        # Short, since it holds sockets.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        cluster, log = Cluster(folder), stack.enter_context(open(folder / "log", "a"))
        daemons = []

        def start(*command):
            daemon = subprocess.Popen(command, env=cluster.env, stdout=log, stderr=log)
            daemons.append(stack.enter_context(daemon))
            stack.callback(daemon.terminate)

        def is_up():
            assert all(daemon.poll() is None for daemon in daemons), (folder / "log").read_text()
            idle = "--noheader", "--partition=plain", "--states=idle", "--format=%D"
            return cluster.run("sinfo", *idle, check=False) == str(len(NODES))

        (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, tracking=tracking))
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        folder.chmod(0o755)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, (folder / "log").read_text)
        start("slurmctld", "-D")
        for node in NODES:
            (folder / node).mkdir()
            start("slurmd", "-D", "-N", node)
        wait_until(is_up, (folder / "log").read_text)
        stack.callback(cluster.drain)
        yield cluster
