"""A callback for transformers' `Trainer`, and so for TRL's trainers."""

from typing import Any

from transformers import TrainerCallback

from pulsecast.node import BlockingPublisher, NodeError, contribute
from pulsecast.node.options import PathLike

__all__ = ["PulsecastCallback"]


class PulsecastCallback(TrainerCallback):  # type: ignore[misc]
    """Publishes the model when training begins, after each `every` optimizer steps, and at the end.

    With `wait_for`, each step is held until that many workers serve it. Other keywords go to
    `Publisher`. Add it on every rank: rank 0 publishes, and under FSDP2 the others contribute.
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
        self.publisher: BlockingPublisher | None = None
        self._state_dir, self._options = state_dir, options | {"dtype": dtype}
        self._every, self._wait_for, self._timeout_s = every, wait_for, timeout
        self._published_step: int | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.is_world_process_zero and self.publisher is None:
            options: dict[str, Any] = {"tokenizer": given.get("processing_class")} | self._options
            self.publisher = BlockingPublisher(self._state_dir, **options).open()
        self._publish(given["model"], state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if state.global_step % self._every == 0:
            self._publish(given["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self._published_step != state.global_step or args.load_best_model_at_end:
            self._publish(given["model"], state.global_step)
        publisher, self.publisher = self.publisher, None
        if publisher:
            publisher.close()

    def _publish(self, model: Any, step: int) -> None:
        self._published_step = step
        if self.publisher is None:
            contribute(model, bool(self._options.get("merge_adapter")))
            return
        version = self.publisher.publish(model, step)
        if self._wait_for:
            self.publisher.wait_for(version, self._wait_for, timeout=self._timeout_s)
