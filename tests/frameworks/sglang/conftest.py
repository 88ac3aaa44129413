import importlib.util

import pytest

from pulsecast.integrations.engines.interface import KEY_VARIABLE
from pulsecast.node import BlockingPublisher
from tests.fleet import LOOPBACK
from tests.frameworks.sglang.server import KEY

collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["test_*.py"]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


@pytest.fixture
def publisher(tmp_path):
    with BlockingPublisher(tmp_path / "origin", listen=LOOPBACK) as publisher:
        yield publisher
