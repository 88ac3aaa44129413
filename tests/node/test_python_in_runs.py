"""After the first versions, no line of Python runs for each block or tensor."""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file

from pulsecast.codec import CheckpointError, parallel
from pulsecast.node import BlockingPublisher, BlockingSubscriber, attach
from pulsecast.node.tuning import Tuning
from tests.fleet import LOOPBACK, exported

LAYERS = 400  # each has a block of its own, and a small tensor that lies between two on disk
ROOT = Path(__file__).parents[2]
COUNTED = (*(str(ROOT / name) for name in ("codec", "node", "protocol")), *torch.__path__)
ROUTER = str(ROOT / "protocol/core.py")  # which runs more often the longer a version takes
WORKER = {"listen": LOOPBACK, "tuning": Tuning(scrub_rate=1, scrub_s=1e9)}  # so would the scrub


class Lines:
    """Counts on this thread, and on those that start after it is made."""

    def __init__(self):
        self._counts = None
        threading.settrace(self._called)

    @contextmanager
    def none_for_each_layer(self, is_counted=True):
        self._counts = counts = Counter() if is_counted else None
        sys.settrace(self._called)
        try:
            yield
        finally:
            sys.settrace(None)
            self._counts = None
        if is_counted:
            line, count = Counter(dict(counts)).most_common(1)[0]
            assert count < LAYERS, line

    def _called(self, frame, *_):
        file = frame.f_code.co_filename
        is_counted = self._counts is not None and file.startswith(COUNTED) and file != ROUTER
        return self._ran if is_counted else None

    def _ran(self, frame, event, _):
        if event == "line" and (counts := self._counts) is not None:
            counts[frame.f_code.co_filename, frame.f_lineno] += 1
        return self._ran


@pytest.fixture
def lines(monkeypatch):
    """Work is also cut by the count of cores, and a pool's threads may be older than the count."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    parallel._pool.cache_clear()
    yield Lines()
    threading.settrace(None)
    parallel._pool.cache_clear()


def model_of(dtype=torch.bfloat16, width=512):
    return torch.nn.Sequential(*(torch.nn.Linear(width, 256, dtype=dtype) for _ in range(LAYERS)))


def train(model):
    for weight in model.parameters():
        weight.data.view(-1)[:3] += 0.25


def is_equal(state, expected):
    return all(torch.equal(tensor, expected[name]) for name, tensor in state.items())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"codec": "fast"}, {}),
        ({"codec": "small", "store": "disk"}, {"store": "disk"}),
        ({"dtype": "float16", "store": "disk"}, {"only": "*.weight"}),
    ],
    ids=["in memory", "on disk", "cast, to a part"],
)
def test_from_a_trainers_folder_to_a_workers_store(tmp_path, lines, ours, theirs):
    trainer, states = model_of(), (tmp_path / "publisher", tmp_path / "worker")
    with (
        BlockingPublisher(states[0], listen=LOOPBACK, **ours) as publisher,
        BlockingSubscriber(publisher.invite, states[1], **WORKER, **theirs) as worker,
    ):
        for step in range(3):
            train(trainer)
            (folder := tmp_path / f"step_{step}").mkdir()
            (folder / "notes.txt").write_text(f"step {step}")
            save_file(trainer.state_dict(), folder / "model.safetensors")
            with lines.none_for_each_layer(step == 2):
                publisher.publish(folder, step)
                update = worker.wait(step, timeout=60)
                assert len(update.specs) == 2 * LAYERS
                if "store" in ours:
                    exported(states[0], step)
                update.check_folder()
        found = dict(update.tensors(as_torch=True))
    assert is_equal(found, trainer.to(found["0.weight"].dtype).state_dict())


@pytest.mark.parametrize("is_attached", [False, True])
def test_from_a_workers_store_to_a_live_model(tmp_path, lines, is_attached):
    trainer, module, engine, mapping = model_of(), model_of(), model_of(), model_of().state_dict()
    arrays = None

    def load(pairs):
        engine.load_state_dict(dict(pairs), strict=False)

    with (
        BlockingPublisher(tmp_path / "publisher", listen=LOOPBACK) as publisher,
        BlockingSubscriber(publisher.invite, tmp_path, **WORKER, store="memory") as worker,
        attach(tmp_path) as attached,
    ):
        for step in range(3):
            train(trainer)
            publisher.publish(trainer, step)
            with lines.none_for_each_layer(step == 2):
                update = (attached if is_attached else worker).wait(step, timeout=60)
            arrays = arrays or update.weights()
            for model, loader in ((module, None), (mapping, None), (arrays, None), (engine, load)):
                with lines.none_for_each_layer(step == 2):
                    update.apply_to(model, loader=loader)
                    update.verify(model)
    for state in (module.state_dict(), engine.state_dict(), mapping):
        assert is_equal(state, trainer.state_dict())


def test_an_adapters_layers_are_looked_at_only_when_their_settings_change(pair, lines):
    config = {"r": 2, "target_modules": r"\d+", "init_lora_weights": False}
    trainer, live = (
        peft.get_peft_model(model_of(torch.float32, 8), peft.LoraConfig(**config)) for _ in range(2)
    )
    for step in range(3):
        train(trainer)
        update = pair[1].wait(pair[0].publish(trainer).step, timeout=60)
        with lines.none_for_each_layer(step == 2):
            update.apply_to(live)
    live.base_model.model[7].scaling["default"] /= 2
    with pytest.raises(CheckpointError, match=r"rescaled in 'base_model\.model\.7'"):
        update.apply_to(live)


def test_the_count_shows_python_that_does_run_for_each_layer(lines):
    model = model_of(width=1)
    with pytest.raises(AssertionError, match=r"module\.py"), lines.none_for_each_layer():
        model.state_dict()
