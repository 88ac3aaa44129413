"""A swarm whose own key runs a publisher, and the trainers and workers that are added to it."""

import contextlib
import itertools

from pulsecast.node import BlockingPublisher, BlockingSubscriber
from pulsecast.node.publish import granting
from tests.fleet import LOOPBACK, until
from tests.models import bits


class Swarm(contextlib.ExitStack):
    def __init__(self, root):
        super().__init__()
        self.root, self.state, self._numbers = root, root / "swarm", itertools.count()
        self.hub = self.enter_context(BlockingPublisher(self.state, listen=LOOPBACK))

    def grant(self, model):
        folder = self.root / f"{model}-{next(self._numbers)}"
        granting.grant(self.state, model, folder, (), None)
        return folder

    def trainer(self, model, folder=None, **options):
        trainer = BlockingPublisher(folder or self.grant(model), listen=LOOPBACK, **options).open()
        self.callback(trainer._stop)
        return trainer

    def worker(self, model, state=None, invite=None, **options):
        invite, state = self.hub.invite if invite is None else invite, state and self.root / state
        worker = BlockingSubscriber(invite, state, model=model, listen=LOOPBACK, **options)
        return self.enter_context(worker)


def inside(node, work):
    """Run `work(service)` on the node's loop."""

    async def run(service):
        return work(service)

    return node._running().call(run).result()


def has_grant(node, serial):
    until(lambda: inside(node, lambda it: it.core and it.core.context.grant.serial == serial))


def gets(worker, trainer, weights, step=None):
    update = worker.wait(hash=trainer.publish(weights, step).hash, timeout=40)
    assert bits(update.weights()) == bits(weights)
    return update
