import pytest

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from tests.fleet import LOOPBACK, until
from tests.models import Trainee, bits
from tests.node.mirror.servers import WEED, S3Server


class Run:
    """A trainer whose publisher writes a mirror, and can be stopped and started again."""

    def __init__(self, root):
        self.root, self.mirror, self.trainee = root, root / "mirror", Trainee()
        self.steps, self.publisher = {}, None

    def start(self, **options):
        options = {"listen": LOOPBACK, "mirror": self.mirror, **options}
        self.publisher = BlockingPublisher(self.root / "publisher", **options).open()
        self.invite = self.publisher.invite
        return self

    def train(self, *steps, is_mirrored=True, rate=2e-6):
        for step in steps:
            self.steps[step] = self.trainee.step(rate)
            self.publisher.publish(self.steps[step], step).result()
            if is_mirrored:
                self.reaches(step)
        return self

    def reaches(self, step):
        status = self.publisher.status
        until(lambda: status().mirror.step == step and not status().mirror.lag, explain=status)

    def stop(self):
        self.publisher.close()
        return self

    def worker(self, **options):
        options = {"listen": LOOPBACK, "mirror": self.mirror, **options}
        return BlockingSubscriber(options.pop("invite", self.invite), **options)

    def gives(self, worker, step):
        update = worker.wait(step, timeout=60)
        assert (update.step, bits(update.weights())) == (step, bits(self.steps[step]))

    def files(self, pattern):
        """Oldest version first."""
        found = self.mirror.glob(f"versions/*/{pattern}")
        return sorted(found, key=lambda p: [*map(int, p.parent.name.split("-")[0].split("."))])


@pytest.fixture
def run(tmp_path):
    run = Run(tmp_path)
    yield run
    if run.publisher:
        run.publisher._stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    if not WEED:
        pytest.skip("needs SeaweedFS's `weed`")
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.make_bucket("weights")
        yield server
    finally:
        server.process.kill()
        server.process.wait()


@pytest.fixture
def s3(s3_server, monkeypatch):
    for name, value in s3_server.environment.items():
        monkeypatch.setenv(name, value)
    return s3_server
