"""A real SGLang server on loopback, from the environment that this runs in."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

from tests.fleet import free_port, until
from tests.frameworks.vllm.policies import VOCABULARY
from tests.integrations.tiny import tokenizer_of

HERE = Path(__file__).parent
KEY = "made-up-key"
SETTINGS = {
    "SGLANG_USE_CPU_ENGINE": "1",
    "SGLANG_CPU_OMP_THREADS_BIND": "0|0",  # two ranks need one, and only its kernels obey it
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}
WITHOUT_PLUG_IN = {"SGLANG_PLUGINS": "none"}


class SglangServer:
    """It starts on `model`. `faults` are functions of faults.py, and keywords are variables."""

    def __init__(self, model, root, *options, faults=(), **environment):
        self.folder, self.log, port = root / "start", root / "sglang.log", free_port()
        self.url = f"http://127.0.0.1:{port}"
        for part in (model, tokenizer_of(VOCABULARY)):
            part.save_pretrained(self.folder)
        command = [sys.executable, "-m", "sglang.launch_server", "--model-path", self.folder]
        command += ["--device", "cpu", "--attention-backend", "torch_native", "--port", port]
        command += ["--host", "127.0.0.1", "--max-total-tokens", 4096, "--context-length", 1024]
        command += ["--sleep-on-idle", "--skip-server-warmup"]  # whose words have no tokens here
        command += ["--api-key", KEY, "--admin-api-key", KEY]
        self._command = [*map(str, command), *map(str, options)]
        paths = HERE / "stand_ins", HERE.parents[2], _plug_ins(root / "plug-ins", faults)
        self._environment = os.environ | SETTINGS | environment
        self._environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))

    def __enter__(self):
        with self.log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, process_group=0
            )
        try:
            until(self._is_up, 240, self.log.read_text)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def call(self, route, body=None, timeout_s=60):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        request = urllib.request.Request(self.url + route, data, headers)
        return json.load(opener.open(request, timeout=timeout_s))

    def generate(self, tokens, count, timeout_s=60, adapter=None):
        body = {"input_ids": tokens, "return_logprob": True, "logprob_start_len": 0}
        body["sampling_params"] = {"max_new_tokens": count, "temperature": 0, "ignore_eos": True}
        return self.call("/generate", body | {"lora_path": adapter}, timeout_s)["meta_info"]

    def log_probabilities(self, tokens, name="policy"):
        """Of each token but the first. Any other name is an adapter's."""
        answer = self.generate(tokens, 1, adapter=None if name == "policy" else name)
        return [row[0] for row in answer["input_token_logprobs"][1:]]

    def _is_up(self):
        text = self.log.read_text()
        assert self.process.poll() is None, f"SGLang did not start:\n{text[-3000:]}"
        with contextlib.suppress(OSError):
            return "ready to roll" in text and self.call("/model_info")
        return False


def _plug_ins(folder, faults):
    """A folder in which SGLang finds these as entry points."""
    (info := folder / "faults-0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: faults\nVersion: 0\n")
    lines = [f"{name} = {__package__}.faults:{name}\n" for name in faults]
    (info / "entry_points.txt").write_text("".join(["[sglang.srt.plugins]\n", *lines]))
    return folder
