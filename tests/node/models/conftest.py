import pytest

from tests.node.models.swarms import Swarm


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path) as swarm:
        yield swarm
