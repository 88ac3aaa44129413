"""A real model is trained on two FSDP2 ranks, on rollouts that stock vLLM samples."""

import os
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.vllm_server import VllmServer
from tests.fleet import LOOPBACK, free_port, run

EXAMPLE = Path(__file__).parents[3] / "examples/fsdp_vllm.py"
MODEL, STEPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 5


def test_the_log_probabilities_are_the_trainers_at_every_step(tmp_path):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with VllmServer(folder, tmp_path / "vllm.log") as server:
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
        command += ["--master-addr", "127.0.0.1", "--master-port", free_port(), EXAMPLE]
        command += ["--model", folder, "--vllm", server.url, "--steps", STEPS]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=environment)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-3000:]
    gaps = re.findall(r"is ([\d.]+) from the trainer, and ([\d.]+) from the step", done.stdout)
    assert len(gaps) == STEPS - 1
    assert all(float(stale) > 2 * float(gap) for gap, stale in gaps), done.stdout


def test_the_walkthrough(fleet, monkeypatch):
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    page = (EXAMPLE.parents[1] / "docs/walkthrough.md").read_text()
    (program,) = re.findall("```python\n(.*?)```", page, re.S)
    monkeypatch.chdir(fleet.root)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("train.py").write_text(program.replace(MODEL, folder))
    invite = run("init", "--dir", "state", "--listen", LOOPBACK).stdout.strip()
    with VllmServer(folder, fleet.root / "vllm.log") as server:
        fleet.worker("node", invite, "--store", "memory", "--vllm", server.url)
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
        command += ["--master-addr", "127.0.0.1", "--master-port", str(free_port()), "train.py"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        assert server.call("/weight_info")["weight_version"].startswith("3-")
    assert done.stdout.count("['node']") == 8
