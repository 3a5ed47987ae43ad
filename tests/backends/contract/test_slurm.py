import pytest

from tests.backends.contract.suite import Contract
from tests.backends.slurm.harness import account, harness  # noqa: F401


@pytest.mark.testbed("slurm")
class TestSlurm(Contract):
    pass
