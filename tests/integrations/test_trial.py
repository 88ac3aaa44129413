"""The trial of a loader, on layers that keep a copy of one parameter and use the other as it is."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pulsecast.integrations.engines.worker.in_place import prove
from pulsecast.integrations.engines.worker.trial import Trial, UnfitError, together


class Layer(torch.nn.Module):
    def __init__(self, matrix, stale):
        super().__init__()
        self.matrix = matrix
        for name, shape in ((matrix, (64, 64)), ("bias", (64,))):
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape) / 10, False))
        self.used = {n: p.clone() if n == stale else p for n, p in self.named_parameters()}

    def compute(self, x):
        return torch.nn.functional.linear(x, self.used[self.matrix], self.used["bias"])

    def forward(self, x):
        return self.compute(x)


class Block(torch.nn.Module):
    """It shows the layer to an activation first, and does not call experts as a module."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.activation = layer, Activation()

    def forward(self, x):
        x = self.activation(x, self.layer)
        return self.layer.compute(x) if self.layer.matrix == "w13_weight" else self.layer(x)


class Activation(torch.nn.Module):
    def forward(self, x, _):
        return x.relu()


def engine_of(matrix="weight", stale=None, share=lambda value: [value]):
    torch.manual_seed(0)
    model = Block(Layer(matrix, stale))
    weights = {name: weight.clone() for name, weight in model.named_parameters()}
    ways = {"load": lambda pairs: model.load_state_dict(dict(pairs)), "share": share}
    ways |= {"run": lambda: model(torch.ones(4, 64)), "start_up_loader": lambda: None}

    def variants(alter=lambda _, tensor: tensor):
        return ((name, alter(name, tensor)) for name, tensor in weights.items())

    return types.SimpleNamespace(model=model, flaw=None, **ways), variants


@pytest.mark.parametrize(
    ("matrix", "stale"),
    [(name, name) for name in ("weight", "weight_packed", "w13_weight")] + [("weight", "bias")],
)
def test_a_live_parameter_does_not_hide_a_stale_one(matrix, stale):
    engine, tensors = engine_of(matrix)
    assert "layer" not in Trial(engine).test_loader(tensors)
    engine, tensors = engine_of(matrix, stale)
    with pytest.raises(UnfitError, match="'layer' computes the same whatever is loaded"):
        Trial(engine).test_loader(tensors)


def test_a_pass_that_runs_out_of_memory_is_no_excuse():
    engine, tensors = engine_of()

    def run():
        raise torch.OutOfMemoryError

    engine.run = run
    with pytest.raises(torch.OutOfMemoryError):
        Trial(engine).test_loader(tensors)


def test_an_engine_that_could_not_reload_its_start_is_not_trusted_later():
    engine, _ = engine_of()
    engine.start_up_loader = lambda: lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        Trial(engine)
    engine.start_up_loader = lambda: None
    with pytest.raises(UnfitError, match="restart it"):
        Trial(engine)


def test_a_rank_that_fails_leaves_no_other_waiting():
    barrier, values = threading.Barrier(2, timeout=20), [None, None]

    def attempt(rank):
        def share(value):
            values[rank] = value
            barrier.wait()
            found = list(values)
            barrier.wait()
            return found

        def write(_):
            if rank:
                raise OSError("the node has stopped")

        engine, tensors = engine_of(share=share)
        known = types.SimpleNamespace(
            leave_to_the_loader=lambda *_: None, stand_ins=tensors, rehearse=write
        )
        with pytest.raises((OSError, RuntimeError), match="the node has stopped"), together(engine):
            prove(engine, Trial(engine), known)

    with ThreadPoolExecutor(2) as pool:
        assert len(list(pool.map(attempt, range(2)))) == 2
