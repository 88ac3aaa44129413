"""Which version a call to `wait` is for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from pulsecast.node.errors import NodeError
from pulsecast.protocol.history import History
from pulsecast.protocol.wire.records import Order, Version


def checked_hash(text: object) -> str:
    if not isinstance(text, str) or not re.fullmatch(r"\s*[0-9a-fA-F]{8,64}\s*", text):
        raise NodeError(f"{text!r} is not a version hash: give 8 to 64 of its hex digits")
    return text.strip().lower()


@dataclass
class Wanted:
    """The arguments of `wait`. A version must meet all that are given."""

    step: int | None
    max_lag: int | None
    hash: str | None

    def __post_init__(self) -> None:
        self.hash = None if self.hash is None else checked_hash(self.hash)

    def __str__(self) -> str:
        if self.hash is not None:
            return f"no version {self.hash[:12]}"
        return "no new version" if self.step is None else f"no step {self.step}"

    @property
    def is_any_news(self) -> bool:
        return self.step is None and self.max_lag is None and self.hash is None

    def accepts(self, version: Version, history: History) -> bool:
        if self.step is not None and (
            version.manifest.step < self.step or history.is_abandoned(version)
        ):
            return False
        lag = history.lag_of(version)
        return self._has_hash(version) and (self.max_lag is None or lag <= self.max_lag)

    def is_missed(self, history: History, seen: Iterable[tuple[Order, str]]) -> bool:
        """Whether the version with this hash has been, and is not known to be coming again.

        `seen` has versions that were applied here, which `history` may have forgotten.
        """
        if self.hash is None:
            return False
        orders = [v.order for v in history.versions.values() if self._has_hash(v)]
        orders += [order for order, name in seen if name.startswith(self.hash)]
        return bool(orders) and max(orders) < history.applied_order

    def _has_hash(self, version: Version) -> bool:
        return version.manifest.result.hex().startswith(self.hash or "")
