"""Checking, at every version, that ranks which hold the same part of a tensor hold the same values.

Each rank tells the others one digest for each set of ranks that it shares parts with. Only when
those differ do they exchange each part's checksum, to name the tensor.
"""

from collections.abc import Sequence
from typing import TypeAlias

import msgspec

from pulsecast.codec.model.table import digest
from pulsecast.node.publish.sharded.agreement import Agreement
from pulsecast.node.publish.sharded.plan import Plan, require_agreement
from pulsecast.node.tensors.distributed.chunks import Chunk
from pulsecast.node.tensors.distributed.ranks import Ranks

Sums: TypeAlias = dict[tuple[str, Chunk], int]
Digests: TypeAlias = dict[int, bytes]  # by the place of a set of ranks in `Plan.copies`


def digests_of(sums: Sums, plan: Plan, rank: int) -> Digests:
    return {
        number: digest(msgspec.msgpack.encode([sums[part] for part in parts]))[:16]
        for number, (holders, parts) in enumerate(plan.copies.items())
        if rank in holders
    }


def require_alike(
    by_rank: Sequence[Digests], sums: Sums, plan: Plan, ranks: Ranks, agreement: Agreement
) -> None:
    """Every rank calls it, and raises the same `CheckpointError` or none."""
    for number, (holders, parts) in enumerate(plan.copies.items()):
        if len({by_rank[rank][number] for rank in holders}) == 1:
            continue
        with agreement.sharing("compare", list[int]) as said:
            said.mine = [sums[part] for part in parts] if ranks.rank in holders else []
        for place, (name, chunk) in enumerate(parts):
            found = {
                r: f"values that sum to {said.all[r][place] % (1 << 64):016x}" for r in holders
            }
            what = f"tensor {name!r}" + f" at {list(chunk.offsets)}" * (chunk.sizes != chunk.whole)
            advice = (
                ". Copies must be equal. Give parts of one tensor as `Slice`s or DTensors, and "
                "different tensors each their name in the whole model"
            )
            require_agreement(ranks, what, found, advice)
