"""What the Triton kernels do, done by torch a tensor at a time; and the choice between the two.

The twins serve where there is no Triton, and for tensors that are not contiguous. The kernels serve
on a device only once they have given the same results there.
"""

import functools
import itertools
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pulsecast.codec.model.layout import Numbers

CHUNK_LANES = 1 << 22  # which take 32 MB of a device's memory while they are summed

Flips: TypeAlias = tuple[Any, Numbers, NDArray[Any]]  # an array, flat indices, and their bits

log = logging.getLogger("pulsecast")


@functools.cache
def kernels_for(device: Any) -> Any:
    """The module of the Triton kernels, or None if the twins must serve."""
    if device.type != ("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        return None
    try:
        from pulsecast.node.tensors import triton_kernels

        if _agree(triton_kernels, device):
            return triton_kernels
        cause = "they differ from torch's"
    except sys.modules["torch"].OutOfMemoryError:  # which may pass
        raise
    except Exception as error:  # compilers and drivers raise all kinds
        cause = repr(error)
    log.warning("%s uses slower kernels than Triton's: %s", device, cause)
    return None


def checksum(array: Any, width: int, keys: NDArray[np.int32]) -> Any:
    """As a tensor on the array's device."""
    from pulsecast.codec.kernels import sums

    torch, device, done = sys.modules["torch"], array.device, 0
    wide_keys, row = torch.tensor(keys, dtype=torch.int64, device=device), sums.ROW
    total = torch.zeros((), dtype=torch.int64, device=device)
    for chunk in _chunks(array):
        lanes = chunk.contiguous().view(-1).view(getattr(torch, f"int{8 * width}"))
        first, skipped = divmod(done, row)
        rows = -(-(skipped + len(lanes)) // row)
        wide = torch.zeros(rows * row, dtype=torch.int64, device=device)
        wide[skipped : skipped + len(lanes)] = lanes
        multipliers = sums.multiplier(torch.arange(first, first + rows, device=device))
        total += (wide.view(rows, row).mul_(wide_keys).sum(1) * multipliers).sum()
        done += len(lanes)
    return total


def sorted_out(flips: Numbers, starts: Numbers, arrays: Sequence[Any]) -> list[Flips]:
    """Those of each array, with no index twice. The arrays lie at these ascending addresses."""
    pairs = np.sort(flips.view(np.uint64))
    bits = pairs.view(np.uint8).reshape(-1, 8)[:, :2].ravel()
    places = (pairs >> 16 << 1).view(np.int64)[:, None] + np.arange(2)
    places, bits, found = places.ravel()[bits > 0], bits[bits > 0], []
    cuts = [*(places & ~1).searchsorted(starts & ~1).tolist(), len(places)]
    for at, (low, high) in enumerate(itertools.pairwise(cuts)):
        if high > low:
            size = arrays[at].itemsize
            indices, byte = np.divmod(places[low:high] - starts[at], size)
            order = indices.argsort(kind="stable")
            shifted = bits[low:high].astype(f"u{size}") << (8 * byte).astype(f"u{size}")
            firsts = np.diff(indices[order], prepend=-1).nonzero()[0]
            merged = np.bitwise_xor.reduceat(shifted[order], firsts).view(f"i{size}")
            found.append((arrays[at], indices[order][firsts], merged))
    return found


def flip(pieces: Iterable[Flips]) -> None:
    for array, indices, bits in pieces:
        if isinstance(array, np.ndarray):
            array.view(bits.dtype).flat[indices] ^= bits
            continue
        torch = sys.modules["torch"]
        places, sent = (torch.from_numpy(each).to(array.device) for each in (indices, bits))
        target = array.detach().view(sent.dtype)
        if target.is_contiguous():
            target, where = target.view(-1), (places,)
        else:
            where = torch.unravel_index(places, target.shape)
        target.index_put_(where, target[where] ^ sent)  # `put_` is refused in deterministic mode


def _chunks(array: Any) -> Iterator[Any]:
    if array.numel() <= CHUNK_LANES:
        yield from [array] * bool(array.numel())
    elif len(array) == 1:
        yield from _chunks(array[0])
    else:
        for part in array.split(max(CHUNK_LANES // array[0].numel(), 1)):
            yield from _chunks(part)


def _agree(kernels: Any, device: Any) -> bool:
    """On flips that crowd into the same words, and on sums that begin and end off any boundary."""
    from pulsecast.codec.kernels import sums

    torch, rng, size = sys.modules["torch"], np.random.default_rng(0), 280_000
    keys = rng.integers(-1 << 31, 1 << 31, sums.ROW, np.int32)
    ours, theirs = (
        torch.tensor(data, device=device) for data in [rng.integers(-128, 128, size, np.int8)] * 2
    )
    flips = rng.integers(0, 1000 << 16, 3000)
    kernels.flip(torch.tensor(flips + (ours.data_ptr() >> 1 << 16), device=device))
    flip(sorted_out(flips, np.zeros(1, np.int64), [theirs]))
    rows = np.array([(ours.data_ptr() + width, size // 4 - 3, width) for width in (1, 2, 4)])
    expected = [int(checksum(theirs[w:][: n * w], w, keys)) for _, n, w in rows.tolist()]
    return torch.equal(ours, theirs) and kernels.checksums(rows, keys, device).tolist() == expected  # type: ignore[no-any-return]
