import os

import pytest

from tests.backends.kubernetes.harness import KubernetesHarness
from tests.support.kubernetes import Relay, kubectl


@pytest.fixture
async def harness(tmp_path):
    async with KubernetesHarness(tmp_path) as harness:
        yield harness


@pytest.fixture
def relay(tmp_path):
    with Relay(tmp_path) as relay:
        yield relay


@pytest.fixture
def namespace():
    name = f"test-{os.urandom(4).hex()}"
    kubectl("create", "namespace", name)
    yield name
    kubectl("delete", "namespace", name, "--wait=false")
