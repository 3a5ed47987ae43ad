"""examples/torchrun on two SSH hosts. Needs STOKER_TEST_TORCH_PYTHON, a Python that has torch."""

import os
import shlex
import socket
from pathlib import Path

import pytest

from tests.support.ssh import SshHosts

EXAMPLE = Path(__file__).parents[2] / "examples" / "torchrun"
PYTHON = os.environ.get("STOKER_TEST_TORCH_PYTHON")


@pytest.mark.testbed("sshd")
@pytest.mark.skipif(not PYTHON, reason="STOKER_TEST_TORCH_PYTHON names no Python with torch")
def test_two_ranks_train_one_model_together(stoker, tmp_path):
    prelude = f"PATH={shlex.quote(os.path.dirname(PYTHON))}:$PATH; export PIP_NO_INDEX=1"
    stoker.configure(infra={"ssh/lab": SshHosts(tmp_path).settings(prelude=prelude)})
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    done = stoker.cli("launch", "-y", "--env", f"MASTER_PORT={port}", "task.yaml", cwd=EXAMPLE)
    assert done.returncode == 0, done.stdout + done.stderr
    for rank in (0, 1):
        assert f"(rank {rank}) rank {rank} of 2 learned 2.00 and -3.00" in done.stdout
    assert len(set(stoker.wait_until_done(1).attempts[0].hosts)) == 2
    assert (stoker.home.checkpoint(1, 0) / "model.pt").exists()
