"""Timing, memory and the printing of results, shared by the benchmarks."""

import os
import platform
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from pulsecast.cli.render.tables import table


class Contestant(NamedTuple):
    work: Callable[[], object]
    prepare: Callable[[], object] = list  # not timed


def race(field: dict[str, Contestant], rounds: int = 7) -> dict[str, float]:
    """Each one's best time. They take turns, so that a noisy spell affects them all alike."""
    best = dict.fromkeys(field, float("inf"))
    for _ in range(rounds):
        for name, (work, prepare) in field.items():
            prepare()
            started = time.perf_counter()
            work()
            best[name] = min(best[name], time.perf_counter() - started)
    return best


def anonymous_bytes(pid: int) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def watched(command: Sequence[object]) -> tuple[float, int]:
    """A command's time, and the most anonymous memory that it was seen to hold."""
    started, peak = time.perf_counter(), 0
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    while process.poll() is None:
        peak = max(peak, anonymous_bytes(process.pid))
        time.sleep(0.01)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - started, peak


def show(title: str, rows: Sequence[Sequence[object]]) -> None:
    print(f"\n{title}\n{table([list(map(str, row)) for row in rows])}", flush=True)


def machine() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = named[1] if named else platform.machine()
    return f"{cpu}, {os.cpu_count()} cores, Python {platform.python_version()}"


def cpu_times() -> tuple[float, float]:
    """Seconds since boot that the machine has worked, and that a hypervisor has taken from it."""
    user, nice, system, _, _, hard, soft, stolen = map(
        int, Path("/proc/stat").read_text().split()[1:9]
    )
    tick_s = 1 / os.sysconf("SC_CLK_TCK")
    return (user + nice + system + hard + soft) * tick_s, stolen * tick_s
