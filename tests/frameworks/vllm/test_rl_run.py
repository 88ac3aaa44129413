"""A real model is trained on two FSDP2 ranks, on rollouts that stock vLLM samples."""

import os
import re
import subprocess
import sys
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.vllm_server import VllmServer
from tests.fleet import free_port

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
