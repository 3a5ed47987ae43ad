import pytest

from bench.chaos import leftovers
from tests.crashes.rig import Rig
from tests.support.waiting import wait_until


@pytest.fixture
def rig(stoker):
    yield Rig(stoker)
    stoker.kill_service()

    def left():
        return leftovers.describe(leftovers.processes_of(stoker.home.root))

    wait_until(lambda: not left(), lambda: f"these to end: {left()}", timeout=30)
