"""One node for several models. Each has its own folder and versions, on the node's one loop."""

import contextlib
import fnmatch
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from typing import Any, Self

from pulsecast.node.errors import ClosedError, NodeError
from pulsecast.node.options import PathLike, Strings, checked_model
from pulsecast.node.subscribe.subscriber import ModelNode
from pulsecast.protocol.wire.grants import DEFAULT
from pulsecast.protocol.wire.messages import MAX_FOLLOWED

_WILDCARDS = str.maketrans("*?[]!", "xxxxx")

log = logging.getLogger("pulsecast")


def is_pattern(text: str) -> bool:
    return text.translate(_WILDCARDS) != text


class Models:
    """What `pulsecast node` runs. The first model that is named makes the links for all."""

    def __init__(
        self, invite: Strings, state_dir: PathLike, patterns: Sequence[str], **options: Any
    ) -> None:
        self._patterns = [pattern.strip() for pattern in patterns] or [DEFAULT]
        for pattern in self._patterns:
            checked_model(pattern.translate(_WILDCARDS) if is_pattern(pattern) else pattern)
        self.named = [*dict.fromkeys(name for name in self._patterns if not is_pattern(name))]
        self.first = None if is_pattern(self._patterns[0]) else self._patterns[0]
        if self.first is None and (options.get("only") or options.get("seed")):
            raise NodeError("--only and --seed are for the first --model, which must be a name")
        self.root = ModelNode(invite, state_dir, **options)
        self._options = self.root.options
        self.root.take_place(self._options, self._matches(DEFAULT), self.first == DEFAULT)
        self.nodes: dict[str, ModelNode] = {}

    def __enter__(self) -> Self:
        self.root.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.root.close()

    def start(self, on_open: Callable[[ModelNode], None]) -> None:
        """`on_open` gets each model's node, now and as more are granted, on any thread."""

        def open_all(names: Sequence[str]) -> None:
            for name in filter(self._matches, names):
                if name in self.nodes:
                    continue
                if len(self.nodes) >= MAX_FOLLOWED:
                    log.warning("%r is left out: a node takes %d models", name, MAX_FOLLOWED)
                    continue
                leads = name == self.first or (
                    self.first is None and self.nodes.keys() <= {DEFAULT}
                )
                is_root = name == DEFAULT
                node = self.root if is_root else self.root.further(name, self._options, leads)
                self.nodes[name] = node
                on_open(node)

        def follow() -> None:
            known: list[str] = []
            try:
                with contextlib.suppress(ClosedError, CancelledError):
                    while True:
                        open_all(known := self.root.granted(known))
            except NodeError as error:
                self.root.fail(error)

        open_all([*self.named, DEFAULT])
        if len(self.named) < len(set(self._patterns)):
            threading.Thread(target=follow, name="pulsecast-models", daemon=True).start()

    def _matches(self, name: str) -> bool:
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in self._patterns)
