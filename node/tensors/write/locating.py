"""Noticing that a live model's tensors have moved.

Torch has no hook for `weight.data = other`, so every tensor must be asked at each version. That is
done by `map`, with no Python between one tensor and the next. Each function gives something that
stays equal for as long as nothing moves.
"""

import sys
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from itertools import compress, repeat
from operator import attrgetter, call, getitem, is_not, methodcaller
from typing import Any

import numpy as np

from pulsecast.codec.model.arrays import addresses_of
from pulsecast.node.tensors import modules

_ADDRESS = methodcaller("data_ptr")
_STORES = "_modules", "_buffers", "_parameters", "__dict__"  # of a module; a later one wins


def of_module(module: Any) -> Callable[[], object]:
    """For all of its saved tensors. It also changes if a submodule is replaced."""
    found = [*module.modules()]
    stores = [(m._parameters, ()) for m in found]
    stores += [(m._buffers, m._non_persistent_buffers_set) for m in found]
    slots = [
        (store, key) for store, skipped in stores for key, _ in store.items() if key not in skipped
    ]
    columns = [store for store, _ in slots], [key for _, key in slots]
    return partial(_in_module, [*map(weakref.ref, found)], *columns)


def of_paths(module: Any, paths: list[str]) -> Callable[[], object]:
    """For just the tensors at these paths. It keeps nothing of the module alive."""
    numbers, levels = {"": 0}, list[tuple[list[int], list[str]]]()
    split = [path.split(".") for path in paths]
    for depth in range(max(map(len, split), default=0)):
        reached = dict.fromkeys(".".join(own[: depth + 1]) for own in split if len(own) > depth)
        steps = [path.rpartition(".") for path in reached]
        levels.append(([numbers[owner] for owner, *_ in steps], [key for *_, key in steps]))
        numbers |= {path: number for number, path in enumerate(reached, len(numbers))}
    return partial(_at_paths, weakref.ref(module), levels, [numbers[path] for path in paths])


def in_mapping(mapping: Mapping[str, Any]) -> object:
    """It equals no other if the tensors are of no one plain kind."""
    arrays = [*mapping.values()]
    kinds, torch = {*map(type, arrays)}, sys.modules.get("torch")
    if kinds == {np.ndarray}:
        facts = map(attrgetter, ("dtype", "shape", "strides", "flags.writeable"))
        return [*mapping], addresses_of(arrays), [[*map(fact, arrays)] for fact in facts]
    if torch and kinds <= {torch.Tensor, torch.nn.Parameter}:
        return [*mapping], _of_torch(arrays)
    return object()


def _in_module(refs: list[Any], stores: list[dict[str, Any]], keys: list[str]) -> object:
    if None in (found := [*map(call, refs)]):
        return None
    counts = [*map(len, map(attrgetter("_parameters"), found))]
    try:
        tensors = [*map(getitem, stores, keys)]
    except KeyError:
        return None
    is_there = [*map(is_not, tensors, repeat(None))]
    children = [*map(id, modules.children_of(found))]
    return children, counts, is_there, _of_torch([*compress(tensors, is_there)])


def _at_paths(ref: Any, levels: list[tuple[list[int], list[str]]], ends: list[int]) -> object:
    found = [ref()]
    try:
        for parents, keys in levels:
            owners, values = [*map(found.__getitem__, parents)], repeat(None)
            for store in _STORES:
                values = map(dict.get, map(attrgetter(store), owners), keys, values)  # type: ignore[assignment]
            found += values
        return [*map(_ADDRESS, map(found.__getitem__, ends))]
    except AttributeError:
        return object()


def _of_torch(tensors: list[Any]) -> object:
    facts: Any = _ADDRESS, methodcaller("stride"), *map(attrgetter, ("dtype", "shape", "device"))
    return [[*map(fact, tensors)] for fact in facts]
