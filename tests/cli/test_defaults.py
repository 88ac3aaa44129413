"""What default settings do with private weights, odd names, and errors that cross processes."""

import importlib
import os
import pickle
import pkgutil
import stat

import numpy as np
import pytest

from pulsecast.codec import CodecError
from pulsecast.node import (
    BlockingPublisher,
    ClosedError,
    JoinError,
    StragglersError,
    WrongWeightsError,
)
from pulsecast.node.errors import DuplicateError
from pulsecast.protocol.errors import RefusedError
from tests.fleet import LOOPBACK, error_line, published, run
from tests.models import save

WEIGHTS = {"w": np.ones(8, np.float16)}
ODD_NAME = "x\x1b[2J\n12:00:00 published step 999\u202e.weight"


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.parametrize(("made", "expected"), [(None, 0o700), (0o755, 0o700), (0o750, 0o750)])
def test_a_state_folder_shuts_others_out_until_its_owner_says_otherwise(tmp_path, made, expected):
    state = tmp_path / "state"
    if made:
        state.mkdir(made)
    published(state, WEIGHTS)
    assert mode_of(state) == expected
    state.chmod(0o755)
    assert mode_of(published(state, WEIGHTS).parent) == 0o755
    assert mode_of(published(state, WEIGHTS, dir_mode=0o710).parent) == 0o710


def test_a_folder_that_has_other_files_keeps_its_mode_and_hides_the_weights(tmp_path):
    (tmp_path / "notes.txt").touch()
    tmp_path.chmod(0o755)
    published(tmp_path, WEIGHTS)
    assert [mode_of(tmp_path / name) for name in ("", "versions", "patches")] == [
        0o755,
        0o700,
        0o700,
    ]


def test_the_commands_take_a_mode(fleet):
    shared = fleet.worker("shared", (publisher := fleet.publisher()).invite, "--dir-mode", "0755")
    assert shared.invite and (mode_of(publisher.state), mode_of(shared.state)) == (0o700, 0o755)
    assert "such as 750" in error_line(run("node", "--dir", "x", "--dir-mode", "rwx"))


def test_a_tensors_name_stays_text(tmp_path, caplog):
    odd = {ODD_NAME: np.ones(4, np.float16)}
    for step in (1, 2):
        save(WEIGHTS | {ODD_NAME: odd[ODD_NAME] * step}, tmp_path / f"run/step_{step}")
    shown = run("analyze", tmp_path / "run").stdout
    assert "\\x1b[2J\\n12" in shown and all(map(str.isprintable, shown.split("\n")))
    with BlockingPublisher(tmp_path / "state", listen=LOOPBACK) as publisher:
        publisher.publish(WEIGHTS | odd).result()
        with pytest.raises(CodecError) as refusal:
            publisher.publish(WEIGHTS)
        publisher._running().soon(lambda service: service.reporter.error(ODD_NAME, lambda: False))
        assert publisher.status().last_error.isprintable()
    assert str(refusal.value).isprintable()
    assert "999" in caplog.text and all(r.getMessage().isprintable() for r in caplog.records)


def error_classes():
    for package in ("codec", "node", "protocol", "sim"):
        package = importlib.import_module(f"pulsecast.{package}")
        for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            if not any(part in found.name for part in ("__main__", ".p2p", ".triton_")):
                for value in vars(importlib.import_module(found.name)).values():
                    is_error = isinstance(value, type) and issubclass(value, Exception)
                    if is_error and value.__module__ == found.name:
                        yield value


def test_every_error_pickles():
    errors = [ClosedError(), JoinError("secret", "no", lasting=True), DuplicateError("twice")]
    errors += [StragglersError("late", ["gpu-1"]), WrongWeightsError("wrong", ["w"])]
    errors += [RefusedError("secret", "no")]
    for kind in set(error_classes()) - set(map(type, errors)):
        errors.append(kind.__new__(kind))
        errors[-1].args = ("some words",)
    assert len(errors) > 20
    for error in errors:
        copy = pickle.loads(pickle.dumps(error))
        assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
