"""Versions that must not replace the last: those that are only part of a model."""

import math
import re
import threading
from collections.abc import Sequence

from cachetools import LRUCache, cached

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files.listing import Listing
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Layout
from pulsecast.codec.model.table import BlockTable, Weights
from pulsecast.node.tensors import blueprint, configs, ties
from pulsecast.node.tensors.modules import OBSOLETE

LISTED_TENSORS = 20  # in an error
_DRAFTS = re.compile(rb"nextn|mtp")  # layers that predict ahead are numbered on from the last
_OR_SAY_SO = "If that is meant, give new_layout=True, or --new-layout"


def check_against_last(last: Listing, listing: Listing) -> None:
    """Raises `CheckpointError` if it lacks tensors, or parts of them. It may have more."""
    before, after = last.layout.tensors, listing.layout.tensors
    if last.layout.hash == listing.layout.hash:
        return
    config = listing.contents.get("config.json")
    pair = ties.head_and_embeddings(last.layout) if configs.is_tied(configs.parse(config)) else None
    lacking = before.keys() - after.keys() - {*(pair or ())[:1]}
    if lacking := {name for name in lacking if not re.search("|".join(OBSOLETE), name)}:
        raise CheckpointError(
            f"this version lacks tensors that the last one had: {_some(lacking)}. A version is "
            f"the whole model; to hand one over in parts, use `begin` and `add`. {_OR_SAY_SO}"
        )
    if config and config != last.contents.get("config.json") and blueprint.of(config).shapes:
        return  # its config vouches for its shapes
    for name in sorted(before.keys() & after.keys()):
        old, new = before[name].shape, after[name].shape
        if math.prod(new) < math.prod(old):
            raise CheckpointError(
                f"tensor {name!r} was {list(old)} and is now {list(new)}, as one rank's part of "
                f"it would be. {_OR_SAY_SO}"
            )


def check_against_config(listing: Listing) -> None:
    """Raises `CheckpointError` if its tensors are not those of the model that its config makes."""
    listing = getattr(listing, "unquantized", listing)
    _check_against(listing.layout, listing.contents.get("config.json", b""))


@cached(LRUCache(8), lambda layout, config: (layout.hash, config), threading.Lock())
def _check_against(layout: Layout, config: bytes) -> None:
    wanted = blueprint.of(config)
    given = {name: spec for name, spec in layout.tensors.items() if "/" not in name}
    for name, spec in given.items():
        shapes, is_packed = wanted.shapes.get(name), not DTYPES[spec.dtype].exponent_bits
        if shapes and not is_packed and _squeezed(spec.shape) not in map(_squeezed, shapes):
            raise CheckpointError(
                f"tensor {name!r} is {list(spec.shape)}, but the config makes it {shapes[0]}; if "
                f"it is one rank's part, use `ShardedPublisher`. {_OR_SAY_SO}"
            )
    if (surplus := wanted.surplus(given.keys())) and not _DRAFTS.search(config):
        raise CheckpointError(
            f"this version has more layers than its config makes: {_some(surplus)}. {_OR_SAY_SO}"
        )
    if lacking := wanted.lacking(given.keys()):
        raise CheckpointError(
            f"this version lacks tensors of the model that its config makes: {_some(lacking)}. "
            f"Publish the module itself, which has its buffers and ties too. {_OR_SAY_SO}"
        )


def check_head(listing: Listing, weights: Weights, table: BlockTable) -> None:
    """An engine that is told of a tie passes over the head, and uses the embeddings."""
    if not (pair := ties.head_and_embeddings(listing.layout)):
        return
    is_tied = configs.parse(config := listing.contents.get("config.json", b"")).get(configs.TIED)
    if is_tied is None:  # so its class decides
        is_tied = pair in blueprint.of(config).ties
    if is_tied and not ties.are_equal(weights, table, *pair):
        raise CheckpointError(
            f"the config ties {pair[0]!r} to {pair[1]!r}, but they differ; set its "
            "tie_word_embeddings to false"
        )


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _some(names: set[str]) -> str:
    more = f" and {len(names) - LISTED_TENSORS:,} more" * (len(names) > LISTED_TENSORS)
    return ", ".join(map(repr, sorted(names)[:LISTED_TENSORS])) + more
