import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pulsecast.cli import analysis, pulse
from pulsecast.cli.analysis import analyse
from pulsecast.codec import diff
from pulsecast.node import BlockingPublisher
from pulsecast.node.tensors.read.quantize.checkpoint import QuantizedCheckpoint
from tests.fleet import LOOPBACK, error_line, run
from tests.models import Trainee, save
from tests.node.publish.quantizing import by_the_library, model_at, saved_tensors


def test_the_figures_are_those_of_the_checkpoints(tmp_path):
    trainee = Trainee()
    steps = [trainee.step() for _ in range(4)]
    for number, weights in enumerate(steps, 8):
        save(weights, tmp_path / f"checkpoint-{number}")
    (tmp_path / "checkpoint-12").mkdir()
    result = run("analyze", tmp_path, "--json", "--step-time", 9, "--plot", tmp_path / "p.svg")
    found = json.loads(result.stdout)

    def share(old, new):
        return np.concatenate(
            [(old[n].view("u2") != new[n].view("u2")).ravel() for n in old]
        ).mean()

    assert [step["step"] for step in found["steps"]] == [9, 10, 11]
    assert found["steps"][0]["changed"] == pytest.approx(share(*steps[:2]))
    assert found["steps"][0]["patch_bytes"] == len(diff(*steps[:2]))
    assert found["gaps"][-1] == {"k": 3, "changed": pytest.approx(share(steps[0], steps[3]))}
    assert [layer["name"] for layer in found["layers"]][1:3] == ["layers.0", "layers.1"]
    assert found["bandwidth_bit_s"]["full"] == 8 * found["model_bytes"]  # one second of waiting
    assert 2 * found["patch_bytes"] < found["pulse_bytes"] < found["model_bytes"] / 20
    assert len(found["skipped"]) == 1
    assert "<svg" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("as_fp32", "rate", "said", "unsaid"),
    [(True, 1e-6, "--dtype bfloat16", "learning rate"), (False, 1e-2, "learning rate", "--dtype")],
)
def test_a_dense_run_is_told_why(tmp_path, as_fp32, rate, said, unsaid):
    trainee = Trainee()
    for step in range(2):
        weights = trainee.step(rate)
        save(trainee.master if as_fp32 else weights, tmp_path / f"step_{step}")
    text = " ".join(run("analyze", tmp_path).stdout.split())
    assert said in text
    assert unsaid not in text
    if as_fp32:
        assert "is sparse" in run("analyze", tmp_path, "--dtype", "bfloat16").stdout


def test_too_few_checkpoints(tmp_path):
    assert "two are needed" in error_line(run("analyze", tmp_path))


def test_the_pulse_yardstick_is_lossless():
    positions = np.flatnonzero(np.random.default_rng(0).random(50_000) < 0.02)
    assert (pulse.positions_of(*pulse.coordinates(positions, 300), 300) == positions).all()


def quantized_steps(run_dir):
    found = analyse(run_dir, 50, None, 1, lambda items, _: iter(items), "W4A16")
    return [replace(step.quantized, quantize_s=0) for step in found.steps]


def test_checkpoints_that_are_open_together_are_quantised_once(tmp_path, monkeypatch):
    for step in range(4):
        model_at(10 * step**2).save_pretrained(tmp_path / f"step_{step}")
    with mock.patch.object(
        QuantizedCheckpoint, "read", autospec=True, side_effect=QuantizedCheckpoint.read
    ) as read:
        steps = quantized_steps(tmp_path)
    assert read.call_count == 4 * len(read.call_args.args[0].layout.blocks)
    assert 0 < steps[0].changed < steps[1].changed < steps[2].changed
    monkeypatch.setattr(analysis, "MAX_OPEN", 3)
    assert quantized_steps(tmp_path) == steps


def test_quantised_figures_are_those_of_the_versions_that_would_be_published(tmp_path):
    models, tensors = [model_at(step) for step in (0, 30)], []
    options = {"quantize": "W4A16", "codec": "small", "listen": LOOPBACK}
    with BlockingPublisher(tmp_path / "state", **options) as publisher:
        for step, model in enumerate(models):
            model.save_pretrained(tmp_path / f"run/step_{step}")
            sent = publisher.publish(model).result().patch_bytes
            tensors.append(by_the_library(saved_tensors(model), "W4A16"))
    old, new = (
        np.concatenate([t.numpy().ravel() for n, t in each.items() if "packed" in n]).view("u1")
        for each in tensors
    )
    changed = np.mean([(old ^ new) & 15 > 0, (old ^ new) >> 4 > 0])
    [found] = quantized_steps(tmp_path / "run")
    assert found.changed == pytest.approx(changed) and 0.01 < changed < 0.1
    assert sum(found.patch_bytes.values()) == pytest.approx(sent, rel=0.01)
    least = 2 * len(old) * (-changed * np.log2(changed / 2) - (1 - changed) * np.log2(1 - changed))
    assert found.entropy_bytes["codes"] == pytest.approx(least / 8, rel=0.03)
    assert found.patch_bytes["codes"] < 1.1 * found.entropy_bytes["codes"]
    assert f"{changed:.3%}" in run("analyze", tmp_path / "run", "--quantize", "W4A16").stdout
