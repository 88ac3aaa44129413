"""Real nodes: a `Publisher` beside the trainer, and a `Subscriber` on each worker."""

from pulsecast.codec.patch.budget import Budget
from pulsecast.node.errors import ClosedError, JoinError, NodeError
from pulsecast.node.publish.fleet import StragglersError
from pulsecast.node.publish.handover import Handover
from pulsecast.node.publish.pipeline import Publication
from pulsecast.node.publish.producer import PublishedVersion
from pulsecast.node.publish.publisher import BlockingPublisher, Publisher
from pulsecast.node.publish.sharded.publisher import ShardedPublisher
from pulsecast.node.runtime.status import Status, read_status
from pulsecast.node.subscribe.attaching.reader import Attachment, attach
from pulsecast.node.subscribe.subscriber import BlockingSubscriber, HostNode, Subscriber
from pulsecast.node.subscribe.update import Update, placement_of
from pulsecast.node.tensors.distributed.chunks import Slice
from pulsecast.node.tensors.read.saving import contribute
from pulsecast.node.tensors.write.verifying import WrongWeightsError

__all__ = [
    "Attachment",
    "BlockingPublisher",
    "BlockingSubscriber",
    "Budget",
    "ClosedError",
    "Handover",
    "HostNode",
    "JoinError",
    "NodeError",
    "Publication",
    "PublishedVersion",
    "Publisher",
    "ShardedPublisher",
    "Slice",
    "Status",
    "StragglersError",
    "Subscriber",
    "Update",
    "WrongWeightsError",
    "attach",
    "contribute",
    "placement_of",
    "read_status",
]
