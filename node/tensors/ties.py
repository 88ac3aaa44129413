"""An output head that a config calls tied, and that a checkpoint has all the same."""

import re

import numpy as np

from pulsecast.codec.caching import per_object
from pulsecast.codec.model.layout import SMALL_TENSOR_BYTES, Layout
from pulsecast.codec.model.table import BlockTable, Weights, parts_of

_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")
_EMBEDDINGS = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|embeddings)\.weight$")


@per_object
def head_and_embeddings(layout: Layout) -> tuple[str, str] | None:
    """Their names, if there is one of each, and the two are alike in shape and dtype."""
    heads = [spec for name, spec in layout.tensors.items() if _HEAD.search(name)]
    alike = [
        name
        for name, spec in layout.tensors.items()
        if len(heads) == 1 and spec[1:] == heads[0][1:] and _EMBEDDINGS.search(name)
    ]
    return (heads[0].name, min(alike, key=len)) if alike else None


def are_equal(weights: Weights, table: BlockTable, one: str, other: str) -> bool:
    """For two tensors of one size. Large ones have blocks of their own, and need not be read."""
    if (size_bytes := table.layout.sizes[one]) < SMALL_TENSOR_BYTES:
        parts = (parts_of(weights, name, 0, size_bytes) for name in (one, other))
        return all(map(np.array_equal, *parts))
    first, second = map(table.layout.blocks_of, (one, other))
    words = table.hashes.words
    return np.array_equal(words[first.start : first.stop], words[second.start : second.stop])
