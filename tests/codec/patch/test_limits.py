"""Hostile patches, huge tensors, other processors and read-only installs."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import msgspec
import numpy as np
import pytest
from blake3 import blake3
from hypothesis import given, settings
from hypothesis import strategies as st

from pulsecast.codec import CodecError, apply, diff, version_hash
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.codec.patch.coded import Coded
from pulsecast.codec.patch.container import Patch, PatchWriter
from tests.models import BF16, bits, copy_of

RNG = np.random.default_rng(0)
OLD = {"sparse": RNG.normal(size=3000).astype(BF16), "dense": RNG.normal(size=500).astype("f4")}
NEW = {
    "sparse": np.where(RNG.random(3000) < 0.02, OLD["sparse"] * BF16(1.01), OLD["sparse"]),
    "dense": -OLD["dense"],
    "added": np.arange(300, dtype=np.int16),
}


def refused_or_right(patch):
    held = copy_of(OLD)
    tracemalloc.start()
    try:
        apply(held, patch)
        assert version_hash(held) == version_hash(NEW)
    except CodecError:
        assert bits(held) == bits(OLD)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 64 << 20


@settings(max_examples=1500)
@given(st.lists(st.tuples(st.integers(0, 10**6), st.binary(max_size=3)), min_size=1, max_size=3))
def test_mutated_bytes_under_a_correct_checksum(edits):
    body = bytearray(diff(OLD, NEW)[:-32])
    for where, replacement in edits:
        body[where % len(body) : where % len(body) + 1] = replacement
    refused_or_right(bytes(body) + blake3(body).digest())


NUMBERS = st.one_of(st.integers(-5, 5000), st.integers(-(2**63), 2**63 - 1))
NAMES = st.sampled_from(["sparse", "dense", "added", "other", "../x"])
SPECS = st.tuples(NAMES, st.sampled_from(["BF16", "F4", "U8", "?"]), st.lists(NUMBERS, max_size=3))
FIELDS = {
    "frames": st.lists(NUMBERS, max_size=5),
    "layout": st.none() | st.lists(SPECS, max_size=3).map(sorted).map(msgspec.msgpack.encode),
    "ties": st.dictionaries(NAMES, NAMES).filter(lambda ties: ties.keys() & NEW.keys()),
    "base_ties": st.dictionaries(NAMES, NAMES),
    "files": st.lists(st.tuples(NAMES, st.just(bytes(32)), NUMBERS), max_size=2),
    "blobs": st.lists(st.tuples(st.just(bytes(32)), NUMBERS), max_size=2),
}


@settings(max_examples=600)
@given(st.sampled_from(sorted(FIELDS)).flatmap(lambda f: st.tuples(st.just(f), FIELDS[f])))
def test_an_index_that_lies(change):
    honest, parts = Patch.from_bytes(diff(OLD, NEW)), []
    writer = PatchWriter(parts.append, len(honest.sizes))
    for index in range(len(honest.sizes)):
        writer.add(Coded.one(bytes(32), honest.frame(index)))
    setattr(honest.index, *change)
    writer.finish(honest.index, {})
    refused_or_right(b"".join(parts))


def test_a_tensor_of_more_than_two_to_the_32_elements():
    old, new = ({"w": np.zeros(2**32 + 1000, np.uint8)} for _ in range(2))  # untouched, so free
    new["w"][[5, 2**32 + 7]] = 9
    apply(old, diff(old, new, threads=2), threads=2)
    assert (old["w"][5], old["w"][7], old["w"][2**32 + 7]) == (9, 0, 9)
    assert Layout([TensorSpec("w", "U8", (2**32 + 1000,))]).blocks[-1].spans[0].start == 2**32


@pytest.mark.timeout(400)
def test_kernels_give_the_same_patch_with_no_vector_unit_and_nowhere_to_cache(tmp_path):
    """A file where each cache folder would go makes them unwritable, even for root."""
    package = tmp_path / "pulsecast" / "codec"
    source = Path(sys.modules["pulsecast.codec"].__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (tmp_path / "pulsecast" / "__init__.py").touch()
    (package / "kernels" / "__pycache__").touch()
    (tmp_path / "home").touch()
    np.savez(tmp_path / "pair", old=OLD["sparse"].view("f2"), new=NEW["sparse"].view("f2"))
    script = (
        "import numpy, sys, pulsecast.codec as c; assert c.__file__.startswith(sys.argv[1]);"
        "old, new = ({'w': a} for a in numpy.load('pair.npz').values());"
        "patch = c.diff(old, new); c.apply(old, patch); print(patch.hex())"
    )
    home = str(tmp_path / "home")
    environment = {"HOME": home, "XDG_CACHE_HOME": home, "NUMBA_CPU_NAME": "generic"}
    command = [sys.executable, "-c", script, str(tmp_path)]
    output = subprocess.check_output(command, cwd=tmp_path, env=os.environ | environment, text=True)
    assert output.strip() == diff(*({"w": w["sparse"].view("f2")} for w in (OLD, NEW))).hex()
