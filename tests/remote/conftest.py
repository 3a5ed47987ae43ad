from importlib import import_module
from pathlib import Path

import pytest


def _harnesses():
    for path in sorted(Path(__file__).parent.glob("harness_*.py")):
        harness = import_module(f"tests.remote.{path.stem}").Harness
        kind = path.stem.removeprefix("harness_")
        yield pytest.param(harness, id=kind, marks=pytest.mark.testbed(harness.testbed))


@pytest.fixture(params=list(_harnesses()))
def remote(request, stoker, tmp_path):
    """Each remote infra in turn, as the only one that `stoker` has."""
    harness = request.param(stoker, tmp_path)
    try:
        stoker.configure(infra={harness.infra: harness.settings()})
        yield harness
    finally:
        harness.restore()
