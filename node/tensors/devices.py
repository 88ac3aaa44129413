"""Moving bytes to and from an accelerator without waiting behind the caller's work on it.

torch gives the CPU streams too, which do nothing, so all of this also runs on CPU tensors.
"""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pulsecast.codec.model.layout import BLOCK_BYTES

STREAMED = ("cuda", "xpu")  # kinds of device that copy on their own, from and to pinned memory

Result = TypeVar("Result")

_per_thread = threading.local()


def current_stream(device: Any) -> Any:
    """This thread's stream on the device, or None for a kind of device that has no streams."""
    library = _library(device)
    return library.current_stream(device) if hasattr(library, "current_stream") else None


@contextlib.contextmanager
def side_stream(device: Any, after: Any = None) -> Iterator[None]:
    """Work on a stream of this thread's own, once all that is queued on `after` is done.

    That work has finished when the block ends.
    """
    library, streams = _library(device), vars(_per_thread).setdefault("streams", {})
    if not hasattr(library, "stream"):
        yield
        return
    if device not in streams:
        if threading.current_thread().name.startswith("pulsecast"):
            library.set_device(device)  # or leaving the stream would open a context on device 0
        streams[device] = library.Stream() if device.type == "cpu" else library.Stream(device)
    if after is not None:
        streams[device].wait_stream(after)
    with library.stream(streams[device]):
        yield
    if device.type != "cpu":
        streams[device].synchronize()


def on_this_stream(work: Callable[[], Result]) -> Callable[[], Result]:
    """`work` for another thread, in this one's grad mode and after what it has queued."""
    if (torch := sys.modules.get("torch")) is None:
        return work
    is_inference, has_grad = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    libraries = (getattr(torch, kind, None) for kind in STREAMED)
    streams = [
        (each, each.current_stream()) for each in libraries if each and each.is_initialized()
    ]

    def run() -> Result:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(is_inference))
            stack.enter_context(torch.set_grad_enabled(has_grad))
            for library, stream in streams:
                library.set_device(stream.device)
                stack.enter_context(library.stream(stream))
            return work()

    return run


def upload(tensor: Any, device: Any, is_awaited: bool = False) -> Any:
    """On the current stream. One that is there already is left as it is."""
    return tensor.to(device, non_blocking=not is_awaited)


def buffer_for(device: Any) -> Any:
    """This thread's host buffer of one block, pinned if copies from the device gain by that."""
    torch, buffers = sys.modules["torch"], vars(_per_thread).setdefault("buffers", {})
    pin = device.type in STREAMED
    if pin not in buffers:
        with torch.inference_mode(False):
            buffers[pin] = torch.empty(BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pin)
    return buffers[pin]


def _library(device: Any) -> Any:
    return getattr(sys.modules["torch"], device.type, None)
