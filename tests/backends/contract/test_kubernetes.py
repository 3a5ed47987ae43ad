import pytest

from tests.backends.contract.suite import Contract
from tests.backends.kubernetes.harness import KubernetesHarness


@pytest.mark.testbed("kubernetes")
class TestKubernetes(Contract):
    @pytest.fixture
    async def harness(self, tmp_path):
        async with KubernetesHarness(tmp_path) as harness:
            yield harness
