import pytest

from tests.support.ssh import SshHosts


@pytest.fixture
def hosts(tmp_path):
    with SshHosts(tmp_path) as hosts:
        yield hosts
