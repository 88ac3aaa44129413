"""From `publish` to the live model, beside other ways: python -m benchmarks.end_to_end

A trainer and a worker run as two processes, each pinned to a core, with one thread and state on
tmpfs. They go back and forth between the two steps of the late trace.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

import click

from benchmarks import traces
from benchmarks.measuring import machine, show

ROOT = Path(__file__).parent.parent
IDLE_TICKS = 8  # of 10 ms in 0.3 s; watching memory takes a few
FIRST_TIMED = 3  # the fourth version
WAYS: dict[str, dict[str, Any]] = {
    "pulsecast": {},
    "small": {"publisher": {"codec": "small"}},
    "disk": {"worker": {"store": "disk"}},
    "memory": {"publisher": {"store": "memory"}},
    "skyrl": {"method": "skyrl"},
    "broadcast": {"method": "broadcast"},
}
STAGES = {
    "trainer stands still": ("started", "handed_over"),
    "encoding": ("handed_over", "encoded"),
    "rest of delivery and decoding": ("encoded", "arrived"),
    "into the model": ("arrived", "done"),
    "in all": ("started", "done"),
}


class Agent:
    """One process of `end_to_end_agents`."""

    def __init__(self, stack: ExitStack, given: dict[str, Any]) -> None:
        command = [sys.executable, "-m", "benchmarks.end_to_end_agents", json.dumps(given)]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        self._process = subprocess.Popen(command, **pipes, text=True, cwd=ROOT)
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)

    def tell(self, do: str, number: int, **more: Any) -> "Agent":
        print(
            json.dumps({"do": do, "number": number, **more}), file=self._process.stdin, flush=True
        )
        return self

    def cpu_ticks(self) -> int:
        fields = Path(f"/proc/{self._process.pid}/stat").read_text().rpartition(")")[2].split()
        return int(fields[11]) + int(fields[12])

    def answer(self) -> dict[str, Any]:
        for line in self._process.stdout:
            if line.startswith("{"):
                return json.loads(line)
        raise click.ClickException("an agent has stopped; see its error above")


class Pair:
    """A trainer and a worker that sync in one way."""

    def __init__(self, stack: ExitStack, way: str, given: dict[str, Any]) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=given["scratch"]))
        given = {"method": "pulsecast", "publisher": {}, "worker": {}} | given | WAYS[way]
        given |= {"folder": folder}
        cores = sorted(os.sched_getaffinity(0))
        self.trainer = Agent(stack, given | {"role": "trainer", "core": cores[0]})
        given |= self.trainer.answer()
        self.worker = Agent(stack, given | {"role": "worker", "core": cores[-1]})
        self.trainer.answer(), self.worker.answer()
        self.rest()
        self.idle_growth = [
            a.tell("memory", 0).answer()["growth"] for a in (self.trainer, self.worker)
        ]
        self.rounds: list[dict[str, Any]] = []

    def sync(self, number: int) -> None:
        self.trainer.tell("step", number).answer()
        self.worker.tell("sync", number)
        time.sleep(0.1)  # so that it is waiting
        sent, received = self.trainer.tell("sync", number).answer(), self.worker.answer()
        ends = [agent.tell("check", number).answer() for agent in (self.trainer, self.worker)]
        if not ends[1]["is_right"]:
            raise click.ClickException("the worker's weights are not the trainer's")
        self.rest()
        times = received | sent | {"done": received["done"]}
        self.rounds.append(times | {"growth": [end["growth"] for end in ends]})

    def rest(self) -> None:
        """Wait out whatever they do in the background, which must not slow the next pair."""
        before = -IDLE_TICKS - 1
        while (now := self.trainer.cpu_ticks() + self.worker.cpu_ticks()) - before > IDLE_TICKS:
            before = now
            time.sleep(0.3)

    def median(self, start: str, end: str) -> float:
        return median(times[end] - times[start] for times in self.rounds[FIRST_TIMED:])


def _throwaway(stack: ExitStack, ways: tuple[str, ...]) -> Path:
    """A folder with SkyRL, if that is wanted."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    if "skyrl" in ways:
        pip = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "-qq",
            "--no-deps",
            "--ignore-requires-python",
        ]
        subprocess.run([*pip, "--target", folder / "skyrl", "skyrl==0.5.0", "xxhash"], check=True)
    return folder


@click.command(help=__doc__)
@click.option("--traces", "root", type=click.Path(path_type=Path), default="traces")
@click.option("--only", "ways", type=click.Choice(list(WAYS)), multiple=True, default=list(WAYS))
@click.option("--versions", type=click.IntRange(FIRST_TIMED + 1), default=16)
@click.option("--repeats", default=1, help="Copies of the model; 26 make 7 GB.")
@click.option("--memory", is_flag=True, help="Also watch peak memory, which costs some time.")
@click.option("--scratch", default="/dev/shm", help="Where state folders go.")
def main(
    root: Path, ways: tuple[str, ...], versions: int, repeats: int, memory: bool, scratch: str
) -> None:
    files = [str(file.resolve()) for file in traces.recorded(root, "late")]
    size, yardsticks = repeats * Path(files[0]).stat().st_size, []
    with ExitStack() as stack:
        folder = _throwaway(stack, ways)
        given = {"files": files, "repeats": repeats, "watch_memory": memory, "scratch": scratch}
        given |= {"skyrl": str(folder / "skyrl")}
        pairs = {way: Pair(stack, way, given) for way in ways}
        for number in range(versions):  # in turns, so that a noisy spell affects them all alike
            for pair in pairs.values():
                pair.sync(number)
            yardsticks.append(pair.trainer.tell("yardsticks", number, load=not memory).answer())
    hash_s, load_s = (median(y[key] for y in yardsticks) for key in ("hash_s", "load_s"))
    rows = [("", *pairs)]
    for stage, span in STAGES.items():
        times_s = (pair.median(*span) for pair in pairs.values())
        rows.append((stage, *(f"{s * 1000:.0f} ms = {s / hash_s:.2f}" for s in times_s)))
    rows.append(("bytes", *(f"{pair.rounds[-1]['bytes']:,}" for pair in pairs.values())))
    for side, name in enumerate(("trainer", "worker") if memory else ()):
        growths = (pair.rounds[-1]["growth"][side] / size for pair in pairs.values())
        rows.append((f"{name}'s growth, in models", *(f"{growth:.2f}" for growth in growths)))
        idle = (pair.idle_growth[side] / size for pair in pairs.values())
        rows.append(("  of that, before any weights", *(f"{growth:.2f}" for growth in idle)))
    facts = f"{size / 1e9:.2f} GB; a BLAKE3 pass takes {hash_s * 1000:.0f} ms"
    facts += f", and load_state_dict {load_s * 1000:.0f} ms" * (not memory)
    show(f"{machine()}\n{facts}. Medians, in ms and in passes:", rows)


if __name__ == "__main__":
    main()
