"""A callback for transformers' `Trainer`, and so for TRL's trainers."""

from typing import Any

from transformers import TrainerCallback

from pulsecast.integrations.trainers.model_publisher import ModelPublisher
from pulsecast.node import BlockingPublisher, NodeError
from pulsecast.node.options import PathLike


class PulsecastCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training begins, after each `every` optimizer steps, and at the end.

    With `wait_for`, each step is held until that many workers serve it. Other keywords go to
    `Publisher`. Add it on every rank: under FSDP2 and ZeRO-3 they share the work. Where it is
    safe, the weights are read during the next step; `optimizer=None` turns that off.
    """

    def __init__(
        self,
        state_dir: PathLike,
        every: int = 1,
        wait_for: int | None = None,
        timeout: float | None = None,
        dtype: object = "bfloat16",
        **options: Any,
    ) -> None:
        if every < 1:
            raise NodeError(f"every must be at least 1, not {every}")
        self.publisher: BlockingPublisher | None = (
            None  # on the first rank, so no call is a collective
        )
        self._part: ModelPublisher | None = None
        self._state_dir, self._options = state_dir, options | {"dtype": dtype}
        self._every, self._wait_for, self._timeout_s = every, wait_for, timeout
        self._published_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._part is None:
            options: dict[str, Any] = {"tokenizer": given.get("processing_class")}
            if not self._wait_for and _writes_only_in_steps(given.get("optimizer"), args):
                options["optimizer"] = given["optimizer"]
            options |= self._options
            model, is_first = given["model"], state.is_world_process_zero
            self._part = ModelPublisher(self._state_dir, model, args, is_first, options)
            self.publisher = self._part.node if is_first else None
        self._publish(given["model"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(given["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        is_lost = self._part is not None and not self._part.has_read_last()
        if is_lost or self._published_step != state.global_step or args.load_best_model_at_end:
            self._publish(given["model"], state.global_step)
        part, self._part, self.publisher = self._part, None, None
        if part:
            part.close()

    def _publish(self, model: Any, step: int) -> None:
        assert self._part
        self._published_step = step
        self._part.publish(model, step, self._wait_for, self._timeout_s)


def _writes_only_in_steps(optimizer: Any, args: Any) -> bool:
    """Other libraries' optimizers may update in the backward pass, or swap weights to evaluate."""
    inner = getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it
    is_torchs = type(inner).__module__.startswith("torch.optim")
    return is_torchs and not args.load_best_model_at_end and not args.deepspeed
