"""Hooks for slime's `--custom-megatron-init-path` and `--custom-update-weight-post-write-path`.

slime gives them no options of their own, so they read PULSECAST_DIR, and if they are set
PULSECAST_LISTEN, PULSECAST_QUANTIZE and PULSECAST_WAIT_FOR.
"""

import functools
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist

from pulsecast.node import BlockingPublisher, NodeError, ShardedPublisher

WAIT_S = 1500.0  # less than gloo's half hour, for which the other ranks wait at a barrier
SIDE_FILES = (".json", ".jinja", ".model", ".py", ".tiktoken", ".txt")


def publish_shards(args: Any) -> None:
    """Have slime's disk transport publish each rank's shards, where it would write a checkpoint.

    slime has no hook for that step, so this takes the place of the function that writes.
    """
    from slime.backends.megatron_utils.update_weight import update_weight_from_disk

    workers = _workers(args)
    if args.update_weight_transport != "disk":
        raise NodeError("pulsecast stands for the disk; give slime --update-weight-transport disk")

    def save(args: Any, version_dir: Path, model: Any, **given: Any) -> None:
        publisher = _sharded_publisher(args.hf_checkpoint, bool(given["quantization_config"]))
        version = publisher.publish(list(model), _step_of(version_dir)).result()
        if workers:
            publisher.wait_for(version, workers, timeout=WAIT_S)

    update_weight_from_disk.save_hf_model_to_path = save


def publish(args: Any, version_dir: str, rollout_engines: object) -> None:
    """Publish the checkpoint that slime has just written, with slime's version as its step.

    It returns once PULSECAST_WAIT_FOR workers serve it; slime may then delete the folder.
    """
    workers = _workers(args)
    if dist.get_rank() == 0:
        version = _publisher().publish(version_dir, _step_of(version_dir)).result()
        if workers:
            _publisher().wait_for(version, workers, timeout=WAIT_S)


def _workers(args: Any) -> int:
    if args.update_weight_mode != "full":
        raise NodeError("pulsecast makes its own patches; give slime --update-weight-mode full")
    workers = os.environ.get("PULSECAST_WAIT_FOR", "").strip() or "0"
    if not workers.isdecimal():
        raise NodeError(f"PULSECAST_WAIT_FOR must be a number of workers, not {workers!r}")
    return int(workers)


def _step_of(version_dir: str | Path) -> int:
    return int(Path(version_dir).name.removeprefix("weight_v"))


def _options() -> dict[str, Any]:
    if not (state_dir := os.environ.get("PULSECAST_DIR")):
        raise NodeError("set PULSECAST_DIR to the publisher's state folder, in Ray's runtime env")
    listen, scheme = os.environ.get("PULSECAST_LISTEN", ""), os.environ.get("PULSECAST_QUANTIZE")
    return {"state_dir": state_dir, "listen": listen.split(), "quantize": scheme or None}


@functools.cache
def _publisher() -> BlockingPublisher:
    return BlockingPublisher(**_options()).open()  # until Ray ends the process


@functools.cache
def _sharded_publisher(base: str, is_quantised: bool) -> ShardedPublisher:
    """Like slime's own checkpoints, a version has the base's side files and its quantisation."""
    options, paths = _options(), Path(base).iterdir()
    options["quantize"] = options["quantize"] or (base if is_quantised else None)
    wanted = (path for path in paths if path.suffix in SIDE_FILES and path.name[0] != ".")
    files = {path.name: path.read_bytes() for path in wanted}
    return ShardedPublisher(bridge=base, files=files, timeout=WAIT_S, **options).open()
