"""A service process that is suspended inside a transaction, and so keeps the store locked."""

import signal

import pytest

from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_a_new_daemon_kills_a_controller_that_hung_with_the_store_locked(rig):
    def scenario(rig):
        stoker = rig.stoker
        (rig.points / "suspend").touch()
        rig.count_from_here()
        job_id = rig.submit(rig.task("a"))
        wait_until(rig.victim, "the controller to hang")
        daemon = stoker.daemon()
        daemon.signal(signal.SIGKILL)
        wait_until(lambda: not daemon.is_alive(), "the daemon to die")
        (stoker.home.signals / "999").touch()  # so that its start-up needs the lock
        stoker.configure(heartbeat_timeout=4)
        stoker.cli("queue", check=True)
        rig.expect(
            job_id, tasks=["SUCCEEDED"], attempts=["SUCCEEDED"], marks=["a.1 start", "a.1 end"]
        )

    rig.crash_at(scenario, "before commit of record_end #1")


def test_a_controller_kills_a_daemon_that_hung_with_the_store_locked(rig):
    def scenario(rig):
        rig.sim.set_release("fails")
        (rig.points / "suspend").touch()
        rig.count_from_here()
        job_id = rig.submit(rig.task("a", infra="sim"))
        wait_until(rig.victim, "the daemon to hang")
        rig.sim.set_release("works")
        rig.expect(
            job_id, tasks=["SUCCEEDED"], attempts=["SUCCEEDED"], marks=["a.1 start", "a.1 end"]
        )

    rig.stoker.configure(heartbeat_timeout=4)
    rig.crash_at(scenario, "before commit of record_retry #1")
