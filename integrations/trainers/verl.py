"""verl's checkpoint engine `pulsecast`. verl imports this by its entry point."""

import asyncio
import fcntl
import tempfile
from collections.abc import AsyncIterator, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import ray
import torch
from transformers import AutoTokenizer
from transformers.utils import cached_file
from verl.checkpoint_engine.base import CheckpointEngine, CheckpointEngineRegistry
from verl.utils.device import get_device_name, get_torch_device

from pulsecast.codec.model.table import digest
from pulsecast.node import HostNode, NodeError, ShardedPublisher, attach
from pulsecast.node.tensors.read.saving import saved_files

TIMEOUT_S = 1800.0  # as verl gives its own collectives; a first snapshot may take much of it


class _Noticeboard:
    """A Ray actor on which the trainer pins each sync's hash. Steps alone may repeat."""

    def __init__(self) -> None:
        self._changed, self._notice = asyncio.Condition(), (0, "")

    async def pin(self, sync: int, version_hash: str) -> None:
        async with self._changed:
            self._notice = sync, version_hash
            self._changed.notify_all()

    async def read(self, sync: int) -> str:
        """Empty if that sync has failed."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._notice[0] >= sync)
            return self._notice[1]


class _Host:
    """One rollout rank's way to its host's node, which runs in whichever rank has the lock."""

    def __init__(self, invite: str, options: dict[str, Any]) -> None:
        name = f"pulsecast-{digest(invite.encode()).hex()[:16]}"  # which no outsider can guess
        folder = Path(options.get("state_dir") or Path(tempfile.gettempdir(), name)).expanduser()
        store = "disk" if options.get("state_dir") else "memory"
        chosen: dict[str, Any] = {"store": store} | options | {"state_dir": folder}
        self._open = partial(HostNode, invite, **chosen)
        folder.parent.mkdir(parents=True, exist_ok=True)
        self._lock = folder.with_name(f"{folder.name}.lock").open("a")
        self._node: HostNode | None = None
        self.attachment = attach(folder)

    def see_to_the_node(self) -> None:
        """At every sync, since the rank that ran it may have been removed."""
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return
        self._node = self._node or self._open().open()


@CheckpointEngineRegistry.register("pulsecast")
class PulsecastCheckpointEngine(CheckpointEngine):  # type: ignore[misc]
    """A publisher on the actor's ranks, and on each host a node to which its rollout ranks attach.

    `model` is the model's name or folder, whose config and tokenizer go with each version.
    `subscriber` holds `Subscriber`'s keywords for the nodes, and all others go to `Publisher`.
    """

    def __init__(
        self,
        bucket_size: int,
        is_master: bool | None = None,  # which verl gives only to the actor's ranks
        state_dir: str | None = None,
        model: str | None = None,
        trust_remote_code: bool = False,
        timeout: float = TIMEOUT_S,
        subscriber: dict[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not state_dir:
            raise NodeError("set checkpoint_engine.engine_kwargs.pulsecast.state_dir to a folder")
        if options.get("dtype") and not model:
            raise NodeError(
                "with a dtype, set engine_kwargs.pulsecast.model too: its config says which "
                "tensors must stay fp32"
            )
        self._publisher: ShardedPublisher | None = None
        self._host: _Host | None = None
        self._state_dir, self._model, self._options = state_dir, model, options
        self._is_master, self._timeout_s, self._trusts = is_master, timeout, trust_remote_code
        self._subscriber_options = dict(subscriber or {})
        self._board: Any = None
        self._sync = 0

    def prepare(self) -> dict[str, Any]:
        if self._is_master is not None and self._publisher is None:
            options = {
                "files": _files_of(self._model, self._trusts) if self._model else {}
            } | self._options
            self._publisher = ShardedPublisher(
                self._state_dir, timeout=self._timeout_s, **options
            ).open()
        if not (self._is_master and self._publisher):
            return {}
        self._board = self._board or ray.remote(num_cpus=0)(_Noticeboard).remote()
        self._sync += 1
        return {"invite": self._publisher.invite, "board": self._board, "sync": self._sync}

    @classmethod
    def build_topology(
        cls, actor_wg_world_size: int, rollout_world_size: int, metadata: list[dict[str, Any]]
    ) -> tuple[dict[str, list[Any]], dict[str, list[Any]]]:
        master = next(each for each in metadata if each)
        return {}, {key: [value] * rollout_world_size for key, value in master.items()}

    def init_process_group(self, invite: str = "", board: Any = None, sync: int = 0) -> None:
        if invite:
            self._board, self._sync = board, sync
            self._host = self._host or _Host(invite, self._subscriber_options)
            self._host.see_to_the_node()

    def finalize(self) -> None:
        """The nodes stay up, so that the next sync is a patch."""

    async def send_weights(
        self, weights: Iterable[tuple[str, Any]], global_steps: int | None = None
    ) -> dict[str, float]:
        assert self._publisher
        version = None
        try:
            version = self._publisher.publish(_own_share(weights), global_steps).result()
        finally:
            if self._is_master:
                await self._board.pin.remote(self._sync, version.hash if version else "")
        return {"pulsecast/patch_bytes": version.patch_bytes}

    async def receive_weights(
        self, global_steps: int | None = None
    ) -> AsyncIterator[tuple[str, Any]]:
        assert self._host
        wanted = await asyncio.wait_for(self._board.read.remote(self._sync), self._timeout_s)
        if not wanted:
            raise NodeError(f"the actor could not publish step {global_steps}; see its error")
        update = await asyncio.to_thread(
            self._host.attachment.wait, None, self._timeout_s, hash=wanted
        )
        device = get_device_name() if get_torch_device().is_available() else "cpu"
        for name, tensor in update.tensors(as_torch=True):
            yield name, tensor.to(device)  # as its buckets expect
        update.mark_served()


def _own_share(weights: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """verl shows every rank each whole tensor in turn. The least loaded rank keeps it."""
    rank, loads, kept = torch.distributed.get_rank(), [0] * torch.distributed.get_world_size(), {}
    for name, tensor in weights:
        keeper = loads.index(min(loads))
        loads[keeper] += tensor.nbytes
        if keeper == rank:
            kept[name] = tensor.detach().to("cpu", copy=True)
    return kept


def _files_of(model: str, trust_remote_code: bool) -> dict[str, bytes]:
    tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=trust_remote_code)
    return saved_files(tokenizer.save_pretrained) | {
        "config.json": Path(cached_file(model, "config.json")).read_bytes()
    }
