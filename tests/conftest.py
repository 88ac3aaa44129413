import os
import shutil
import signal

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.fleet")

from benchmarks import hosts  # noqa: E402
from pulsecast.codec.patch.frames import warm_up  # noqa: E402
from pulsecast.node import BlockingPublisher, BlockingSubscriber  # noqa: E402
from tests.fleet import LOOPBACK, Fleet  # noqa: E402

# The tests start hundreds of processes, and without bytecode each takes seconds to import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# A shell starts background jobs with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", deadline=None, derandomize=True, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compiled_kernels():
    """Compile once here, and not in each process that a test starts."""
    warm_up(["BF16", "F32", "U8"])


@pytest.fixture
def fleet(tmp_path):
    fleet = Fleet(tmp_path)
    yield fleet
    fleet.close()


@pytest.fixture
def pair(tmp_path, request):
    """A publisher and a worker. `with_options` gives each of them keywords."""
    ours, theirs = getattr(request, "param", ({}, {}))
    state_dir = tmp_path / "worker" if theirs.get("store") == "disk" else None
    with (
        BlockingPublisher(tmp_path / "publisher", listen=LOOPBACK, **ours) as publisher,
        BlockingSubscriber(publisher.invite, state_dir, listen=LOOPBACK, **theirs) as subscriber,
    ):
        yield publisher, subscriber


@pytest.fixture
def lan():
    if os.geteuid() or not (shutil.which("ip") and shutil.which("nft")):
        pytest.skip("needs root, iproute2 and nftables")
    with hosts.Lan() as lan:
        yield lan
