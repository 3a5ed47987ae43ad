import shlex

import pytest
from click.testing import CliRunner

from stoker.cli.main import root_command


@pytest.fixture
def run(stoker, tmp_path, monkeypatch):
    """Runs a command line in this process, against a real service, and checks its exit code."""
    for name, value in stoker.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.chdir(stoker.folder)

    def run(line, code=0):
        result = CliRunner().invoke(
            root_command(), shlex.split(line), prog_name="stoker", catch_exceptions=False
        )
        assert result.exit_code == code, result.output
        return result

    return run
