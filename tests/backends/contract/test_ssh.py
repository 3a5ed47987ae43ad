import pytest

from tests.backends.contract.suite import Contract
from tests.backends.ssh.harness import SshHarness


@pytest.mark.testbed("sshd")
class TestSsh(Contract):
    @pytest.fixture
    async def harness(self, tmp_path):
        async with SshHarness(tmp_path) as harness:
            yield harness
