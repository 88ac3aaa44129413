"""Version folders that were handed to a program which may be slow to open them.

`pulsecast wait` prints a path and exits, so it cannot hold a lock for the engine that then starts.
It leaves an empty file of the folder's name in `leases/` instead.
"""

import contextlib
import time
from pathlib import Path

LEASE_S = 3600.0  # vLLM can take tens of minutes to start a large model
MAX_LEASES = 4  # so that a script which waits for every step does not fill the disk


def take(folder: Path) -> None:
    """Keep a version folder from being pruned for a while, unless the disk fills up."""
    leases = folder.parent.parent / "leases"
    leases.mkdir(exist_ok=True)
    (leases / folder.name).touch()


def live(root: Path) -> set[str]:
    """The names of the folders that are leased. Leases that have run out are deleted."""
    taken_at = {}
    for path in root.glob("leases/*"):
        with contextlib.suppress(OSError):
            taken_at[path] = path.stat().st_mtime
    newest = sorted(taken_at, key=taken_at.__getitem__)[-MAX_LEASES:]
    kept = {path for path in newest if abs(time.time() - taken_at[path]) < LEASE_S}
    for path in taken_at.keys() - kept:
        with contextlib.suppress(OSError):
            path.unlink()
    return {path.name for path in kept}
