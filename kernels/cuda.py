"""Every call into `torch.cuda`, in one place. tests/cuda runs them on a GPU, or under cudasim.

Each takes the CPU too, where ptxsim or Triton's interpreter stands in for the device.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import Tensor

_NO_GUARD = contextlib.nullcontext()
_FLAGS_A_PAGE = 512
_RELAXED = 2  # cudaStreamCaptureModeRelaxed
_flag_lock = threading.Lock()
_flag_pages: list[Tensor] = []
_unused_flags: dict[bool, list[Tensor]] = {False: [], True: []}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.background: torch.cuda.Stream | None = None  # inside `Background.working`
        self.uploads: collections.deque[torch.cuda.Event] = collections.deque()


_thread = _Thread()


def available() -> bool:
    return torch.cuda.is_available()


def current_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def generators() -> tuple[torch.Generator, ...]:
    """The GPUs' default generators; none until CUDA has started."""
    return tuple(torch.cuda.default_generators)


def guard(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` current: Triton launches there, wherever the tensors are."""
    return _NO_GUARD if is_current(device.index) else torch.cuda.device(device)


def is_current(index: int | None) -> bool:
    """Of a GPU that has been used, or with None of the CPU."""
    return index is None or index == torch._C._cuda_getDevice()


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
    """Copy a host tensor into a contiguous one on the current stream, through pinned memory.

    The host waits only where more than two large pieces would be under way, since torch never
    gives pinned memory back. `data` may be changed as soon as this returns.
    """
    if not data.numel():
        return
    if out.is_cuda and _is_capturing(torch.cuda.current_stream(out.device)):
        raise RuntimeError(
            "This call sets something up on the GPU, which a CUDA graph cannot capture. Make it "
            "once before the capture, as a warm-up."
        )
    if data.is_contiguous():
        out, data = out.view(-1), data.view(-1)
    rows, sent = max(piece_bytes // data[:1].nbytes, 1), _thread.uploads
    for target, source in zip(out.split(rows), data.split(rows), strict=True):
        large = out.is_cuda and source.nbytes > piece_bytes // 32
        if large and len(sent) > 1:
            sent.popleft().synchronize()
        target.copy_(_pinned(source, out.is_cuda), non_blocking=True)
        if large:
            sent.append(torch.cuda.current_stream(out.device).record_event())


def _pinned(data: Tensor, pins: bool) -> Tensor:
    return torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=pins).copy_(data)


def uploaded(data: Tensor, device: torch.device) -> Tensor:
    """`data.to(device)`, with no wait for the device."""
    if device.type != "cuda" or not data.is_cpu:
        return data.to(device)
    out = torch.empty(data.shape, dtype=data.dtype, device=device)
    upload(out, data)
    return out


def new_flag(device: torch.device) -> Tensor:
    """Return an int64 zero on the host that kernels on `device` can write, at the same address.

    Its 8 bytes are never reused, since a kernel may still write them after its store is gone.
    """
    with _flag_lock, torch.inference_mode(False):
        unused = _unused_flags[device.type == "cuda"]
        if not unused:
            _flag_pages.append(staging(_FLAGS_A_PAGE, device).zero_())
            unused.extend(_flag_pages[-1].unbind())
        return unused.pop()


def keep_for_stream(tensor: Tensor) -> None:
    """Keep a tensor's memory from being reused before the current stream has read it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


class Fence:
    """Lets any stream use tensors that the current one has been told to fill."""

    def __init__(self, device: torch.device, tensors: Iterable[Tensor | None]) -> None:
        self._index = device.index if device.type == "cuda" else None
        if self._index is not None:
            stream = torch.cuda.current_stream(device)
            self._event = None if _is_capturing(stream) else stream.record_event()
            self._joined = {stream.cuda_stream}
            # A `Background` orders the reuse of its memory itself, and sooner than torch would.
            own = _thread.background is not None and stream == _thread.background
            self._tensors = [] if own else [t for t in tensors if t is not None]

    def join(self, brief: bool = False) -> None:
        """Order the current stream after the fence, and the tensors' reuse after that stream.

        The host does not wait. Nor does a capture, which cannot: `torch.cuda.graph` has waited.
        `brief` says that the tensors would be gone before a replay.
        """
        index = self._index
        # The public current_stream() builds an object, at ten times the cost.
        if index is None or torch._C._cuda_getCurrentRawStream(index) in self._joined:
            return
        stream = torch.cuda.current_stream(index)
        if _is_capturing(stream):
            if brief:
                raise RuntimeError(
                    "A CUDA graph would replay this same batch for ever. Take batches outside the "
                    "capture, or capture store.collate(indices, out=batch)."
                )
            return
        if self._event is not None:
            stream.wait_event(self._event)
        for tensor in self._tensors:
            keep_for_stream(tensor)
        self._joined.add(stream.cuda_stream)


class Background:
    """Lets another thread fill tensors on the caller's GPU, beside the caller's own kernels.

    A `Fence` says when they are ready.
    """

    def __init__(self, device: torch.device | None) -> None:
        """Call this on the caller's thread: a new one would find GPU 0 current."""
        if device is None or device.type != "cuda":
            device = current_device() if torch.cuda.is_initialized() else None
        self._stream = None if device is None else _side_stream(device)
        self._readers: dict[int, torch.cuda.Stream] = {}
        self.catch_up()  # a load may read what the caller has just written

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """On the other thread, which it leaves set up for this GPU."""
        if self._stream is None:
            yield
            return
        torch.cuda.set_device(self._stream.device)  # not restored: that would start up GPU 0
        _ignore_captures()
        _thread.background = self._stream
        with torch.cuda.stream(self._stream):
            yield

    def note_reader(self) -> None:
        """On the caller's thread, whose current stream reads what we made."""
        if self._stream is not None:
            index = self._stream.device_index
            if (handle := torch._C._cuda_getCurrentRawStream(index)) not in self._readers:
                self._readers[handle] = torch.cuda.current_stream(index)

    def catch_up(self) -> None:
        """On the caller's thread, also before it frees what we made: that memory returns to us."""
        if self._stream is not None:
            self.note_reader()
            for reader in self._readers.values():
                if not _is_capturing(reader):
                    self._stream.wait_stream(reader)


@functools.cache  # one for each GPU, since freed memory is reused only on its own stream
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch hands out the same 32 streams of each priority again and again. One of the usual
    # priority might be the very stream that the caller captures on.
    return torch.cuda.Stream(device, priority=-1)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with guard(stream.device), torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def _ignore_captures() -> None:
    """Keep this thread's allocations and waits from breaking a capture on another thread."""
    name = f"{'hip' if torch.version.hip else 'cuda'}ThreadExchangeStreamCaptureMode"
    # torch does not wrap it. On Linux, a library's handle also finds what its dependencies export.
    if (exchange := getattr(ctypes.CDLL(torch._C.__file__), name, None)) is not None:
        exchange(ctypes.byref(ctypes.c_int(_RELAXED)))
