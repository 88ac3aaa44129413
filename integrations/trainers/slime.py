"""A hook for slime's `--custom-update-weight-post-write-path`.

slime gives it no options of its own, so it reads PULSECAST_DIR, and if they are set
PULSECAST_LISTEN and PULSECAST_WAIT_FOR.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pulsecast.node import BlockingPublisher, NodeError

WAIT_S = 1500.0  # less than gloo's half hour, for which the other ranks wait at a barrier


def publish(args: Any, version_dir: str, rollout_engines: object) -> None:
    """Publish the checkpoint that slime has just written, with slime's version as its step.

    It returns once PULSECAST_WAIT_FOR workers serve it; slime may then delete the folder.
    """
    if args.update_weight_mode != "full":
        raise NodeError("pulsecast makes its own patches; give slime --update-weight-mode full")
    workers = os.environ.get("PULSECAST_WAIT_FOR", "").strip() or "0"
    if not workers.isdecimal():
        raise NodeError(f"PULSECAST_WAIT_FOR must be a number of workers, not {workers!r}")
    if dist.get_rank() == 0:
        step = int(Path(version_dir).name.removeprefix("weight_v"))
        version = _publisher().publish(version_dir, step).result()
        if int(workers):
            _publisher().wait_for(version, int(workers), timeout=WAIT_S)


@functools.cache
def _publisher() -> BlockingPublisher:
    if not (state_dir := os.environ.get("PULSECAST_DIR")):
        raise NodeError("set PULSECAST_DIR to the publisher's state folder, in Ray's runtime env")
    listen = os.environ.get("PULSECAST_LISTEN", "").split()
    return BlockingPublisher(state_dir, listen=listen).open()  # until Ray ends the process
