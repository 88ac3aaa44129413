"""Learning a loader's map. This loader does each kind of thing that vLLM's does."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pulsecast.integrations._in_place import InPlace
from pulsecast.node import BlockingPublisher, NodeError
from pulsecast.node.tensors.regions import Region, simplest
from tests.fleet import LOOPBACK

SHAPES = dict.fromkeys(["q.w", "k.w", "o.w", "flipped.w", "embed.w", "elsewhere.w"], (300, 512))
CONVERTED = ["packed.w", "packed.bias", "cached.w", "shifted.w", "kept.w", "behind its back.w"]
SHAPES |= dict.fromkeys(CONVERTED, (40, 64))


class Engine(torch.nn.Module):
    """The second of two ranks."""

    def __init__(self, converts, device):
        super().__init__()
        self.converts, self.given, self.wants_all = converts, [], False
        shapes = {"qk": (300, 512), "o": (300, 256), "flipped": (512, 300), "embed": (320, 512)}
        shapes |= dict.fromkeys(CONVERTED, (40, 64))
        for name, shape in shapes.items():
            layer = torch.nn.Module()
            layer.w = torch.nn.Parameter(torch.ones(shape, device=device).bfloat16(), False)
            self.add_module(name.replace(".", "_"), layer)
        self.register_buffer("table", torch.zeros(50, dtype=torch.int64, device=device))

    def load(self, tensors):
        fused, self.given = torch.empty_like(self.qk.w), []
        for name, tensor in tensors:
            self.given.append(name)
            if name in ("q.w", "k.w"):  # into a fresh layer, which is then copied over
                fused.narrow(0, 150 * (name == "k.w"), 150).copy_(tensor[150:])
            elif name == "o.w":
                self.o.w.data.copy_(tensor.narrow(1, 256, 256).contiguous())
            elif name == "flipped.w":
                self.flipped.w.copy_(tensor.t())
            elif name == "embed.w":
                self.embed.w[:300].copy_(tensor)
                self.embed.w[300:].fill_(0)
            elif name == "table":
                self.table[:] = tensor[50:]
            elif name in CONVERTED:
                self._convert(name, tensor, getattr(self, name.replace(".", "_")).w)
        if "q.w" in self.given:
            self.qk.w.data.copy_(fused)
        elif self.wants_all:
            raise ValueError("q.w is missing")

    def _convert(self, name, tensor, weight):
        weight.copy_(tensor)
        if not self.converts:
            return
        if name == "packed.w":
            weight.copy_(weight.flip(1))
        elif name == "cached.w":
            self.cache = weight.float().sum(0)
        elif name == "shifted.w":
            weight += 1
        elif name == "kept.w":
            self.kept = tensor
        elif name == "behind its back.w" and weight.is_cpu:
            weight.view(torch.int16).numpy()[:] ^= 1
        elif name == "behind its back.w":
            weight.neg_()

    def all(self):
        extras = [self.cache, self.kept] if self.converts else []
        return [
            t.cpu().view(torch.uint8).numpy().tobytes()
            for t in (*self.state_dict().values(), *extras)
        ]


@pytest.mark.parametrize(("converts", "wants_all"), [(False, False), (True, False), (True, True)])
def test_changes_in_place_give_what_a_full_load_would(fleet, device, converts, wants_all, caplog):
    torch.manual_seed(0)
    weights = {name: torch.randn(shape).bfloat16() for name, shape in SHAPES.items()}
    weights["table"] = torch.arange(100) << 31
    engine, fresh = Engine(converts, device), Engine(converts, device)
    engine.wants_all = wants_all
    with BlockingPublisher(fleet.root / "origin", listen=LOOPBACK) as publisher:
        with pytest.raises(NodeError, match="runs no `pulsecast node"):
            InPlace(engine, engine.load, str(fleet.root / "node"))
        node = fleet.worker("node", publisher.invite, "--store", "memory")
        node.until(node.takes_readers)
        in_place = InPlace(engine, engine.load, str(node.state))
        for step in range(9):
            for tensor in weights.values():
                tensor += (torch.rand(tensor.shape) < (1 if step == 4 else 0.01)).to(tensor.dtype)
            version = publisher.publish(weights).result()
            if step == 2:  # which it skips
                continue
            if step == 6:
                assert "something else has written" not in caplog.text
                engine.o.w.data[7, 7] += 1
            if step == 7:
                engine.embed.w.data = engine.embed.w.data.clone()
            engine.given = []
            assert in_place.apply(hash=version.hash) != converts
            fresh.load(weights.items())
            assert engine.all() == fresh.all(), step
            whole = weights if step in (0, 6, 7) or wants_all else CONVERTED * converts
            assert (step in (6, 7) and wants_all) or sorted(engine.given) == sorted(whole), step
        with pytest.raises(NodeError, match="step 8 has replaced step 7"):
            in_place.apply(step=7)
        engine.given = []
        in_place.apply("someone else's label", hash=version.hash)
        assert sorted(engine.given) == sorted(weights)
        del weights["o.w"]
        assert not in_place.apply(hash=publisher.publish(weights).hash)
        assert "does not fill the engine's o.w" in caplog.text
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
    inside, own = source.locate(lanes.astype(np.int64))
    assert np.array_equal(lanes[inside], source.read(lanes).reshape(-1)[own])
    assert sorted(lanes[inside]) == sorted(view.flatten().tolist())
