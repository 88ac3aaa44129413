"""Reading a version while the trainer goes on, with its optimizer's next step held until then."""

import contextlib
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from pulsecast.node.errors import NodeError
from pulsecast.node.publish.pipeline import Publication
from pulsecast.node.tensors import modules
from pulsecast.node.tensors.read.freezing import Frozen


class BackgroundReader:
    """Reads one version at a time. Without an optimizer it has nothing to do."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizers = [] if optimizer is None else [*torch_optimizers(optimizer)]
        self._hooks: list[Any] = []
        self._thread = ThreadPoolExecutor(1, "pulsecast-read")
        self._reading: Future[None] | None = None
        self._failure: Exception | None = None
        self._has_begun = False
        self._last_step: int | None = None

    def may_read(self, step: int | None) -> bool:
        """Ask for every version. Workers must hear at once of one that may take the run back."""
        goes_on = step is None or (self._last_step is not None and step > self._last_step)
        may_read, self._has_begun, self._last_step = self._has_begun and goes_on, True, step
        return may_read and bool(self._optimizers)

    def start(self, frozen: Frozen[Any] | None, read: Callable[[], Publication]) -> Publication:
        """A stand-in for the publication that `read` gives. Without `frozen`, it reads now."""
        self._hooks = self._hooks or [
            each.register_step_pre_hook(lambda *_: self.wait()) for each in self._optimizers
        ]
        publication, work = Publication(), [read]

        def run() -> None:
            try:
                with frozen.reading() if frozen else contextlib.nullcontext():
                    publication.follow(work.pop()())  # so nothing keeps the tensors after it
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                publication.fail(error)
                self._failure = error

        if frozen:
            self._reading = self._thread.submit(run)
        else:
            run()
        return publication

    def wait(self) -> None:
        if self._reading:
            self._reading.result()

    def failure(self) -> Exception | None:
        """Wait, and return once whatever the reading failed with."""
        self.wait()
        failure, self._failure = self._failure, None
        return failure

    def settle(self) -> None:
        if failure := self.failure():
            raise failure

    def close(self) -> None:
        """It does not wait, and later versions are read at once."""
        self._thread.shutdown(wait=False)
        for hook in self._hooks:
            hook.remove()
        self._optimizers, self._hooks = [], []


def torch_optimizers(optimizer: Any) -> Iterator[Any]:
    """Those inside a list, or the wrappers of Accelerate, DeepSpeed and Megatron."""
    inner = optimizer if isinstance(optimizer, list | tuple) else None
    if inner := inner or getattr(optimizer, "chained_optimizers", None):
        for each in inner:
            yield from torch_optimizers(each)
    elif getattr(optimizer, "optimizer", None) is not None:
        yield from torch_optimizers(optimizer.optimizer)
    elif modules.is_instance(optimizer, "torch.optim", "Optimizer"):
        yield optimizer
    elif not getattr(optimizer, "is_stub_optimizer", False):  # Megatron's, for frozen weights
        raise NodeError(f"optimizer must be torch's, or wrap one, not a {type(optimizer).__name__}")
