import asyncio

from tests.backends.contract.harness import Harness
from tests.support.ssh import SshHosts


class SshHarness(Harness):
    infra_name = "ssh/lab"

    def __init__(self, folder, testbed=None, /, **settings):
        self.testbed = testbed or SshHosts(folder)
        super().__init__(folder, **self.testbed.settings(**settings))
        self.hosts = [
            host if isinstance(host, str) else host["name"] for host in self.settings["hosts"]
        ]

    async def lose(self, job, rank):
        await asyncio.to_thread(self.testbed.reboot, job.machines.shares[rank].host)

    async def heal(self):
        await asyncio.to_thread(self.testbed.heal)
