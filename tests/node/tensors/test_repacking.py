"""`apply_to` with a loader. Every version is held to a full load, bit for bit."""

import gc
import mmap
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pulsecast.codec import CheckpointError
from pulsecast.node import WrongWeightsError, placement_of
from pulsecast.node.store.local import LocalVersion
from pulsecast.node.tensors.regions import Region
from pulsecast.node.tensors.write import stand_ins
from pulsecast.node.tensors.write.orders import Order
from pulsecast.node.tensors.write.parts import Part
from pulsecast.node.tuning import Tuning
from tests.fleet import sent, with_options
from tests.integrations.tiny import model_of, nudge, same
from tests.node.tensors import experts
from tests.node.tensors.experts import Rank, bits, checkpoint, follow, step


@pytest.mark.parametrize(
    ("form", "repack", "is_stacked"),
    [
        ("bf16", experts.hopper, False),
        ("bf16", experts.blackwell, True),
        ("bf16", experts.widened, False),
        ("bf16", experts.by_an_operator, False),
        ("bf16", experts.by_address, False),
        ("fp8", experts.blackwell, False),
        ("fp8", experts.by_numpy, True),
        ("int4", experts.marlin, False),
        ("fp4", experts.marlin, True),
        ("fp4", experts.swizzled, False),
    ],
)
def test_whatever_only_moves_nibbles_changes_in_place(pair, device, form, repack, is_stacked):
    make = partial(Rank, repack, device, replaces=is_stacked)
    routes, given_later = follow(pair, checkpoint(form, is_stacked), make)
    assert not given_later
    assert routes.pop("embed.weight") == "in place"
    for name, route in routes.items():
        is_elsewhere = ".experts.0." in name or ".experts.1." in name
        if name.endswith(("weight", "scale")):
            assert route == ("not used here" if is_elsewhere else "in place, repacked"), name


def in_second_layer(change):
    def repack(name, tensor, layer):
        return change(tensor) if layer and name == "w2_weight" else experts.hopper(name, tensor, 0)

    return repack


KEPT = []


@pytest.mark.parametrize(
    ("form", "repack", "why"),
    [
        ("fp4", lambda n, t, layer: t ^ 0x88 * layer, "loaded otherwise"),
        ("fp4", lambda n, t, layer: experts.shuffled(t, layer), "loaded otherwise"),
        ("fp4", in_second_layer(lambda t: torch.cat([t, t], 2)), "transformed"),
        ("fp4", in_second_layer(lambda t: torch.cat([t, t.sum(2, True).byte()], 2)), "transformed"),
        ("fp8", in_second_layer(lambda t: bits(t).where(bits(t) != 128, 0)[:, 1:]), "transformed"),
        ("bf16", in_second_layer(lambda t: t.to(torch.float8_e4m3fn)), "transformed"),
        ("bf16", in_second_layer(lambda t: KEPT.append(t.flip(1)) or t), "out of reach"),
        ("bf16", in_second_layer(lambda t: bits(t).cpu().numpy().size and t), "out of reach"),
        ("bf16", in_second_layer(lambda t: bits(t).max().item() and t), "out of reach"),
    ],
)
def test_only_a_layer_that_needs_the_loader_gets_it(pair, device, form, repack, why):
    routes, given_later = follow(pair, checkpoint(form), partial(Rank, repack, device))
    own = {name for name in routes if name.startswith(("layers.1.experts.2", "layers.1.experts.3"))}
    assert given_later == own and all(why in routes[name] for name in own)
    assert routes["layers.0.experts.2.w1.weight"] == "in place, repacked"
    KEPT.clear()


class Strict(Rank):
    def load(self, pairs):
        if "embed.weight" not in (pairs := dict(pairs)):
            raise KeyError("embed.weight")
        super().load(pairs.items())


class Restless(Rank):
    """After any load it turns its embeddings over, whether or not they were given."""

    def load(self, pairs):
        super().load(pairs)
        self.embed.weight.data.copy_(self.embed.weight.flip(0))


class Threaded(Rank):
    def load(self, pairs):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(super().load, [*pairs]).result()


@pytest.mark.parametrize(
    ("kind", "is_transformed", "route"),
    [
        (Strict, False, "in place, repacked"),
        (Strict, True, "takes only whole models"),
        (Restless, False, "in place, repacked"),
        (Restless, True, "takes only whole models"),
        (Threaded, False, "cannot be followed"),
    ],
)
def test_loaders_that_cannot_take_one_layer_or_cannot_be_seen(pair, kind, is_transformed, route):
    repack = in_second_layer(lambda t: t ^ is_transformed)
    routes, _ = follow(pair, checkpoint("fp4"), partial(kind, repack))
    assert route in routes["layers.0.experts.2.w1.weight"]


@with_options(({}, {"tuning": Tuning(order_bytes=1000)}))
def test_an_order_that_is_too_large_to_keep_is_left_to_the_loader(pair):
    routes, _ = follow(pair, checkpoint("fp4"), partial(Rank, experts.swizzled), [0.01])
    assert "too much memory" in routes["layers.0.experts.2.w1.weight"]


def test_the_first_load_reads_what_is_used_once_and_probes_one_layer(pair, monkeypatch):
    read, real, rank = [], LocalVersion.tensors, Rank(experts.hopper)
    update = sent(pair, weights := checkpoint("bf16"))
    monkeypatch.setattr(
        LocalVersion,
        "tensors",
        lambda *a, **k: (read.append(p[0].name) or p for p in real(*a, **k)),
    )
    update.apply_to(rank, loader=rank.load)
    assert read == sorted(
        name for name in weights if not any(f"experts.{n}." in name for n in "01")
    )
    assert rank.given.count("layers.1.experts.2.w1.weight") == 4  # whole loads, and no probe


def test_a_setting_that_changes_is_learned_again(pair):
    class Ordered(torch.nn.Linear):
        def load(self, pairs):
            given = dict(pairs)
            self.weight.data.copy_(given["w.weight"][:, given["w.g_idx"]])

    model, weights = Ordered(300, 300, False), {"w.weight": torch.randn(300, 300)}
    for number in range(4):
        if number % 2 == 0:
            weights["w.g_idx"] = torch.randperm(300)
        weights["w.weight"][::7, number] += 1
        sent(pair, weights).apply_to(model, loader=model.load)
        assert torch.equal(model.weight, weights["w.weight"][:, weights["w.g_idx"]])
        assert not placement_of(model).unplaced


class Pair(torch.nn.Module):
    """Two layers. `keep(layer, tensor, given)` is what each gets."""

    def __init__(self, keep):
        super().__init__()
        self.keep, self.layers = keep, torch.nn.ModuleList(torch.nn.Module() for _ in range(2))
        for layer in self.layers:
            layer.register_buffer("w", torch.zeros(64, 64))

    def load(self, pairs):
        given = {}
        for name, tensor in pairs:
            given[name] = tensor
            if name.endswith(".w"):
                number = int(name.split(".")[1])
                self.keep(number, self.layers[number], tensor, given)


def on_a_thread(_, layer, tensor, given):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(layer.w.copy_, tensor).result()


def by_a_shared_order(_, layer, tensor, given):
    layer.w.copy_(tensor[given["a.order"].tolist()])


@pytest.mark.parametrize(
    "keep",
    [on_a_thread, by_a_shared_order, lambda n, layer, tensor, _: layer.w.copy_(tensor.flip(n))],
)
def test_what_a_first_version_does_not_show_is_right_later(pair, keep):
    model, weights = Pair(keep), {"a.order": torch.randperm(64), "layers.0.w": torch.randn(64, 64)}
    weights["layers.1.w"] = torch.zeros(64, 64)
    for number in range(4):
        sent(pair, weights).apply_to(model, loader=model.load)
        (fresh := Pair(keep)).load(weights.items())
        assert same(model, fresh), number
        for layer in range(2):
            weights[f"layers.{layer}.w"][::9, number] += torch.randn(8)
        weights["a.order"] = weights["a.order"].roll(number % 2)


def test_a_copy_of_a_fused_layer_in_numpy_is_renewed(pair):
    model, kept = torch.nn.Linear(64, 128, False), {}

    def load(pairs):
        for name, tensor in pairs:
            model.weight.data.chunk(2)[name == "q.weight"].copy_(tensor)
            kept[name] = tensor.numpy().copy()

    weights = {"k.weight": torch.randn(64, 64), "q.weight": torch.randn(64, 64)}
    for number in range(2):
        for tensor in weights.values():
            tensor[number] += 1
        sent(pair, weights).apply_to(model, loader=load)
        assert all(np.array_equal(kept[name], tensor) for name, tensor in weights.items())


def test_after_a_failure_nothing_is_taken_for_granted(pair, monkeypatch):
    make, weights = partial(Rank, in_second_layer(lambda t: t * 2)), checkpoint("bf16")
    (first := sent(pair, weights)).apply_to(rank := make(), loader=rank.load)
    (fresh := make()).load(weights.items())
    step(weights, 0.01)
    with monkeypatch.context() as broken, pytest.raises(ZeroDivisionError):
        broken.setattr(type(placement_of(rank)), "prepare", lambda *_: 1 / 0)
        sent(pair, weights).apply_to(rank, loader=rank.load)
    first.apply_to(rank, loader=rank.load)
    assert same(rank, fresh)


@with_options(({}, {"tuning": Tuning(tile_pages=3 * mmap.PAGESIZE // 4096)}))
def test_stand_ins_take_one_tile_however_large_they_are(pair):
    tile = 3 * mmap.PAGESIZE
    weight = torch.randn(1000, 333)
    made_up = stand_ins.StandIns(sent(pair, {"w": weight})._local, ["w"])
    assert [file.tell() for file in made_up._files.values()] == [tile]
    for _ in range(2):
        ((_, found),) = made_up.pairs()
        expected = np.resize(weight.numpy().ravel()[: tile // 4], weight.shape)
        assert np.array_equal(found, expected)
        found.zero_()  # as a loader may


@with_options(({}, {"tuning": Tuning(chunk_flips=1000)}))  # so that there are many
def test_damage_is_named_and_put_right_and_the_model_can_be_freed(pair, device):
    weights, rank = checkpoint("int4"), Rank(experts.marlin, device)
    sent(pair, weights).apply_to(rank, loader=rank.load)
    step(weights, 0.01)
    update = sent(pair, weights)
    with pytest.raises(WrongWeightsError):
        update.verify(rank)
    update.apply_to(rank, loader=rank.load)
    update.verify(rank)
    rank.layers[1].w2_weight[1, 3, 3] ^= 0x100
    with pytest.raises(WrongWeightsError) as caught:
        update.verify(rank)
    assert caught.value.tensors == ["layers.1.experts.3.w2.weight"]
    step(weights, 0.01)
    (update := sent(pair, weights)).apply_to(rank, loader=rank.load)
    assert placement_of(rank).strayed == {"layers.1.experts.3.w2.weight"}
    update.verify(rank)
    alive = weakref.ref(rank)
    del rank, caught
    gc.collect()
    assert alive() is None


def test_load_state_dict_is_a_loader_and_what_does_not_fit_is_an_error(pair):
    trainer, worker = model_of("tied"), model_of("tied", seed=1)

    def load(pairs):
        worker.load_state_dict(dict(pairs), strict=False)

    for _ in range(3):
        nudge(trainer)
        (update := sent(pair, trainer)).apply_to(worker, loader=load)
        assert same(worker, trainer)
    assert {*placement_of(worker).routes.values()} == {"in place"}
    with pytest.raises(CheckpointError, match="must be the torch module"):
        update.apply_to(worker.state_dict(), loader=load)
    worker.extra = torch.nn.Linear(2, 2)
    placement_of(worker).forget()
    with pytest.raises(CheckpointError, match=r"does not fill the engine's 'extra\.weight'"):
        update.apply_to(worker, loader=load)


def test_a_model_with_layers_for_the_loader_is_not_called_verified(pair):
    rank = Rank(lambda name, tensor, _: tensor * 2)
    (update := sent(pair, checkpoint("bf16"))).apply_to(rank, loader=rank.load)
    with pytest.raises(CheckpointError, match="12 of 25 tensors go through the loader"):
        update.verify(rank)


@given(st.data())
def test_an_order_puts_each_nibble_where_it_was_seen(data):
    width, rng = data.draw(st.sampled_from([1, 2, 4])), np.random.default_rng(0)
    shape = [*data.draw(st.lists(st.sampled_from([1, 3, 8, 17, 32]), max_size=3)), 2 * width]
    sources = np.arange(np.prod(shape)).reshape(shape)
    for axis in range(len(shape)):
        if data.draw(st.booleans()):
            kept = rng.permutation(shape[axis])[: shape[axis] - data.draw(st.integers(0, 1)) or 1]
            sources = sources.take(kept, axis)
    sources = sources.transpose(data.draw(st.permutations(range(len(shape))))).ravel()
    places = np.full(np.prod(shape), -1, np.int32)
    places[sources] = np.arange(len(sources))
    nibbles = rng.integers(0, 16, len(places), np.uint8)
    lanes = (nibbles[::2] | nibbles[1::2] << 4).view(f"i{width}")
    part = Part("w", Region.run(0, len(lanes)), width, Order.of_nibbles(places, 2 * width))
    part.put(lanes, memory := np.zeros(len(part.span), np.uint8))
    found = np.stack([memory & 15, memory >> 4], 1).ravel()
    assert found[: len(sources)].tolist() == nibbles[sources].tolist()
    assert part.size_bits == 4 * len(sources)


def test_a_regular_order_is_small():
    places = np.arange(1 << 24, dtype=np.int32).reshape(256, 16, 64, 8, 8).transpose(2, 0, 4, 3, 1)
    assert Order.of_nibbles(places.ravel(), 8).size_bytes < 100_000
