import pytest

from tests.backends.local.rig import Rig


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    rig = Rig(tmp_path)
    monkeypatch.setenv("HOME", str(rig.account))
    yield rig
    await rig.close()
