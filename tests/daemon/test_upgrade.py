import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

import stoker as package
from tests.daemon.scripts import HeldJob, status, wait_for_line
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def installed(stoker, tmp_path):
    """The `__init__.py` of a copy of the package, which all of the test's processes import."""
    copy = shutil.copytree(Path(package.__file__).parent, tmp_path / "site" / "stoker")
    stoker.env["PYTHONPATH"] = str(copy.parent)
    return copy / "__init__.py"


def test_a_job_and_its_log_follower_carry_on_through_an_upgrade(stoker, installed):
    stoker.configure(on_controller_death="fail")  # so that anything but a hand-over shows
    held, source = HeldJob(stoker).running(), installed.read_text()
    follower = stoker.popen("logs", held.id, stdout=subprocess.PIPE, text=True)
    assert "began\n" in iter(follower.stdout.readline, "")
    daemon, old = stoker.daemon(), stoker.controllers()

    installed.write_text("raise ImportError('half installed')")
    wait_for_line(stoker.home.daemon_log, "cannot be imported; carrying on")
    assert stoker.controllers() == old
    installed.write_text(f"{source}\n__version__ = '99'\n")

    def releases():
        return [each.version.partition("+")[0] for each in status(stoker).controllers]

    wait_until(lambda: releases() == ["99", "99"], lambda: stoker.story(held.id))
    assert stoker.daemon() == daemon
    wait_until(lambda: not any(psutil.pid_exists(each.pid) for each in old), "no zombies", 30)
    held.assert_succeeds_undisturbed()
    rest = follower.communicate(timeout=60)[0]
    assert (follower.returncode, rest.count("began"), rest.count("ended")) == (0, 0, 1)
