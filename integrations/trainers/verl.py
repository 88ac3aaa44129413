"""verl's checkpoint engine `pulsecast`. verl imports this by its entry point."""

import asyncio
import fcntl
import functools
import inspect
import sys
import tempfile
from collections.abc import AsyncIterator, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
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
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.read.saving import saved_files

TIMEOUT_S = 1800.0  # as verl gives its own collectives; a first snapshot may take much of it
ENGINES = {"fsdp": "FSDPEngine", "megatron": "MegatronEngine"}  # whose shards can be published


class _Ungathered:
    """What an engine's `get_per_tensor_param` gives, which gathers only once it is gone through."""

    def __init__(self, pairs: Iterable[tuple[str, Any]], engine: Any) -> None:
        self._pairs, self.engine = iter(pairs), engine

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self

    def __next__(self) -> tuple[str, Any]:
        return next(self._pairs)


@functools.cache
def _name_the_engine(kind: Any) -> None:
    """verl shows its engine only to a backend of its own, so the tensors are made to name it."""
    gather = kind.get_per_tensor_param

    @functools.wraps(gather)
    def get_per_tensor_param(engine: Any, *arguments: Any, **keywords: Any) -> tuple[Any, Any]:
        pairs, adapter = gather(engine, *arguments, **keywords)
        return _Ungathered(pairs, engine) if _has_plain_shards(engine) else pairs, adapter

    kind.get_per_tensor_param = get_per_tensor_param


def _has_plain_shards(engine: Any) -> bool:
    """Adapters, FSDP1 and verl's own quantisers are left to verl."""
    if engine._qat_enabled:
        return False
    if modules.is_module(model := engine.module):
        is_fsdp2 = any(map(modules.is_sharded, model.parameters()))
        return is_fsdp2 and not hasattr(model, "peft_config")
    if engine.vanilla_bridge or engine.peft_cls is not None:
        return False
    keywords = inspect.signature(engine.bridge.export_hf_weights).parameters
    is_recent = "current_pp_stage_only" in keywords
    return is_recent and getattr(engine.bridge, "export_weight_dtype", None) != "fp8"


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
        if options.get("quantize") and not model:
            raise NodeError(
                "with quantize, set engine_kwargs.pulsecast.model too: its config says which "
                "layers are linear"
            )
        if options.get("dtype") and not model:
            raise NodeError(
                "with a dtype, set engine_kwargs.pulsecast.model too: its config says which "
                "tensors must stay fp32"
            )
        if is_master is not None and options.get("quantize") and find_spec("compressed_tensors"):
            _vet_scheme(options["quantize"])  # without the library, the publisher says so
        self._publisher: ShardedPublisher | None = None
        self._host: _Host | None = None
        self._state_dir, self._model, self._options = state_dir, model, options
        self._is_master, self._timeout_s, self._trusts = is_master, timeout, trust_remote_code
        self._subscriber_options = dict(subscriber or {})
        self._board: Any = None
        self._sync = 0
        for folder, name in ENGINES.items() if is_master is not None else ():
            if module := sys.modules.get(f"verl.workers.engine.{folder}.transformer_impl"):
                _name_the_engine(getattr(module, name))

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
            if isinstance(weights, _Ungathered):
                source = weights.engine.module
                self._publisher.bridge = getattr(weights.engine, "bridge", None)
            else:
                source = _own_share(weights)
            version = self._publisher.publish(source, global_steps).result()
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


def _vet_scheme(wanted: object) -> None:
    """verl quantises again whatever it gives an fp8 server, and our scales then replace its own.

    That changes no code where each block's largest is the largest that fp8 has.
    """
    from pulsecast.node.tensors.read.quantize.schemes import Quantization

    if Quantization(wanted).fields.get("scale_fmt") == "ue8m0":
        raise NodeError(
            "verl would quantise these weights again, which spoils those with ue8m0 scales; give "
            "quantize a quantization_config without scale_fmt"
        )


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
