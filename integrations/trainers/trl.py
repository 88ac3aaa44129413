"""The weight transfer of TRL's `AsyncGRPOTrainer`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from transformers import TrainerCallback

from pulsecast.integrations.trainers.model_publisher import ModelPublisher
from pulsecast.node import NodeError
from pulsecast.node.options import PathLike
from pulsecast.node.tensors import adapters, modules


def use_pulsecast(
    trainer: Any,
    state_dir: PathLike,
    wait_for: int | Collection[str] = 1,
    timeout: float | None = None,
    dtype: object = "bfloat16",
    **options: Any,
) -> None:
    """Make an `AsyncGRPOTrainer` sync through pulsecast. Call it on every rank, before `train`.

    Each sync lasts until `wait_for` workers serve it, so give the number of nodes behind the
    trainer's vLLM address. Other keywords go to `Publisher`.
    """
    if not hasattr(trainer, "_streaming_iter"):
        raise NodeError(f"a {type(trainer).__name__} has no weight transfer; use PulsecastCallback")
    if getattr(trainer, "_lora_sync", False):
        raise NodeError(
            "this trainer hands its adapter to vLLM as a folder; start vLLM without "
            "--enable-lora, so that it sends merged weights"
        )
    merges = adapters.saves_as_adapter(modules.innermost(trainer.model))
    defaults = {"tokenizer": trainer.processing_class, "merge_adapter": merges, "dtype": dtype}
    transfer = _WeightTransfer(trainer, state_dir, wait_for, timeout, defaults | options)
    # Every rank goes through this stream, in which TRL would gather each tensor for the first.
    trainer._streaming_iter = transfer.stream
    trainer.add_callback(transfer)
    if trainer.accelerator.is_main_process:
        trainer.weight_transfer = transfer


class _WeightTransfer(TrainerCallback):  # type: ignore[misc]
    """Has the methods of TRL's `WeightTransferClient`, which only the first rank calls."""

    def __init__(
        self,
        trainer: Any,
        state_dir: PathLike,
        workers: int | Collection[str],
        timeout_s: float | None,
        options: dict[str, Any],
    ) -> None:
        self._trainer, self._state_dir, self._options = trainer, state_dir, options
        self._workers, self._timeout_s = workers, timeout_s
        self._part: ModelPublisher | None = None

    def stream(self) -> Iterator[tuple[str, Any]]:
        trainer = self._trainer
        model, is_first = trainer.model, trainer.accelerator.is_main_process
        if self._part is None:
            self._part = ModelPublisher(
                self._state_dir, model, trainer.args, is_first, self._options
            )
        self._part.publish(model, trainer.state.global_step, self._workers, self._timeout_s)
        yield from ()

    def init_weight_transfer(self) -> None:
        """The publisher opens with the first version, which all ranks take part in."""

    def pause(self) -> None:
        """Engines go on meanwhile, so rollouts must not yet be labelled with the new version."""
        if worker := self._trainer.rollout_worker:
            worker.update_model_version = lambda _: None

    def send_weights(self, iterator: Iterable[tuple[str, Any]]) -> None:
        for _ in iterator:
            pass

    def resume(self) -> None:
        if worker := self._trainer.rollout_worker:
            del worker.update_model_version
            worker.update_model_version(self._trainer.model_version)

    def destroy(self) -> None:
        """After `on_train_end`, unless training has raised."""
        self._close(NodeError("its training has stopped"))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self._close(None)

    def _close(self, error: Exception | None) -> None:
        part, self._part = self._part, None
        if part:
            part.close(error)
