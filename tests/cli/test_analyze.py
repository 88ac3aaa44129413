import json

import numpy as np
import pytest

from pulsecast.cli import pulse
from pulsecast.codec import diff
from tests.fleet import error_line, run
from tests.models import Trainee, save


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
