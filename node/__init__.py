"""Real nodes: a `Publisher` beside the trainer, and a `Subscriber` on each worker."""

from pulsecast.codec.budget import Budget
from pulsecast.node.errors import ClosedError, JoinError, NodeError
from pulsecast.node.fleet import StragglersError
from pulsecast.node.modules import contribute
from pulsecast.node.origin import PublishedVersion
from pulsecast.node.pipeline import Publication
from pulsecast.node.publisher import BlockingPublisher, Publisher
from pulsecast.node.status import Status, read_status
from pulsecast.node.subscriber import BlockingSubscriber, Subscriber
from pulsecast.node.update import Update

__all__ = [
    "BlockingPublisher",
    "BlockingSubscriber",
    "Budget",
    "ClosedError",
    "JoinError",
    "NodeError",
    "Publication",
    "PublishedVersion",
    "Publisher",
    "Status",
    "StragglersError",
    "Subscriber",
    "Update",
    "contribute",
    "read_status",
]
