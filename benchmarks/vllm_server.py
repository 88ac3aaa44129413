"""A real vLLM server on loopback, from the environment that this runs in."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

SETTINGS = {
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",  # or the first request compiles its sampler for a minute
    "PYTHONPATH": str(Path(__file__).parent.parent),
}


# A GPU build keeps bf16 linear weights as they were loaded, and this makes the CPU build do so.
PLAIN = "--worker-extension-cls", "benchmarks.plain_vllm.Plain"
# `vllm serve`, whose own entry point does not start in the CPU build.
SERVE = """
from vllm.entrypoints.cli import serve
parser, command = serve.FlexibleArgumentParser(), serve.ServeSubcommand()
command.subparser_init(parser.add_subparsers())
command.cmd(parser.parse_args())
"""


class VllmServer:
    """vLLM as it is installed. Keywords are environment variables."""

    def __init__(self, folder: Path, log: Path, *options: object, **environment: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{port}", log
        shared = ["--dtype", "bfloat16", "--max-model-len", 1024, "--enforce-eager"]
        self._shared = [folder, *shared, "--kv-cache-memory-bytes", 200_000_000]
        command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", "--model"]
        command += [*self._shared, "--host", "127.0.0.1", "--port", port]
        self._command = [*map(str, command), "--served-model-name", "policy", *map(str, options)]
        self._environment = os.environ | SETTINGS | environment

    def __enter__(self) -> Self:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=self._environment, stdout=log, stderr=log, process_group=0
            )
        while self.process.poll() is None:
            with contextlib.suppress(OSError):
                self.call("/health")
                return self
            time.sleep(0.5)
        self.__exit__()
        raise RuntimeError(f"vLLM did not start:\n{self.log.read_text()[-3000:]}")

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    @contextlib.contextmanager
    def other_host(self, prefix: Sequence[str], *options: object) -> Iterator[None]:
        """More of its workers, which `prefix` runs as if on another machine."""
        command = [*prefix, sys.executable, "-c", SERVE, "serve"]
        command = [*map(str, (*command, *self._shared, "--headless", *options))]
        with self.log.with_suffix(".other.log").open("ab") as log:
            process = subprocess.Popen(
                command, env=self._environment, stdout=log, stderr=log, process_group=0
            )
        try:
            yield
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def call(self, route: str, body: object = None, timeout_s: float = 300) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + route, data, {"Content-Type": "application/json"}
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        text = opener.open(request, timeout=timeout_s).read()
        return json.loads(text) if text.startswith(b"{") else None

    def ask_workers(self, method: str, **arguments: object) -> list[Any]:
        body = {"method": method, "kwargs": {name: str(value) for name, value in arguments.items()}}
        return self.call("/collective_rpc", body)["results"]

    def log_probabilities(
        self, tokens: list[int], model: str = "policy", timeout_s: float = 300
    ) -> list[float]:
        """Of each token but the first."""
        body = {"model": model, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        found = self.call("/v1/completions", body, timeout_s)["choices"][0]["prompt_logprobs"]
        pairs = zip(found[1:], tokens[1:], strict=True)
        return [each[str(token)]["logprob"] for each, token in pairs]

    def reload(self, folder: Path) -> None:
        """vLLM's own way."""
        self.call("/pause?mode=keep", {})
        self.ask_workers("reload_weights", weights_path=folder)
        self.call("/reset_prefix_cache?reset_running_requests=true", {})
        self.call("/resume", {})
