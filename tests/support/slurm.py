"""The Slurm testbed: its commands, its faults, and settings for an infra on it."""

import os
import re
import subprocess
from pathlib import Path

from tests.support.waiting import wait_until

SCRIPT = Path(__file__).parents[1] / "testbeds" / "slurm.sh"


class Cluster:
    """By default the one that is up for the whole run. `heal` undoes what was done to it."""

    def __init__(self, folder=None):
        self.folder = Path(folder or os.environ["STOKER_TEST_DIR"])
        self.conf = self.folder / "slurm" / "slurm.conf"
        self._broken = False
        self._rivals = []
        self._changed_partitions = []

    def settings(self, scratch, **more):
        return {"slurm_conf": str(self.conf), "folder": str(scratch / "shared"), **more}

    def run(self, *command):
        env = {"PATH": os.defpath, "SLURM_CONF": str(self.conf)}
        done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def testbed(self, verb, *arguments):
        """`crash`, `freeze`, `start` or `thaw` a node by its number, or `ctld`."""
        self._broken = verb not in ("up", "down")
        command = [SCRIPT, verb, self.folder, *map(str, arguments)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)

    def field(self, job_id, code):
        return self.run("squeue", "-h", "-t", "all", "-j", job_id, "-o", code)

    def nodes_of(self, job_id):
        return self.run("scontrol", "show", "hostnames", self.field(job_id, "%N")).split()

    def active(self, prefix="stoker-"):
        """The ids of pending and running jobs whose names start so."""
        rows = (line.split() for line in self.run("squeue", "-h", "-o", "%i %j").splitlines())
        return [row[0] for row in rows if row[1].startswith(prefix)]

    def submit(self, *options, run="true"):
        """A job that is not stoker's."""
        options = ("--parsable", "--no-requeue", "-D", "/", "-o", "/dev/null", *options)
        self._rivals.append(self.run("sbatch", *options, "--wrap", run))
        return self._rivals[-1]

    def preempt(self, job_id, rank=0):
        self.submit("-p", "high", "-c", 2, "-w", self.nodes_of(job_id)[rank])

    def change_partition(self, key, value, usual):
        self._changed_partitions.append(f"{key}={usual}")
        self.run("scontrol", "update", "PartitionName=low", f"{key}={value}")

    def squeue_calls(self):
        """As slurmctld has counted them."""
        counts = re.findall(r"REQUEST_JOB\w*_INFO\w*\s.*?count:(\d+)", self.run("sdiag"))
        return sum(map(int, counts))

    def heal(self):
        if self._broken:
            self.testbed("up")
        while self._changed_partitions:
            self.run("scontrol", "update", "PartitionName=low", self._changed_partitions.pop())
        if rivals := set(self._rivals).intersection(self.active("")):
            self.run("scancel", *rivals)
            wait_until(lambda: not rivals.intersection(self.active("")), "other jobs to end")
