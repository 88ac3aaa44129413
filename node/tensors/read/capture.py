"""Taking what a trainer hands over, so that it can go on training at once."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from types import MappingProxyType
from typing import Any

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.model.arrays import Tensor, find_ties, to_numpy
from pulsecast.codec.model.layout import (
    BLOCK_BYTES,
    RUN_BYTES,
    SMALL_TENSOR_BYTES,
    Block,
    Layout,
    Numbers,
    TensorSpec,
)
from pulsecast.codec.model.table import Bytes
from pulsecast.codec.parallel import for_each
from pulsecast.codec.patch.host_copy import Arena, Draft, HostCopy, View
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.read.casting import Cast
from pulsecast.node.tensors.read.reading import TensorReader

PREPARED_JOBS = 32  # each a block; few, since a tensor may have been gathered or merged for them

# These hold all their tensors at once, so none can be refilled between one name and the next.
_EMPTY: tuple[Iterable[Any], ...] = ([], (), {}.items(), OrderedDict[str, Any]().items())
_AT_ONCE: tuple[type, ...] = (
    *(dict, MappingProxyType, *map(type, _EMPTY)),
    *(type(iter(empty)) for empty in _EMPTY),
)


class Capture:
    """One version's tensors, taken as they come. Use it from one thread at a time.

    Those that the host copy also has are compared with it, and only the differences are kept.
    Others are copied, and the result is then a host copy of its own.
    """

    def __init__(self, host: HostCopy | None, threads: int) -> None:
        self._view, self._threads, self._arena = Draft(host) if host else None, threads, Arena()
        self._specs: dict[str, TensorSpec] = {}
        self._copied: dict[str, Bytes] = {}
        self._groups: dict[int, Bytes] = {}  # blocks of small tensors, compared once they are full
        self._undecided: dict[str, tuple[Tensor, Cast]] = {}
        self._plain, self._plain_bytes = list[Tensor](), 0  # that are still to be compared

    def add(self, tensors: Iterable[tuple[Tensor, Cast | None]], are_lasting: bool) -> None:
        """The caller may free or refill the tensors once this returns.

        Unless they `are_lasting`, each is finished with before the next is asked for.
        """
        jobs = (self._jobs(tensor, cast) for tensor, cast in tensors)
        for batch in [_read_ahead(jobs)] if are_lasting else jobs:
            for_each(lambda job: job(), batch, self._threads, PREPARED_JOBS // self._threads + 2)
            self._compare_plain()

    def finish(self) -> View:
        """The version. It costs memory only for how it differs from the host copy."""
        undecided, self._undecided = self._undecided, {}
        is_quantised = bool(undecided) and Cast.has_quantised(self._specs.values())
        for name, (tensor, cast) in undecided.items():
            self._specs[name] = spec = cast.spec(tensor.spec, is_quantised)
            for job in self._read(tensor, spec):
                job()
        self._compare_plain()
        layout, view = Layout.of(tuple(self._specs.values())), self._view
        if view and layout.hash == view.layout.hash:
            for_each(lambda group: view.set(*group), self._groups.items(), self._threads)
            return view
        return View(HostCopy(layout, [self._whole(block) for block in layout.blocks]))

    def _jobs(self, tensor: Tensor, cast: Cast | None) -> list[Callable[[], None]]:
        spec = tensor.spec
        if spec.name in self._specs:
            raise CheckpointError(f"tensor {spec.name!r} was handed over twice")
        self._specs[spec.name] = spec
        if cast and cast.may_be_scale(spec) and cast.spec(spec, False) != spec:
            # Whether it is cast depends on tensors that are still to come.
            self._undecided[spec.name] = Tensor(spec.name, to_numpy(spec, tensor.data.copy())), cast
            return []
        self._specs[spec.name] = spec = cast.spec(spec, is_quantised=False) if cast else spec
        return self._read(tensor, spec)

    def _read(self, tensor: Tensor, spec: TensorSpec) -> list[Callable[[], None]]:
        """A job for each block of the tensor, which any thread may run."""
        view, size = self._view, spec.size_bytes
        if not size:
            return []
        is_as_it_was = view is not None and view.layout.tensors.get(spec.name) == spec
        if is_as_it_was and size >= SMALL_TENSOR_BYTES and tensor.is_direct and tensor.spec == spec:
            self._plain.append(tensor)
            self._plain_bytes += size
            is_enough = self._plain_bytes > RUN_BYTES * min(self._threads, 8)  # to keep alive
            return self._plain_jobs() if is_enough else []
        reader, starts = TensorReader(tensor, spec), range(0, size, BLOCK_BYTES)
        if view is None or not is_as_it_was:
            is_small = size < SMALL_TENSOR_BYTES  # then it moves again, into its group
            target = np.empty(size, np.uint8) if is_small else self._arena.take(size)
            self._copied[spec.name] = target
            return [partial(reader.copy, at, target[at : at + BLOCK_BYTES]) for at in starts]
        first, offset = view.layout.places[spec.name]
        if size < SMALL_TENSOR_BYTES:
            if first not in self._groups:
                self._groups[first] = np.empty(view.layout.blocks[first].size_bytes, np.uint8)
            return [partial(reader.copy, 0, self._groups[first][offset : offset + size])]

        def compare(start: int) -> None:
            data = reader.read(start, min(BLOCK_BYTES, size - start))
            view.set(first + start // BLOCK_BYTES, data)

        return [partial(compare, start) for start in starts]

    def _compare_plain(self) -> None:
        for_each(lambda job: job(), self._plain_jobs(), self._threads)

    def _plain_jobs(self) -> list[Callable[[], None]]:
        """Plain memory is compared where it lies, with many tensors' blocks in one call."""
        view, tensors, self._plain, self._plain_bytes = self._view, self._plain, [], 0
        if not (view and tensors):
            return []
        spans = sorted(
            (view.layout.blocks_of(t.spec.name)[0], t.address, t.spec.name) for t in tensors
        )
        counts = np.array([len(view.layout.blocks_of(name)) for *_, name in spans])
        firsts, addresses = np.array([span[:2] for span in spans]).repeat(counts, axis=0).T
        within = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        blocks, addresses = firsts + within, addresses + within * BLOCK_BYTES

        def compare(run: Numbers, _alive: object = tensors) -> None:
            view.set_at(run, addresses[blocks.searchsorted(run)])

        return [partial(compare, run) for run in view.layout.runs(self._threads, blocks, least=1)]

    def _whole(self, block: Block) -> Bytes:
        """A block of a version whose layout is not the host copy's."""
        view, parts = self._view, []
        for name, start, size in block.spans:
            if (copied := self._copied.get(name)) is not None:
                if len(copied) >= SMALL_TENSOR_BYTES:
                    return copied[start : start + size]
                parts.append(self._copied.pop(name))
            elif view and self._specs[name].size_bytes < SMALL_TENSOR_BYTES:
                index, offset = view.layout.places[name]
                parts.append(self._groups[index][offset : offset + size])
            elif view:
                parts.append(view.read(block))
        return np.concatenate(parts, out=self._arena.take(block.size_bytes))


class Untier:
    """Leaves out each tensor that is tied to an earlier one, over all of one version's pairs.

    One address proves a tie only among tensors that are alive together. An iterator may yield
    views of a buffer that it refills, so there only a `Parameter` that comes again is a tie.
    """

    def __init__(self) -> None:
        self._parameters: dict[int, tuple[weakref.ref[Any], object]] = {}

    def pairs(self, source: Any) -> Iterator[tuple[str, Any]]:
        """The (name, tensor) pairs of a mapping or an iterable, under their plain names."""
        if not isinstance(source, Iterable) or hasattr(source, "shape") or isinstance(source, str):
            raise CheckpointError(
                f"cannot publish a {type(source).__name__}; give a torch module, a mapping of "
                "name to tensor, (name, tensor) pairs, or a checkpoint's path"
            )
        items = source.items() if isinstance(source, Mapping) else source
        tensors: Iterable[tuple[Tensor, Any]] = map(_checked, items)
        ties: Collection[str] = ()
        if holds_all(source):
            tensors = list(tensors)
            heads_last = sorted((t for t, _ in tensors), key=lambda t: "lm_head." in t.spec.name)
            ties = find_ties(heads_last)  # engines pass over a tied head
        for tensor, array in tensors:
            if tensor.spec.name not in ties and not self._comes_again(tensor):
                yield modules.plain_name(tensor.spec.name), array

    def _comes_again(self, tensor: Tensor) -> bool:
        array = tensor.array
        if not modules.is_instance(array, "torch.nn", "Parameter") or not array.numel():
            return False
        known, name = self._parameters.get(id(array), (lambda: None, None))
        if known() is array:
            return name != tensor.spec.name  # which is a mistake, and is refused as one
        self._parameters[id(array)] = weakref.ref(array), tensor.spec.name
        return False


def _read_ahead(jobs: Iterable[list[Callable[[], None]]]) -> Iterator[Callable[[], None]]:
    """Python runs several times slower between two blocks, which empty the processor's caches."""
    flat = chain.from_iterable(jobs)
    while batch := list(islice(flat, PREPARED_JOBS)):
        yield from batch


def holds_all(source: object) -> bool:
    """Whether the tensors of a mapping or an iterable all exist at once."""
    return isinstance(source, _AT_ONCE)


def _checked(pair: Any) -> tuple[Tensor, Any]:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise CheckpointError(f"expected a (name, tensor) pair, not a {type(pair).__name__}")
    return Tensor(*pair), pair[1]
