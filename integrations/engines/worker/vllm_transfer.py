"""vLLM's `WeightTransferEngine` named `pulsecast`, for trainers that drive its routes."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer import base

from pulsecast.integrations.engines.worker.in_place import InPlace
from pulsecast.integrations.engines.worker.vllm_model import VllmModel, workers


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):  # type: ignore[misc]
    """Which version, as for `wait`."""

    hash: str | None = None
    step: int | None = None


@dataclass
class InitInfo(base.WeightTransferInitInfo):  # type: ignore[misc]
    """The node's folder; and perhaps the next version, which is then prepared before the pause."""

    state_dir: str
    hash: str | None = None
    step: int | None = None


class TransferEngine(base.WeightTransferEngine):  # type: ignore[misc]
    """Each `update_weights` is one whole version, so starting and finishing have nothing to do."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _in_place: InPlace | None = None

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if self._in_place and self._in_place.state_dir != init_info.state_dir:
            self.shutdown()
        worker = next(each for each in workers if each.weight_transfer_engine is self)
        self._in_place = self._in_place or InPlace(VllmModel.of(worker), init_info.state_dir)
        if init_info.hash is not None or init_info.step is not None:
            self._in_place.prepare(hash=init_info.hash, step=init_info.step)

    def start_weight_update(self) -> None:
        pass

    def receive_weights(self, update_info: UpdateInfo) -> None:
        if self._in_place is None:
            raise ValueError("call /init_weight_transfer_engine first, with the node's state_dir")
        if update_info.hash is None and update_info.step is None:
            raise ValueError("update_info needs the version's hash, or its step")
        self._in_place.apply(hash=update_info.hash, step=update_info.step)

    def finish_weight_update(self) -> None:
        pass

    def shutdown(self) -> None:
        in_place, self._in_place = self._in_place, None
        if in_place:
            in_place.close()
