import importlib.util

import pytest

from pulsecast.node import BlockingPublisher
from tests.fleet import LOOPBACK

collect_ignore_glob = [] if importlib.util.find_spec("vllm") else ["test_*.py"]


@pytest.fixture
def publisher(tmp_path):
    with BlockingPublisher(tmp_path / "origin", listen=LOOPBACK) as publisher:
        yield publisher
