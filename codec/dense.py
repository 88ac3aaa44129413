"""Dense payloads: a block's bytes through zstd, as they are or split into byte planes."""

import threading

import numpy as np
import zstandard

from pulsecast.codec.dtypes import DType
from pulsecast.codec.errors import PatchError
from pulsecast.codec.table import Bytes

_PLAIN = zstandard.ZstdCompressionParameters.from_level(1)
# An exponent plane is skewed but has few repeats, so short matches cost more than they save.
_PLANE = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
_per_thread = threading.local()


def compress(data: Bytes) -> bytes:
    return _compressor("plain", _PLAIN).compress(data.data)


def decompress(payload: memoryview, size_bytes: int) -> Bytes:
    """Exactly `size_bytes`, or an error before any more than that is allocated."""
    try:
        if zstandard.frame_content_size(payload) != size_bytes:
            raise PatchError("compressed data has the wrong size")
        data = zstandard.ZstdDecompressor().decompress(payload, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise PatchError(f"compressed data cannot be read: {error}") from None
    return np.frombuffer(data, np.uint8)


def compress_planes(data: Bytes, dtype: DType) -> bytes:
    """Each byte plane compressed alone, after its length. Exponents get a plane to themselves."""
    lanes = data.view(f"u{dtype.lane_bytes}")
    if dtype.exponent_bits == 8:
        lanes = lanes << 1 | lanes >> 8 * dtype.lane_bytes - 1
    parts = []
    for plane in range(dtype.lane_bytes):
        part = _compressor("plane", _PLANE).compress((lanes >> 8 * plane).astype(np.uint8).data)
        parts += [len(part).to_bytes(4, "little"), part]
    return b"".join(parts)


def decompress_planes(payload: memoryview, size_bytes: int, dtype: DType) -> Bytes:
    count = size_bytes // dtype.lane_bytes
    lanes = np.zeros(count, f"u{dtype.lane_bytes}")
    for plane in range(dtype.lane_bytes):
        end = 4 + int.from_bytes(payload[:4], "little")
        lanes |= decompress(payload[4:end], count).astype(lanes.dtype) << 8 * plane
        payload = payload[end:]
    if len(payload):
        raise PatchError("a frame has bytes past its end")
    if dtype.exponent_bits == 8:
        lanes = lanes >> 1 | lanes << 8 * dtype.lane_bytes - 1
    return lanes.view(np.uint8)


def _compressor(
    name: str, parameters: zstandard.ZstdCompressionParameters
) -> zstandard.ZstdCompressor:
    if not hasattr(_per_thread, name):
        setattr(_per_thread, name, zstandard.ZstdCompressor(compression_params=parameters))
    return getattr(_per_thread, name)  # type: ignore[no-any-return]
