"""`diff`, `apply` and `version_hash` on arrays and tensors."""

import types

import ml_dtypes
import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from pulsecast.codec import (
    CheckpointError,
    PatchError,
    WrongBaseError,
    apply,
    diff,
    version_hash,
)
from pulsecast.codec.model.dtypes import DTYPES
from pulsecast.codec.model.layout import Layout, TensorSpec
from tests.models import BF16, Trainee, bits, copy_of

NUMPY_DTYPES = [
    np.dtype(getattr(ml_dtypes, d.array_name, d.array_name)) for d in DTYPES.values() if d.bits >= 8
]


def round_trip(old, new, threads=1):
    patch, held = diff(old, new, threads), copy_of(old)
    apply(held, patch, threads)
    assert bits(held) == bits(new)
    return patch


def random_array(rng, dtype, shape):
    size = int(np.prod(shape)) * dtype.itemsize
    return rng.integers(0, 256, size, np.uint8).view(dtype).reshape(shape)


@pytest.mark.parametrize("threads", [1, 3])
def test_a_training_step_costs_about_a_byte_per_changed_weight(threads):
    trainee = Trainee(rows=8192)
    old, new = trainee.weights(), trainee.step()
    changed = sum(int((old[n].view("u2") != new[n].view("u2")).sum()) for n in old)
    patch = round_trip(old, new, threads)
    assert changed > 50_000
    assert len(patch) < changed
    assert patch == diff(old, new)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
@pytest.mark.parametrize("density", [0.01, 1])
def test_every_dtype_round_trips(dtype, density):
    rng = np.random.default_rng(0)
    old = {"w": random_array(rng, dtype, (300, 1000)), "b": random_array(rng, dtype, (7,))}
    new = copy_of(old)
    for array in new.values():
        raw = array.reshape(-1).view(np.uint8)
        raw += (rng.random(len(raw)) < density) * rng.integers(1, 256, len(raw), np.uint8)
    round_trip(old, new)


def test_bit_patterns_decide_not_float_comparison():
    old = {"w": np.array([0.0, np.nan, np.inf, 1.0] * 100, BF16)}
    new = copy_of(old)
    assert version_hash(new) == version_hash(old)
    new["w"][0] = -0.0
    new["w"].view("u2")[5] += 1  # another NaN
    assert version_hash(new) != version_hash(old)
    round_trip(old, new)


SHAPES = st.sampled_from([(), (0,), (3, 0), (5,), (4, 6), (6, 4), (70_000,), (140_000,)])
MODELS = st.dictionaries(
    st.sampled_from(["a", "b", "c.d", "é"]),
    st.tuples(st.sampled_from([np.dtype(BF16), np.dtype("f4"), np.dtype("i8")]), SHAPES),
)


@given(MODELS, MODELS, st.booleans())
def test_tensors_may_be_added_removed_reshaped_or_recast(before, after, similar):
    def build(specs, seed):
        return {n: random_array(np.random.default_rng(seed), *s) for n, s in specs.items()}

    new = build(before | after if similar else after, 0 if similar else 1)
    for array in new.values():
        array.reshape(-1).view(np.uint8)[:1] += 1
    round_trip(build(before, 0), new)


def test_a_grown_embedding_sends_only_its_last_block():
    old = {"embed": np.random.default_rng(0).normal(size=(5000, 1024)).astype(BF16)}
    new = {"embed": np.concatenate([old["embed"], old["embed"][:8]])}
    assert len(round_trip(old, new)) < 1.5e6


def test_non_contiguous_arrays_are_changed_in_place():
    trainee = Trainee()
    old, new = trainee.weights(), trainee.step()
    held = {name: np.asfortranarray(array) for name, array in copy_of(old).items()}
    arrays = dict(held)
    apply(held, diff(old, new))
    assert bits(arrays) == bits(new)


def tied_model(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Embedding(2000, 128), torch.nn.Linear(128, 2000))
    model[1].weight = model[0].weight
    return model.bfloat16()


@pytest.mark.parametrize("clone_old", [False, True])
@pytest.mark.parametrize("clone_new", [False, True])
@pytest.mark.parametrize("clone_held", [False, True])
def test_tied_weights_are_sent_once_and_both_end_right(clone_old, clone_new, clone_held):
    def state(model, clone):
        return {n: t.clone() if clone else t for n, t in model.state_dict().items()}

    old, new, worker = tied_model(0), tied_model(0), tied_model(0)
    new[0].weight.data[::7] *= 1.01
    patch = diff(state(old, clone_old), state(new, clone_new))
    assert len(patch) < len(diff(state(old, False), state(new, False))) + 400
    held = state(worker, clone_held)
    tensors = dict(held)
    apply(held, patch)
    for name, expected in new.state_dict().items():
        assert torch.equal(tensors[name], expected)
        assert held[name] is tensors[name]


def test_names_that_share_memory_are_parted_if_the_patch_parts_them():
    old = {"a": np.zeros(10, "f4"), "b": np.zeros(10, "f4")}
    new = {"a": np.ones(10, "f4"), "b": np.zeros(10, "f4")}
    held = dict.fromkeys("ab", np.zeros(10, "f4"))
    apply(held, diff(old, new))
    assert bits(held) == bits(new)


def test_torch_and_numpy_agree_and_parameters_are_patched_in_place():
    model, target = tied_model(0), tied_model(1)
    as_numpy = {
        n: p.detach().view(torch.int16).numpy().view(BF16) for n, p in model.named_parameters()
    }
    assert version_hash(model.state_dict()) == version_hash(as_numpy)
    apply(dict(model.named_parameters()), diff(model.state_dict(), target.state_dict()))
    assert torch.equal(model[1].weight, target[1].weight)


def test_transposed_scalar_and_packed_torch_tensors():
    def build(value):
        return {
            "t": torch.arange(12.0).reshape(3, 4).mul(value).t(),
            "scalar": torch.tensor(value, dtype=torch.bfloat16),
            "column": torch.full((1, 5), value)[:, 2],
            "empty": torch.zeros(0, 3),
            "fp4": torch.full((2, 4), int(value), dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        }

    held = build(1.0)
    tensors = dict(held)
    apply(held, diff(build(1.0), build(2.0)))
    assert version_hash(tensors) == version_hash(build(2.0))


@pytest.mark.parametrize("rate", [1e-6, 10.0], ids=["sparse", "whole blocks"])
def test_a_wrong_base_or_a_second_apply_changes_nothing(rate):
    trainee = Trainee()
    old, new = trainee.weights(), trainee.step(rate)
    patch = diff(old, new)
    near = copy_of(old)
    near["layers.2.weight"].view("u2")[-1, -1] ^= 1
    for base, words in (
        (near, "is for version"),
        (new, "already"),
        ({"x": old["norm.weight"]}, "other"),
    ):
        held = copy_of(base)
        with pytest.raises(WrongBaseError, match=words):
            apply(held, patch)
        assert bits(held) == bits(base)


def test_every_damaged_byte_and_every_truncation_is_refused():
    old, new = (
        {"w": np.arange(50, dtype="f4")},
        {"w": np.arange(50, dtype="f4") + (np.arange(50) == 3)},
    )
    patch, held = diff(old, new), copy_of(old)
    for at in range(len(patch)):
        for bad in (patch[:at], patch[:at] + bytes([patch[at] ^ 4]) + patch[at + 1 :]):
            with pytest.raises(PatchError):
                apply(held, bad)
    assert bits(held) == bits(old)


def test_a_read_only_target_is_refused_before_anything_is_written():
    trainee = Trainee()
    old, new = trainee.weights(), trainee.step()
    held = copy_of(old)
    held["layers.2.weight"].flags.writeable = False
    with pytest.raises(CheckpointError, match="read-only"):
        apply(held, diff(old, new))
    with pytest.raises(CheckpointError, match="mutable"):
        apply(types.MappingProxyType(held), diff(old, {"x": np.ones(1)}))
    assert bits(held) == bits(old)


@pytest.mark.parametrize("bad", [[1], {"w": [1.0]}, {"w": np.array(["x"])}, {1: np.ones(1)}])
def test_things_that_are_not_weights_get_a_clear_error(bad):
    with pytest.raises(CheckpointError):
        version_hash(bad)


@pytest.mark.parametrize("density", [0.001, 0.1, 0.5, 1])
@pytest.mark.parametrize("change", ["nudge", "redraw", "zero", "negate"])
def test_no_density_costs_more_than_xor_or_a_whole_block(density, change):
    rng = np.random.default_rng(0)
    old = rng.normal(0, 0.02, 1 << 19).astype(BF16)
    changed = {
        "nudge": (old.view("u2") + 1).view(BF16),
        "redraw": rng.normal(0, 0.02, len(old)).astype(BF16),
        "zero": np.zeros_like(old),
        "negate": -old,
    }[change]
    new = np.where(rng.random(len(old)) < density, changed, old)
    xor = zstandard.compress((old.view("u2") ^ new.view("u2")).tobytes(), 1)
    whole = diff({}, {"w": new})
    assert len(round_trip({"w": old}, {"w": new})) <= 1.01 * min(len(xor), len(whole)) + 300


def test_adding_a_small_tensor_disturbs_only_its_own_group():
    specs = [TensorSpec(f"layer.{i}.w", "BF16", (8000,)) for i in range(3000)]
    before = Layout(specs).blocks
    after = Layout([*specs, TensorSpec("layer.1500.extra", "BF16", (100,))]).blocks
    assert len(before) > 20
    assert len(set(before) - set(after)) == 1


def test_18000_small_tensors_cost_no_more_bytes_than_one_large_one():
    old = np.random.default_rng(0).normal(size=(18_000, 200)).astype(BF16)
    new = old.copy()
    new.view("u2")[np.random.default_rng(1).random(new.shape) < 0.01] += 1
    pair = [{f"t.{n}": row for n, row in enumerate(side)} for side in (old, new)]
    assert len(round_trip(*pair)) < 1.05 * len(diff({"t": old}, {"t": new}))


def test_threads_share_one_host_copy_of_a_tensor_that_they_have_not_read():
    strided, new = np.zeros((4096, 4096), np.uint8).T, {"b": np.full((4096, 4096), 7, np.uint8)}
    held = {"a": strided, "b": strided}
    apply(held, diff(held, new), threads=4)
    assert version_hash(held) == version_hash(new)
