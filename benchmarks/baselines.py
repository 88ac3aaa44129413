"""What the codec is measured against, on mappings of name -> bf16 array."""

import pickle
from typing import Any

import numpy as np
import zstandard

from pulsecast.cli import pulse

Arrays = dict[str, Any]


def lanes(array: Any) -> Any:
    return array.reshape(-1).view(np.uint16)


def pulse_diff(old: Arrays, new: Arrays) -> tuple[bytes, bytes]:
    """The compressed changes, and apart from them what is needed to cut them up again."""
    parts = []
    for name, array in sorted(new.items()):
        at = np.flatnonzero(lanes(old[name]) != lanes(array))
        parts += [*pulse.coordinates(at, pulse.columns_of(array.shape)), lanes(array)[at]]
    packed = zstandard.compress(b"".join(part.tobytes() for part in parts), pulse.ZSTD_LEVEL)
    return packed, pickle.dumps([(part.dtype, len(part)) for part in parts])


def pulse_apply(weights: Arrays, patch: tuple[bytes, bytes]) -> None:
    data, offset, parts = zstandard.decompress(patch[0]), 0, []
    for dtype, count in pickle.loads(patch[1]):
        parts.append(np.frombuffer(data, dtype, count, offset))
        offset += parts[-1].nbytes
    for index, (_, array) in enumerate(sorted(weights.items())):
        down, across, values = parts[3 * index : 3 * index + 3]
        lanes(array)[pulse.positions_of(down, across, pulse.columns_of(array.shape))] = values


def xor_diff(old: Arrays, new: Arrays) -> list[bytes]:
    return [zstandard.compress((lanes(old[n]) ^ lanes(new[n])).data, 1) for n in sorted(new)]


def xor_apply(weights: Arrays, patch: list[bytes]) -> None:
    for name, part in zip(sorted(weights), patch, strict=True):
        lanes(weights[name])[:] ^= np.frombuffer(zstandard.decompress(part), np.uint16)


def full_diff(old: Arrays, new: Arrays) -> list[bytes]:
    return [zstandard.compress(lanes(new[name]).data, 1) for name in sorted(new)]


def full_apply(weights: Arrays, patch: list[bytes]) -> None:
    for name, part in zip(sorted(weights), patch, strict=True):
        lanes(weights[name])[:] = np.frombuffer(zstandard.decompress(part), np.uint16)


def entropy_bytes(old: Arrays, new: Arrays) -> float:
    """Order-0 entropy of whether and how far each weight moves, given its tensor and exponent.

    Steps of 8 and more are counted by their octave, with the bits below that taken as random.
    """
    total = 0.0
    for name in old:
        was, now = (lanes(side[name]).astype(np.int32) for side in (old, new))
        step = np.where(now >> 15, 0x7FFF - now, now) - np.where(was >> 15, 0x7FFF - was, was)
        octave = np.frexp(step)[1] - 1
        is_far = abs(step) >= 8
        outcome = 2 * np.where(is_far, octave + 5, abs(step)) + (step < 0)
        joint = np.bincount((was >> 7 & 255) << 6 | outcome, minlength=1 << 14).reshape(256, 64)
        total += _n_log_n(joint.sum(1)) - _n_log_n(joint) + float(octave[is_far].sum())
    return total / 8


def _n_log_n(counts: Any) -> float:
    return float((counts * np.log2(np.maximum(counts, 1))).sum())
