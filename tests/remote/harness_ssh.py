from tests.remote.harness import RemoteHarness
from tests.support.ssh import SshHosts


class Harness(RemoteHarness):
    testbed = "sshd"
    infra = "ssh/lab"

    def __init__(self, stoker, folder):
        super().__init__(stoker, folder)
        self.hosts = SshHosts(folder)

    def settings(self):
        return self.hosts.settings()

    def preempt(self, job, rank):
        self.hosts.reboot(job.attempts[-1].hosts[rank])

    def evict(self, job):
        """As a shutdown does: TERM to all of the job's processes, oldest first."""
        host = job.attempts[-1].hosts[0]
        self.hosts.run(host, f"kill -TERM {' '.join(self.hosts.job_pids(host))}")

    def leftovers(self):
        folders = list(self.folder.glob("hosts/*/machines/*"))
        return folders + [pid for host in self.hosts.names for pid in self.hosts.job_pids(host)]

    def restore(self):
        self.hosts.heal()
