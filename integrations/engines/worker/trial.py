"""Showing, by an engine's outputs, that weights reach it. It needs only torch.

Checksums of parameters cannot see a copy that a kernel keeps for itself, nor that it reads them
in another order. So the engine is given altered weights, and every layer must be seen to follow.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import torch

from pulsecast.integrations.engines.worker.outputs import WIDE_FLOATS, Outputs

_IMPORTED_AT = time.time()  # in a worker that has the plug-in, before it reads its weights

Tensors: TypeAlias = Iterable[tuple[str, Any]]
# A whole model's, each passed with its name through a function that may alter it.
Variants: TypeAlias = Callable[[Callable[[str, Any], Any]], Tensors]

# A live bias or scale would hide a stale matrix, and the other way round, so they take turns.
_SECOND_TURN = re.compile(r"(bias|scale|zero)[^.]*$")  # of a version's tensors
_MUST_SHOW = re.compile(r".*weight(_packed)?"), re.compile("bias")  # of a layer's, in each turn
_EXPERTS = re.compile(r"w13_q?weight(_packed)?")  # whose layer is not called, but its parent


class UnfitError(Exception):
    """No way is known to give this engine the right weights."""


class LiveModel(Protocol):
    """One rank of an engine that is paused."""

    is_touched: bool  # something else has loaded or discarded its weights since we last did
    flaw: str | None  # of its loader, which could be seen only while it was as it started

    @property
    def model(self) -> Any: ...

    @property
    def config(self) -> dict[str, Any]:
        """The one that it was started with."""

    def load(self, tensors: Tensors) -> None:
        """Do all that a load does, repacking too, for all layers or for some whole ones."""

    def start_up_loader(self) -> Callable[[], None] | None:
        """While it is as it started: a way to load the same weights again, if they are there."""

    def run(self) -> None:
        """One forward pass and its logits, without compiled graphs. Every rank must call it."""

    def share(self, value: Any) -> list[Any]:
        """Each rank's value. Every rank must call it."""


@contextlib.contextmanager
def together(engine: LiveModel) -> Iterator[None]:
    """If the block raises on any rank, it does on all, and none is left waiting in a collective."""
    try:
        yield
    except Exception as error:
        if not vars(error).get("is_shared"):  # by a block inside this one
            engine.share(str(error) or repr(error))
        vars(error)["is_shared"] = True
        raise
    if failure := next(filter(None, engine.share(None)), None):
        other = RuntimeError(f"on another rank: {failure}")
        vars(other)["is_shared"] = True
        raise other


class Trial:
    """One test of one engine. Every rank makes the same calls, and gets the same answers.

    Make it before the first load. Load some weights, and call `test_loader`. The engine then holds
    altered ones; bring it back to the first by any route, and ask for `wrong_layers`.
    """

    def __init__(self, engine: LiveModel) -> None:
        self._engine = engine
        self._right: Outputs | None = None
        load_again = engine.start_up_loader()
        if all(engine.share(load_again is not None)) and load_again:
            cold = self._outputs()
            engine.flaw = "the engine has failed to reload its start-up weights; restart it"
            with together(engine):
                load_again()
            wrong, engine.flaw = self._differing(cold), None
            if wrong:
                engine.flaw = (
                    f"once the engine has reloaded its start-up weights, {_some(wrong)} computes "
                    "something else than it did; restart it on each version instead"
                )
        if engine.flaw:
            raise UnfitError(engine.flaw)

    def test_loader(self, variants: Variants) -> set[str]:
        """Returns the modules that could not be seen to follow. Raises if any is seen not to."""
        model, right = self._engine.model, self._outputs()
        self._right = right
        held_back: list[str] = []

        def first_turn(name: str, tensor: Any) -> Any:
            if is_held := _SECOND_TURN.search(name):
                held_back.append(name)
            return tensor if is_held else _altered(tensor)

        with together(self._engine):
            self._engine.load(variants(first_turn))
        turns = [self._differing(right, after := self._outputs()), set()]
        if any(self._engine.share(bool(held_back))):
            self.alter(variants)
            turns[1] = self._differing(after)
        deaf = {
            name for name, layer in model.named_modules() if _is_deaf(right, name, layer, turns)
        }
        if deaf := set().union(*self._engine.share(deaf)):
            raise UnfitError(
                f"{_some(deaf)} computes the same whatever is loaded: the version lacks its "
                "weights, or the engine keeps a copy that its loader does not renew"
            )
        following = turns[0] | turns[1]
        return {name for name, _ in model.named_modules() if right.user_of(name) not in following}

    def alter(self, variants: Variants) -> None:
        with together(self._engine):
            self._engine.load(variants(lambda _, tensor: _altered(tensor)))

    def wrong_layers(self) -> set[str]:
        """The modules whose weights may be why the engine does not compute as it first did."""
        if (right := self._right) is None or not (wrong := self._differing(right)):
            return set()
        inside = tuple(f"{name}." * bool(name) for name in wrong)
        names = (name for name, _ in self._engine.model.named_modules())
        return wrong | {n for n in names if n.startswith(inside) or right.user_of(n) in wrong}

    def require_version(self) -> None:
        """After a full load, which is the last route that there is."""
        if wrong := self._right and self._differing(self._right):
            raise UnfitError(f"{_some(wrong)} does not compute the same after each load")

    def _outputs(self) -> Outputs:
        with together(self._engine):
            return Outputs(self._engine.model, self._engine.run)

    def _differing(self, reference: Outputs, found: Outputs | None = None) -> set[str]:
        return set().union(*self._engine.share((found or self._outputs()).differing(reference)))


def _is_deaf(outputs: Outputs, name: str, layer: Any, turns: list[set[str]]) -> bool:
    """Whether the pass has used a parameter of this layer that did not show in its turn."""
    keys = [key for key, _ in layer.named_parameters(recurse=False)]
    is_inside = any(map(_EXPERTS.fullmatch, keys)) and outputs.has_run(name.rpartition(".")[0])
    shown = [outputs.user_of(name) in following for following in turns]
    if len(keys) == 1:  # which nothing hides, and which a checkpoint may call a scale
        shown = [any(shown)] * len(turns)
    return (is_inside or outputs.has_run(name)) and any(
        kind.fullmatch(key) and not has_shown
        for kind, has_shown in zip(_MUST_SHOW, shown, strict=True)
        for key in keys
    )


def _altered(tensor: Any) -> Any:
    """Far from what it was, and still valid: scales stay positive, and codes stay codes."""
    if tensor.dtype in WIDE_FLOATS:
        return tensor / 2 + (1 / 32 if tensor.ndim > 1 else 0.7)
    if tensor.ndim < 2 or not tensor.numel():  # such as a shape, or a permutation
        return tensor
    return tensor.contiguous().view(torch.uint8).flip(-2).view(tensor.dtype)


def _some(modules: set[str]) -> str:
    return f"{min(modules)!r}" + f" (and {len(modules) - 1} more)" * (len(modules) > 1)


def are_as_at_start(folder: Path, files: Sequence[str | Path]) -> bool:
    """Whether these files, and the links on the way to their folder, are what the engine read."""
    try:
        links = [path for path in (folder, *folder.parents) if path.is_symlink()]
        stats = [Path(file).stat() for file in files] + [link.lstat() for link in links]
    except OSError:
        return False
    return bool(files) and all(stat.st_ctime < _IMPORTED_AT for stat in stats)
