"""Publishing a trainer's model in whichever way suits how it is spread over the ranks."""

import logging
from collections.abc import Collection
from typing import Any

from pulsecast.codec import CheckpointError
from pulsecast.node import BlockingPublisher, NodeError, ShardedPublisher, contribute
from pulsecast.node.options import PathLike
from pulsecast.node.tensors import modules

log = logging.getLogger("pulsecast")


class ModelPublisher:
    """One rank's part in publishing a module. Every rank makes one, and the same calls.

    Under FSDP2 and ZeRO-3 the ranks share the work. Otherwise, or with an option that needs whole
    tensors, the first rank does it all.
    """

    def __init__(
        self, state_dir: PathLike, model: Any, args: Any, is_first: bool, options: dict[str, Any]
    ) -> None:
        """`args` are transformers' `TrainingArguments`, and `options` are `Publisher`'s."""
        self.publisher: BlockingPublisher | ShardedPublisher | None = None
        self._merges, self._may_go_on = bool(options.get("merge_adapter")), True
        needs_whole = any(options.get(name) is not None for name in ShardedPublisher.UNSUPPORTED)
        if any(map(modules.is_sharded, model.parameters())) and not needs_whole:
            timeout_s = args.ddp_timeout  # one rank may be saving
            self.publisher = ShardedPublisher(state_dir, timeout=timeout_s, **options).open()
        elif is_first:
            self.publisher = BlockingPublisher(state_dir, **options).open()

    @property
    def node(self) -> BlockingPublisher | None:
        """What the first rank can ask for its status, invite and workers, without the others."""
        publisher = self.publisher
        return publisher.node if isinstance(publisher, ShardedPublisher) else publisher

    def publish(
        self, model: Any, step: int, workers: int | Collection[str] | None, timeout_s: float | None
    ) -> None:
        """With `workers`, return only once those serve it."""
        if self.publisher is None:
            contribute(model, self._merges)
            return
        self.has_read_last()
        version = self.publisher.publish(model, step)
        if not self._may_go_on:
            self.publisher.wait_until_read()
        if workers:
            self.publisher.wait_for(version, workers, timeout=timeout_s)

    def has_read_last(self) -> bool:
        """Wait until the last version has been read. If that failed, later ones are waited for.

        Something besides the optimizer may write to the weights. Any other fault will come again.
        """
        try:
            if self.publisher:
                self.publisher.wait_until_read()
        except CheckpointError as error:
            if isinstance(error, NodeError):
                raise
            log.warning("%s. From now on, training waits for each version to be read", error)
            self._may_go_on = False
            return False
        return True

    def close(self, error: Exception | None = None) -> None:
        """With an `error`, at once, and without the other ranks."""
        if self.publisher:
            self.publisher.__exit__(error and type(error), error, None)
