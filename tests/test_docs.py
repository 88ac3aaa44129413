"""The manual's snippets run, its links lead somewhere, and it lists the public names."""

import importlib
import itertools
import re
import shlex
import shutil
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pulsecast.cli.main import pulsecast
from pulsecast.node.runtime import endpoint
from pulsecast.sim import load_scenario, simulate
from tests.fleet import LOOPBACK, Process, until
from tests.models import files_of

ROOT = Path(__file__).parent.parent
README, WALKTHROUGH = ROOT / "README.md", ROOT / "docs/walkthrough.md"  # the second needs vLLM
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language, pages=PAGES):
    return [s for p in pages for s in re.findall(f"```{language}\n(.*?)```", p.read_text(), re.S)]


def test_the_readmes_two_programs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(endpoint, "default_listen", lambda: [LOOPBACK])
    trainers, workers = snippets("python", [README])
    model, served, calls = torch.nn.Linear(4, 4), [], itertools.count()

    def train_one_step(_):
        if (step := next(calls)) == 0:
            Path("invite").write_text(Path("state/invite").read_text())
            given = {"model": torch.nn.Linear(4, 4).bfloat16(), "generate_rollouts": generate}
            pool.submit(exec, workers, given)
        until(lambda: len(served) == step)
        torch.nn.init.constant_(model.bias, step)

    def generate(worker_model):
        served.append(worker_model.bias.tolist())
        assert len(served) < 3, "which ends the worker's loop"

    with ThreadPoolExecutor(1) as pool:
        exec(trainers, {"model": model, "steps": 4, "train_one_step": train_one_step})
    assert served == [[step] * 4 for step in range(3)]


def test_the_readmes_two_commands(fleet, monkeypatch):
    """Each runs in a folder of its own, and listens on loopback alone."""
    monkeypatch.setenv("PULSECAST_LISTEN", LOOPBACK)
    checkpoint, started = fleet.train(1), []
    for name, line in zip("ab", snippets("sh", [README])[1].splitlines(), strict=True):
        (folder := fleet.root / name).mkdir()
        monkeypatch.chdir(folder)
        if started:
            Path("invite").write_text(started[0].invite)
        else:
            shutil.copytree(fleet.run_dir, "runs/grpo")
        _, *args = shlex.split(line.replace("/ip4/0.0.0.0/tcp/4100", LOOPBACK), comments=True)
        started.append(Process(folder / "state", args))
        fleet.processes.append(started[-1])
    started[1].reaches(1)
    assert files_of(started[1].state / "current") == files_of(checkpoint)


@pytest.mark.parametrize(
    "code", snippets("python", sorted({*PAGES} - {README, WALKTHROUGH})), ids=lambda code: code[:40]
)
def test_python_snippets(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(endpoint, "default_listen", lambda: [LOOPBACK])
    trainer_model, worker_model = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).bfloat16()
    trainer = types.SimpleNamespace(add_callback=lambda _: None)
    exec(code, {"trainer_model": trainer_model, "worker_model": worker_model, "trainer": trainer})
    assert "apply_to(worker" not in code or torch.equal(
        worker_model.bias, trainer_model.bias.bfloat16()
    )


def test_scenario_snippets(tmp_path):
    (text,) = snippets("toml")
    (tmp_path / "s.toml").write_text(text)
    assert simulate(load_scenario(tmp_path / "s.toml")).workers == 20


def test_commands_use_options_that_exist():
    for name, rest in re.findall(r"pulsecast ([a-z]+)([^\n&|)#]*)", "".join(snippets("sh"))):
        known = {flag for p in pulsecast.commands[name].params for flag in p.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known


def test_links_and_the_reference():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / (name or page)
            assert target.exists(), (page, name)
            headings = re.findall("(?m)^#+ (.*)", target.read_text().lower()) if anchor else [""]
            assert anchor in [heading.replace(" ", "-") for heading in headings], (page, anchor)
    reference = (ROOT / "docs/reference.md").read_text()
    modules = [importlib.import_module(f"pulsecast.{name}") for name in ("codec", "node", "sim")]
    for name in [*pulsecast.commands, *(name for module in modules for name in module.__all__)]:
        assert f"`{name}" in reference
