import socket

import pytest

from tests.backends.contract.harness import Harness
from tests.backends.contract.suite import Contract


class LocalHarness(Harness):
    infra_name = "local"
    hosts = (socket.gethostname(),)
    can_lose_machines = False


class TestLocal(Contract):
    @pytest.fixture
    async def harness(self, tmp_path, monkeypatch):
        (tmp_path / "account").mkdir()
        monkeypatch.setenv("HOME", str(tmp_path / "account"))
        async with LocalHarness(tmp_path) as harness:
            yield harness
