"""The Triton kernels against their twins: on a GPU, or with TRITON_INTERPRET=1."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

from pulsecast.codec.model.arrays import Tensor
from pulsecast.node.tensors import checksums, devices, twins
from pulsecast.node.tensors.write import scattering
from pulsecast.node.tuning import Tuning
from tests.fleet import sent, with_options
from tests.node.tensors import experts

triton_kernels = pytest.importorskip("pulsecast.node.tensors.triton_kernels")

SHAPES = [(1,), (3,), (4095,), (4097,), (17, 241), (65537,), (3, 7, 3121)]


@pytest.fixture
def kernels(device):
    if device == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    assert twins.kernels_for(torch.zeros(1, device=device).device) is triton_kernels
    return triton_kernels


@pytest.fixture
def launches(monkeypatch):
    names = []
    for kernel in (triton_kernels.flip_kernel, triton_kernels.sum_kernel):

        def run(*given, kernel=kernel, real=kernel.run, **options):
            names.append(kernel.fn.__name__)
            return real(*given, **options)

        monkeypatch.setattr(kernel, "run", run)
    return names


def test_checksums_of_awkward_tensors_take_one_launch_for_each_width(kernels, device, launches):
    tensors, keys = {}, checksums.kernels()[1]
    for dtype in (torch.uint8, torch.bfloat16, torch.float16, torch.float32, torch.int64):
        for shape in SHAPES:
            data = torch.randint(256, (dtype.itemsize * (np.prod(shape) + 1),), dtype=torch.uint8)
            tensors[dtype, shape] = Tensor("w", data.to(device).view(dtype)[1:].view(shape))
    found = checksums.of_tensors(tensors)
    assert launches == ["sum_kernel"] * 3
    for key, tensor in tensors.items():
        lanes = tensor.data.view(f"i{(width := min(key[0].itemsize, 4))}")
        assert found[key] == twins.checksum(tensor.array, width, keys) == checksums.of_lanes(lanes)


def test_offsets_past_two_to_the_31(kernels, device):
    """The interpreter would take hours over the zeros, which add nothing to the sum."""
    size, tile = 2**32 + 70_001, triton_kernels.TILE_ROWS * 4096
    ours, theirs = torch.from_numpy(np.zeros(size, np.int8)).to(device), np.zeros(size, np.int8)
    places = np.array([5, 2**31 - 2, 2**31, 2**32 - 2, 2**32 + 70_000]) // 2
    flips = places << 16 | np.array([0x8001, 0xFF00, 0x00FF, 0x1234, 0x0056])
    kernels.flip(torch.tensor(flips + (ours.data_ptr() >> 1 << 16), device=device))
    twins.flip(twins.sorted_out(flips, np.zeros(1, np.int64), [theirs]))
    assert ours[2 * places].tolist() == theirs[2 * places].tolist() == [1, 0, -1, 0x34, 0x56]
    tiles = np.array([(0, number) for number in {*(2 * places // tile).tolist()}])
    given = np.array([(ours.data_ptr(), size, 1)]), tiles, checksums.kernels()[1], ours.device
    assert kernels.sum_tiles(*given).tolist() == [checksums.of_lanes(theirs)]


@pytest.mark.parametrize(("form", "repack"), [("int4", experts.marlin), ("fp8", experts.blackwell)])
def test_versions_take_one_launch_to_scatter(pair, kernels, device, launches, form, repack):
    make = partial(experts.Rank, repack, device)
    assert not experts.follow(pair, experts.checkpoint(form), make, (0.01, 0.01))[1]
    assert launches.count("flip_kernel") == 2


@with_options(({}, {"tuning": Tuning(chunk_flips=500)}))
def test_a_device_holds_only_so_many_changes(pair, kernels, device, monkeypatch):
    uploads, real = [], devices.upload
    monkeypatch.setattr(
        devices, "upload", lambda t, *a, **k: uploads.append(len(t)) or real(t, *a, **k)
    )
    weights, rank = experts.checkpoint("bf16"), experts.Rank(experts.hopper, device)
    sent(pair, weights).apply_to(rank, loader=rank.load)
    experts.step(weights, 0.02)
    update = sent(pair, weights)
    assert update.prepare(rank)
    assert len(uploads) == scattering.SENT_AHEAD
    update.apply_to(rank, loader=rank.load)
    update.verify(rank)
    assert len(uploads) > 3 * scattering.SENT_AHEAD and max(uploads) <= 500


def test_kernels_that_are_wrong_give_way_to_their_twins(kernels, device, monkeypatch, caplog):
    monkeypatch.setattr(kernels, "flip", lambda flips, real=kernels.flip: real(flips[1:]))
    assert twins.kernels_for.__wrapped__(torch.zeros(1, device=device).device) is None
    assert "they differ from torch's" in caplog.text


COMPILING = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from pulsecast.codec.kernels import sums
from pulsecast.node.tensors import triton_kernels as ours

jobs = [(ours.flip_kernel, ["*i64", "i32"], [ours.FLIPS], 4)]
for lane in ours.LANES.values():
    constants = [lane, sums.ROW, ours.TILE_ROWS, sums.SEED]
    jobs.append((ours.sum_kernel, ["*i64", "*i32", "*i32", "*i64"], constants, 8))
for kernel, kinds, constants, warps in jobs:
    signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(constants)))
    source = ASTSource(kernel, signature, dict(zip(kernel.arg_names[len(kinds):], constants)))
    made = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps})
    print(made.asm["cubin"][:4] == b"\\x7fELF", "sm_90" in made.asm["ptx"])
"""


def test_they_compile_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", COMPILING], env=environment, capture_output=True)
    assert done.stdout.split() == [b"True"] * 8, done.stderr.decode()
