"""The scatter and the checksum on a GPU. Importing this imports Triton and torch.

They work on addresses, so one launch covers any number of tensors; and on integers alone, which
Triton's interpreter gets right.
"""

import contextlib
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from pulsecast.codec.kernels import sums
from pulsecast.codec.model.layout import Numbers

FLIPS = 1024  # for each program
TILE_ROWS = 16  # for each program, so that its keys and its atomic add cost little
LANES = {1: tl.int8, 2: tl.int16, 4: tl.int32}


def flip(flips: Any) -> None:
    """They are on the device, as `kernels/placing.py` lists them."""
    with _on(flips.device):
        flip_kernel[(triton.cdiv(len(flips), FLIPS),)](flips, len(flips), FLIPS)


def checksums(rows: Numbers, keys: NDArray[np.int32], device: Any) -> Numbers:
    """Each row is an address, a count of lanes and their width. It waits for the device once."""
    counts = -(-rows[:, 1] // (TILE_ROWS * sums.ROW))
    slots = np.repeat(np.arange(len(rows)), counts)
    tiles = np.stack([slots, np.arange(len(slots)) - (counts.cumsum() - counts)[slots]], 1)
    return sum_tiles(rows, tiles, keys, device)


def sum_tiles(rows: Numbers, tiles: Numbers, keys: NDArray[np.int32], device: Any) -> Numbers:
    """Each tile is a row's number, and its own among that row's."""
    table, sent_keys = (torch.tensor(each, device=device) for each in (rows, keys))
    totals, widths = torch.zeros_like(table[:, 0]).contiguous(), rows[tiles[:, 0], 2]
    with _on(device):
        for width, lane in LANES.items():
            if len(own := tiles[widths == width]):
                given = table, torch.tensor(own.astype(np.int32), device=device), sent_keys, totals
                sum_kernel[(len(own),)](*given, lane, sums.ROW, TILE_ROWS, sums.SEED, num_warps=8)
    return totals.cpu().numpy()  # type: ignore[no-any-return]


def _on(device: Any) -> Any:
    return contextlib.nullcontext() if device.type == "cpu" else torch.cuda.device(device)


@triton.jit  # type: ignore[untyped-decorator]
def flip_kernel(flips: tl.tensor, count: int, block: tl.constexpr) -> None:
    """Neighbours and a lane's nibbles share a word, and the narrowest atomics have 32 bits."""
    at = tl.program_id(0) * block + tl.arange(0, block)
    flip = tl.load(flips + at, mask=at < count, other=0)
    pair = (flip >> 16) & 0xFFFFFFFFFFFF
    words = ((pair >> 1) << 2).to(tl.pointer_type(tl.int32))
    bits = ((flip & 0xFFFF) << ((pair & 1) << 4)).to(tl.int32)
    tl.atomic_xor(words, bits, mask=at < count, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def sum_kernel(
    table: tl.tensor,
    tiles: tl.tensor,
    keys: tl.tensor,
    totals: tl.tensor,
    lane: tl.constexpr,
    row_lanes: tl.constexpr,
    tile_rows: tl.constexpr,
    seed: tl.constexpr,
) -> None:
    """`kernels/sums.py` defines it."""
    slot = tl.load(tiles + 2 * tl.program_id(0))
    first = tl.load(tiles + 2 * tl.program_id(0) + 1).to(tl.int64) * tile_rows
    lanes = tl.load(table + 3 * slot).to(tl.pointer_type(lane))
    count, columns = tl.load(table + 3 * slot + 1), tl.arange(0, row_lanes)
    found = tl.zeros((row_lanes,), tl.int64)
    for step in range(tile_rows):
        mixed = (first + step + seed) * -0x61C8864680B583EB
        mixed = (mixed ^ (mixed >> 30)) * -0x40A7B892E31B1A47
        mixed = (mixed ^ (mixed >> 27)) * -0x6B2FB644ECCEEE15
        at = (first + step) * row_lanes + columns
        values = tl.load(lanes + at, mask=at < count, other=0)
        found += values.to(tl.int64) * ((mixed ^ (mixed >> 31)) | 1)
    total = tl.sum(found * tl.load(keys + columns).to(tl.int64), 0)
    tl.atomic_add(totals + slot, total, sem="relaxed")
