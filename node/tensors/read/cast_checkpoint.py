"""A checkpoint as if it had been saved in another dtype, which is cast as it is read."""

import json
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from pulsecast.codec.errors import CheckpointError
from pulsecast.codec.files import extents, header
from pulsecast.codec.files.checkpoint import Checkpoint
from pulsecast.codec.files.listing import INDEX_SUFFIX, Listing, describes_shards
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Block, Layout, Numbers, Span, TensorSpec
from pulsecast.codec.model.table import Bytes
from pulsecast.node.tensors.read.casting import Cast, as_json, cast_into

_DTYPES = [*DTYPES]


class CastPlan:
    """What a cast makes of the checkpoints that have these headers, indexes and config."""

    def __init__(self, source: Listing, cast: Cast) -> None:
        self._tensors, self.files = source.layout.tensors, described(source)
        if cast.changes(source.layout):
            is_quantised = cast.has_quantised(self._tensors.values())
            for name, found in source.headers.items():
                specs = [cast.spec(spec, is_quantised) for spec, _ in found.tensors]
                self.files[name] = header.build(Layout(specs))
        layout = Listing(self.files).layout
        for name, text in self.files.items():
            if name == "config.json":
                self.files[name] = cast.config(text)
            elif name.endswith(INDEX_SUFFIX) and layout.size_bytes != source.layout.size_bytes:
                index = json.loads(text)
                known = index["metadata"] if isinstance(index.get("metadata"), dict) else {}
                index["metadata"] = known | {"total_size": layout.size_bytes}
                self.files[name] = as_json(index)
        parts = [[*self.sources_of(block)] for block in layout.blocks]
        spans = ([part.spans[0] for part in own] for own in parts)
        self.table = extents.Table.of(source.weight_files, spans)
        pairs = (
            (p.dtype, b.dtype) for b, own in zip(layout.blocks, parts, strict=True) for p in own
        )
        self.dtypes = np.array([[*map(_DTYPES.index, pair)] for pair in pairs])  # for each row

    def sources_of(self, block: Block) -> Iterator[Block]:
        """What each of its spans is cast from."""
        for name, start, size in block.spans:
            dtype = self._tensors[name].dtype
            wide, narrow = DTYPES[dtype].bits, DTYPES[block.dtype].bits
            span = Span(name, start * wide // narrow, size * wide // narrow)
            yield Block(dtype, span.size_bytes, (span,))


class CastCheckpoint:
    """Any thread may read it."""

    def __init__(self, source: Checkpoint, plan: CastPlan) -> None:
        self._source, self._plan = source, plan
        self.listing = Listing(source.listing.contents | plan.files)
        self.layout = self.listing.layout

    def read(self, block: Block) -> Bytes:
        result, at = np.empty(block.size_bytes, np.uint8), 0
        for part in self._plan.sources_of(block):
            spec = TensorSpec(part.spans[0].name, part.dtype, (-1,))
            at += _put(result[at:], block.dtype, spec, self._source.read(part))
        return result

    def read_run(self, blocks: Numbers) -> Bytes:
        """Python runs once for each stretch of it that has one pair of dtypes."""
        own = self._plan.table.indices(blocks)
        rows, dtypes = self._plan.table.rows[own], self._plan.dtypes[own]
        cuts = (dtypes[1:] != dtypes[:-1]).any(1).nonzero()[0] + 1
        result, at = np.empty(self.layout.block_sizes[blocks].sum(), np.uint8), 0
        try:
            for first, end in pairwise((0, *cuts.tolist(), len(own))):
                given, wanted = map(_DTYPES.__getitem__, dtypes[first])
                data = self._source.read_rows(rows[first:end])
                if given == wanted and not len(cuts):
                    return data
                at += _put(result[at:], wanted, TensorSpec("", given, (-1,)), data)
        except CheckpointError:  # only this way can the error name its tensor
            return np.concatenate([self.read(self.layout.blocks[index]) for index in blocks])
        return result


def described(listing: Listing) -> dict[str, bytes]:
    """Those of its files that a cast depends on."""
    files = listing.contents.items()
    return {name: data for name, data in files if describes_shards(name) or name == "config.json"}


def _put(room: Bytes, dtype: str, spec: TensorSpec, data: Bytes) -> int:
    """Returns how much of the room it has filled."""
    size = len(data) * DTYPES[dtype].bits // DTYPES[spec.dtype].bits
    if dtype == spec.dtype:
        room[:size] = data
    else:
        cast_into(room[:size], dtype, spec, data)
    return size
