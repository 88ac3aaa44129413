"""Dense payloads: a block's bytes through zstd, as they are or split into byte planes."""

import threading
from collections.abc import Iterator

import numpy as np
import zstandard

from pulsecast.codec.errors import PatchError
from pulsecast.codec.model.dtypes import DType
from pulsecast.codec.model.table import Bytes

PART_LANES = 1 << 16
_PLAIN = zstandard.ZstdCompressionParameters.from_level(1)
# An exponent plane is skewed but has few repeats, so short matches cost more than they save.
_PLANE = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_per_thread = threading.local()


def compress(data: Bytes) -> bytes:
    return _compressor("plain", _PLAIN).compress(data.data)


def compress_skewed(data: Bytes) -> bytes:
    """For bytes that are unevenly spread but seldom repeat, so that zstd is a Huffman coder."""
    return _compressor("plane", _PLANE).compress(data.data)


def decompress(payload: memoryview, size_bytes: int) -> Bytes:
    """Exactly `size_bytes`, or an error before any more than that is allocated."""
    if len(data := decompress_up_to(payload, size_bytes)) != size_bytes:
        raise PatchError("compressed data has the wrong size")
    return data


def decompress_up_to(payload: memoryview, most_bytes: int) -> Bytes:
    if not hasattr(_per_thread, "decompressor"):
        _per_thread.decompressor = zstandard.ZstdDecompressor()
    try:
        if not 0 <= zstandard.frame_content_size(payload) <= most_bytes:
            raise PatchError("compressed data has the wrong size")
        data = _per_thread.decompressor.decompress(payload, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise PatchError(f"compressed data cannot be read: {error}") from None
    return np.frombuffer(data, np.uint8)


def compress_planes(data: Bytes, dtype: DType) -> bytes:
    """Each byte plane compressed alone, after its length. Exponents get a plane to themselves."""
    lanes = data.view(f"u{dtype.lane_bytes}")
    planes, parts = np.empty((dtype.lane_bytes, len(lanes)), np.uint8), []
    for part in _cached_parts(len(lanes)):
        turned = lanes[part]
        if dtype.exponent_bits == 8:
            turned = turned << 1 | turned >> 8 * dtype.lane_bytes - 1
        for number, plane in enumerate(planes):
            plane[part] = turned >> 8 * number
    for plane in planes:
        packed = compress_skewed(plane)
        parts += [len(packed).to_bytes(4, "little"), packed]
    return b"".join(parts)


def decompress_planes(payload: memoryview, size_bytes: int, dtype: DType) -> Bytes:
    width = dtype.lane_bytes
    lanes = np.empty(size_bytes // width, f"u{width}")
    planes = []
    for _ in range(width):
        end = 4 + int.from_bytes(payload[:4], "little")
        planes.append(decompress(payload[4:end], len(lanes)))
        payload = payload[end:]
    if len(payload):
        raise PatchError("a frame has bytes past its end")
    for part in _cached_parts(len(lanes)):
        joined = planes[0][part].astype(lanes.dtype)
        for number in range(1, width):
            joined |= planes[number][part].astype(lanes.dtype) << 8 * number
        lanes[part] = joined >> 1 | joined << 8 * width - 1 if dtype.exponent_bits == 8 else joined
    return lanes.view(np.uint8)


def _cached_parts(count: int) -> Iterator[slice]:
    """numpy makes a pass for each operation, so work on as much as stays in the cache."""
    return (slice(start, start + PART_LANES) for start in range(0, count, PART_LANES))


def _compressor(
    name: str, parameters: zstandard.ZstdCompressionParameters
) -> zstandard.ZstdCompressor:
    if not hasattr(_per_thread, name):
        setattr(_per_thread, name, zstandard.ZstdCompressor(compression_params=parameters))
    return getattr(_per_thread, name)  # type: ignore[no-any-return]
