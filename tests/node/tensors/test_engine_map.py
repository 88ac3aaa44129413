"""Learning a loader's map. This loader does each kind of thing that vLLM's does."""

import copy
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pulsecast.codec.kernels import placing
from pulsecast.codec.model.arrays import Tensor
from pulsecast.codec.model.layout import Layout, TensorSpec
from pulsecast.integrations.engines.worker.in_place import InPlace
from pulsecast.integrations.engines.worker.trial import UnfitError
from pulsecast.node import BlockingPublisher, NodeError, read_status
from pulsecast.node.tensors import checksums
from pulsecast.node.tensors.regions import Region, simplest
from pulsecast.node.tensors.write import locating
from pulsecast.node.tensors.write.engine_map import LearnedPlacement
from pulsecast.node.tensors.write.parts import Part, Slot, Slots
from tests.fleet import LOOPBACK

SHAPES = dict.fromkeys(["q.w", "k.w", "o.w", "flipped.w", "embed.w", "elsewhere.w"], (300, 512))
CONVERTED = ["packed.w", "packed.bias", "cached.w", "shifted.w", "kept.w", "behind its back.w"]
CONVERTED += ["lent.w", "composite.w", "lazy.w"]
SHAPES |= dict.fromkeys(CONVERTED, (40, 64))

_library = torch.library.Library("pulsecast_tests", "DEF")
_library.define("pack(Tensor weight) -> int")
_library.impl("pack", lambda weight: 0, "CompositeImplicitAutograd")  # as oneDNN's is registered


class Layer(torch.nn.Module):
    def __init__(self, shape, device):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(shape, device=device).bfloat16(), False)
        self.is_lazy, self.copy = False, None

    def forward(self, x):
        if self.is_lazy and self.copy is None:  # after the load, so no recorder can see it
            self.copy = self.weight.clone()
        return x @ (self.copy if self.is_lazy else self.weight).T


class Engine(torch.nn.Module):
    """The second of two ranks."""

    def __init__(self, converts, device):
        super().__init__()
        self.converts, self.given, self.wants_all, self.renews = converts, [], False, True
        shapes = {"qk": (300, 512), "o": (300, 256), "flipped": (512, 300), "embed": (320, 512)}
        for name, shape in (shapes | dict.fromkeys(CONVERTED, (40, 64))).items():
            self.add_module(name.replace(".", "_"), Layer(shape, device))
        self.lazy_w.is_lazy, self.hidden = converts, {}
        self.register_buffer("table", torch.zeros(50, 2, dtype=torch.int64, device=device))

    def forward(self):
        outputs = [layer(torch.ones_like(layer.weight[:2])) for layer in self.children()]
        return outputs, self.table.float()

    def load(self, tensors):
        fused, self.given = torch.empty_like(self.qk.weight), []
        for name, tensor in tensors:
            self.given.append(name)
            if name in ("q.w", "k.w"):  # into a fresh layer, which is then copied over
                fused.narrow(0, 150 * (name == "k.w"), 150).copy_(tensor[150:])
            elif name == "o.w":
                self.o.weight.data.copy_(tensor.narrow(1, 256, 256).contiguous())
            elif name == "flipped.w":
                self.flipped.weight.copy_(tensor.t())
            elif name == "embed.w":
                self.embed.weight[:300].copy_(tensor)
                self.embed.weight[300:].fill_(0)
            elif name == "table":
                self.table[:] = tensor[50:]
            elif name in CONVERTED:
                self._convert(name, tensor, getattr(self, name.replace(".", "_")).weight)
        if "q.w" in self.given:
            self.qk.weight.data.copy_(fused)
        elif self.wants_all:
            raise ValueError("q.w is missing")

    def _convert(self, name, tensor, weight):
        weight.copy_(tensor)
        if not self.converts:
            return
        if name == "packed.w":
            weight.copy_(weight.flip(1))
        elif name == "cached.w":
            self.hidden[name] = weight.float().sum(0)
        elif name == "shifted.w":
            weight += 1
        elif name == "kept.w":
            self.hidden[name] = tensor
        elif name == "lent.w":
            weight.data_ptr()
        elif name == "composite.w":
            torch.ops.pulsecast_tests.pack(weight.t())
        elif name == "lazy.w" and self.renews:
            self.lazy_w.copy = None
        elif name == "behind its back.w" and weight.is_cpu:
            weight.view(torch.int16).numpy()[:] ^= 1
        elif name == "behind its back.w":
            weight.neg_()

    def all(self):
        self()
        extras = (
            [self.hidden["cached.w"], self.hidden["kept.w"], self.lazy_w.copy]
            if self.converts
            else []
        )
        return [
            t.cpu().view(torch.uint8).numpy().tobytes()
            for t in (*self.state_dict().values(), *extras)
        ]


def live(engine):
    ways = {"load": engine.load, "run": engine, "share": lambda value: [value]}
    facts = {"config": {}, "is_touched": False, "flaw": None, "start_up_loader": lambda: None}
    return types.SimpleNamespace(model=engine, **ways, **facts)


def some_weights():
    torch.manual_seed(0)
    weights = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    return weights | {"table": torch.arange(200).view(100, 2) << 31}


@pytest.fixture
def swarm(fleet):
    with BlockingPublisher(fleet.root / "origin", listen=LOOPBACK) as publisher:
        with pytest.raises(NodeError, match="runs no `pulsecast node"):
            InPlace(live(Engine(False, "cpu")), str(fleet.root / "node"))
        node = fleet.worker("node", publisher.invite, "--store", "memory")
        node.until(node.takes_readers)
        yield publisher, str(node.state)


@pytest.mark.parametrize(("converts", "wants_all"), [(False, False), (True, False), (True, True)])
def test_changes_in_place_give_what_a_full_load_would(
    swarm, device, converts, wants_all, caplog, monkeypatch
):
    weights, (publisher, state), learned = some_weights(), swarm, []
    real = LearnedPlacement.__init__
    monkeypatch.setattr(
        LearnedPlacement, "__init__", lambda *given: learned.append(1) or real(*given)
    )
    engine, fresh = Engine(converts, device), Engine(converts, device)
    engine.wants_all = wants_all
    in_place = InPlace(live(engine), state)
    for step in range(9):
        for tensor in weights.values():
            tensor += (torch.rand(tensor.shape) < (1 if step == 4 else 0.01)).to(tensor.dtype)
        version = publisher.publish(weights).result()
        if step == 2:  # which it skips
            continue
        if step == 6:
            assert "something else has written" not in caplog.text
            engine.o.weight.data[7, 7] += 1
        if step == 7:
            engine.embed.weight.data = engine.embed.weight.data.clone()
        engine.given, count = [], len(learned)
        assert bool(in_place.apply(hash=version.hash)) == converts
        fresh.load(weights.items())
        assert engine.all() == fresh.all(), step
        assert (len(learned) > count) == (step == 0 or (step in (6, 7) and not wants_all))
        if len(learned) == count:
            by_loader = [name for name in CONVERTED * converts if not name.startswith("packed")]
            assert sorted(engine.given) == sorted(weights if wants_all else by_loader)
    assert ("'lazy_w' does not follow" in caplog.text) == (converts and not wants_all)
    with pytest.raises(NodeError, match="step 8 has replaced step 7"):
        in_place.apply(step=7)
    count = len(learned)
    in_place.apply("someone else's label", hash=version.hash)
    assert len(learned) == count + 1
    del weights["o.w"]
    with pytest.raises(UnfitError, match=r"does not fill the engine's 'o\.weight'"):
        in_place.apply(hash=publisher.publish(weights, new_layout=True).hash)
    in_place.close()


@pytest.mark.parametrize("path", ["0.weight", "1.0.running_mean", "1.0.plain", "1.0", "1"])
def test_a_tensor_is_seen_to_move_whatever_on_its_path_is_replaced(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Sequential(torch.nn.BatchNorm1d(2)))
    model[1][0].plain = torch.ones(2)
    locate = locating.of_paths(model, ["0.weight", "1.0.running_mean", "1.0.plain"])
    before, model[0].bias = locate(), None  # which is on no path
    assert locate() == before
    owner, _, key = path.rpartition(".")
    old = getattr(owner := model.get_submodule(owner), key)
    setattr(owner, key, copy.deepcopy(old))
    assert locate() != before
    delattr(owner, key)
    assert locate() not in (before, locate())


def test_a_copy_that_no_load_renews_fails_the_engine(swarm, device):
    engine = Engine(True, device)
    engine.renews = False
    in_place = InPlace(live(engine), swarm[1])
    with pytest.raises(UnfitError, match="'lazy_w' computes the same whatever is loaded"):
        in_place.apply(hash=swarm[0].publish(some_weights()).hash)
    in_place.close()


def test_an_engine_that_cannot_show_its_outputs_serves_no_version(swarm):
    ways = live(Engine(False, "cpu"))
    ways.run = lambda: 1 / 0
    in_place = InPlace(ways, swarm[1])
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            in_place.apply(hash=swarm[0].publish(some_weights()).hash)
    assert read_status(swarm[1]).served_step is None
    in_place.close()


@given(st.data())
def test_a_region_finds_the_places_that_a_view_has(data):
    shape = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=4))
    whole = torch.arange(int(np.prod(shape)), dtype=torch.int32).view(shape)
    cuts = [
        slice(data.draw(st.integers(0, n - 1)), None, data.draw(st.integers(1, 2))) for n in shape
    ]
    view = whole[tuple(cuts)].permute(data.draw(st.permutations(range(len(shape)))))
    copy = view.contiguous().clone()
    source, target = simplest(Region.of(view, 4), Region.of(copy, 4))
    lanes = whole.view(-1).numpy()
    assert source.is_nested
    assert np.array_equal(source.read(lanes), target.read(copy.view(-1).numpy()))
    layout, live = Layout([TensorSpec("w", "I32", tuple(shape))]), np.zeros(source.volume, "i4")
    slots = Slots(layout, [Slot.of((Part("w", source, 4),), source.volume, 4, Tensor("w", live))])
    every = np.array([0]), np.array([0, len(lanes)]), lanes.view("u4"), lanes, lanes * 0
    given, flips = (slots.tables, every, 1 << 20), np.empty(len(lanes) + 8, np.int64)
    zeros, keys = np.zeros((3, 1), np.int64), checksums.kernels()[1]
    cursor = np.zeros(4, np.int64)
    assert placing.route(*given, np.ones(1, bool), zeros[0], keys, flips, cursor)
    placing.sweep(*given, (0, 1), zeros[1], zeros[2], keys)
    pairs, values = np.divmod(flips[: cursor[0]], 1 << 16)
    assert (2 * pairs - live.ctypes.data).tolist() == [*range(0, live.nbytes, 4)]
    assert values.tolist() == live.tolist() == source.read(lanes).ravel().tolist()
    assert zeros[0] == zeros[2] == checksums.of_lanes(live)
