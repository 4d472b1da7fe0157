"""Every call into `torch.cuda`, in one place: only a real GPU can test them.

Each takes the CPU too, where a simulator or Triton's interpreter stands in for the device.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

_NO_GUARD = contextlib.nullcontext()
_FLAGS_A_PAGE = 512
_flag_lock = threading.Lock()
_flag_pages: list[Tensor] = []
_unused_flags: dict[bool, list[Tensor]] = {False: [], True: []}


def available() -> bool:
    return torch.cuda.is_available()


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def generators() -> tuple[torch.Generator, ...]:
    """The GPUs' default generators; none until CUDA has started."""
    return tuple(torch.cuda.default_generators)


def guard(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current: Triton launches there, wherever the tensors are."""
    return _NO_GUARD if is_current(device) else torch.cuda.device(device)


def is_current(device: torch.device) -> bool:
    return device.type != "cuda" or device.index == torch.cuda.current_device()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch's allocator holds unused."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def pin(tensor: Tensor) -> Tensor:
    return tensor.pin_memory()


def staging(count: int, device: torch.device) -> Tensor:
    """Return int64 `[count]` on the host, from which a copy to `device` does not wait."""
    return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")


def upload(out: Tensor, data: Tensor, piece_bytes: int = 2**25) -> None:
    """Copy a flat host tensor through two pinned buffers: one is filled while the other is sent."""
    size = max(piece_bytes // data.element_size(), 1)
    sent: list[torch.cuda.Event] = []
    stream = torch.cuda.current_stream(out.device) if out.is_cuda else None
    shape = 2, min(size, len(data))
    buffers = torch.empty(shape, dtype=data.dtype, device="cpu", pin_memory=out.is_cuda)
    for i, (target, source) in enumerate(zip(out.split(size), data.split(size), strict=True)):
        if len(sent) > 1:
            sent.pop(0).synchronize()
        target.copy_(buffers[i % 2, : len(source)].copy_(source), non_blocking=True)
        sent += [] if stream is None else [stream.record_event()]
    for event in sent:
        event.synchronize()


class Background:
    """Lets another thread fill tensors on the caller's GPU, beside the caller's own kernels."""

    def __init__(self, device: torch.device | None) -> None:
        """Call this on the caller's thread: a new one would find GPU 0 current."""
        if device is None or device.type != "cuda":
            device = current_device() if torch.cuda.is_initialized() else None
        self._stream = None if device is None else _side_stream(device)
        self.catch_up()  # a load may read what the caller has just written

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """On the other thread. After the block, any stream may use what it made."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)  # not restored: that would start up GPU 0
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()

    def catch_up(self) -> None:
        """On the caller's thread, also before it frees what we made: that memory returns to us."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))


@functools.cache  # one for each GPU, since freed memory is reused only on its own stream
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def new_flag(device: torch.device) -> Tensor:
    """Return an int64 zero on the host that kernels on `device` can write.

    Its 8 bytes are never reused, since a kernel may still write them after its store is gone.
    """
    with _flag_lock, torch.inference_mode(False):
        unused = _unused_flags[device.type == "cuda"]
        if not unused:
            _flag_pages.append(staging(_FLAGS_A_PAGE, device).zero_())
            unused.extend(_flag_pages[-1].unbind())
        return unused.pop()


class Fence:
    """Lets any stream use tensors that the current one has just been told to fill."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._device = tensors[0].device
        self._event = None
        if self._device.type == "cuda":
            stream = torch.cuda.current_stream(self._device)
            self._event, self._joined = stream.record_event(), {stream.cuda_stream}

    def join(self) -> None:
        """Order the current stream after the fence. The host does not wait."""
        if self._event is None:
            return
        # The public current_stream() builds an object, at ten times the cost.
        if torch._C._cuda_getCurrentRawStream(self._device.index) not in self._joined:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(self._event)
            for tensor in self._tensors:
                tensor.record_stream(stream)
            self._joined.add(stream.cuda_stream)
