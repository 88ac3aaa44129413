"""Whether a model's live tensors are exactly a version."""

import sys
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.node.tensors.write.matching import Match
from pulsecast.node.tensors.write.parts import whole_slots
from pulsecast.node.tensors.write.placement import Expected, Placement, Source

MAX_NAMED = 20  # tensors in an error's text


class WrongWeightsError(CheckpointError):
    """A model is not the version that it should be. `tensors` names all that differ."""

    def __init__(self, message: str, tensors: list[str]) -> None:
        super().__init__(message)
        self.tensors = tensors

    @classmethod
    def of(cls, step: int, tensors: list[str]) -> "WrongWeightsError":
        more = f" and {len(tensors) - MAX_NAMED} more" * (len(tensors) > MAX_NAMED)
        named = ", ".join(map(repr, tensors[:MAX_NAMED]))
        return cls(f"the model is not step {step}: it differs in {named}{more}", tensors)


def differing(
    match: Match, version: Source, known: Expected, threads: int
) -> tuple[list[str], Expected]:
    """The tensors that are not the version's, and its checksums.

    `known` has those of an earlier version, so that only what has changed since is read.
    """
    tensors = match.tensors | {alias: match.tensors[owner] for owner, alias in match.ties}
    layout = version.listing.layout
    placement = Placement(layout, whole_slots(layout, tensors), lambda: None)
    placement.expected = known
    wrong = placement.differing(version, threads)
    wrong.update(name for name, copy, owner in match.copies if not _are_equal(copy, owner))
    return sorted(wrong), placement.expected


def _are_equal(copy: Any, owner: Any) -> bool:
    """Bit for bit, once the owner has been cast as it is when it fills the copy."""
    if isinstance(copy, np.ndarray):
        return copy.tobytes() == np.asarray(owner, copy.dtype).tobytes()
    torch = sys.modules["torch"]
    both = (t.detach().to(copy).contiguous().view(-1).view(torch.uint8) for t in (copy, owner))
    return bool(torch.equal(*both))
