"""The manual's snippets run, its links lead somewhere, and it lists the public names."""

import importlib
import re
import types
from pathlib import Path

import pytest
import torch

from pulsecast.cli.main import pulsecast
from pulsecast.node.runtime import endpoint
from pulsecast.sim import load_scenario, simulate
from tests.fleet import LOOPBACK

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(language, pages=PAGES):
    return [s for p in pages for s in re.findall(f"```{language}\n(.*?)```", p.read_text(), re.S)]


@pytest.mark.parametrize("code", snippets("python"), ids=lambda code: code[:40])
def test_python_snippets(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(endpoint, "default_listen", lambda: [LOOPBACK])
    trainer_model, worker_model = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).bfloat16()
    trainer = types.SimpleNamespace(add_callback=lambda _: None)
    exec(code, {"trainer_model": trainer_model, "worker_model": worker_model, "trainer": trainer})
    assert "apply_to" not in code or torch.equal(worker_model.bias, trainer_model.bias.bfloat16())


def test_scenario_snippets(tmp_path):
    (text,) = snippets("toml")
    (tmp_path / "s.toml").write_text(text)
    assert simulate(load_scenario(tmp_path / "s.toml")).workers == 20


def test_commands_use_options_that_exist():
    for name, rest in re.findall(r"pulsecast ([a-z]+)([^\n&|)#]*)", "".join(snippets("sh"))):
        known = {flag for p in pulsecast.commands[name].params for flag in p.opts}
        assert set(re.findall(r"--[a-z-]+", rest)) <= known


def test_links_and_the_reference():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
    reference = (ROOT / "docs/reference.md").read_text()
    modules = [importlib.import_module(f"pulsecast.{name}") for name in ("codec", "node", "sim")]
    for name in [*pulsecast.commands, *(name for module in modules for name in module.__all__)]:
        assert f"`{name}" in reference
