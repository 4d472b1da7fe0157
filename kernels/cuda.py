"""Every call into `torch.cuda` but cuda_graphs.py's. tests/cuda runs them on a GPU, or cudasim.

Each takes the CPU too, where ptxsim or Triton's interpreter stands in for the device.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TypeAlias, TypeVar

import torch
from torch import Tensor

from . import runtime, torch_internals

T = TypeVar("T")
Streams: TypeAlias = set[torch.cuda.Stream]
IN_CAPTURE = (
    "A CUDA graph would replay this same batch for ever. Take batches outside the capture, or "
    "capture store.collate(indices, out=batch)."
)
_NO_GUARD = contextlib.nullcontext()
_FLAGS_A_PAGE = 512
_SMALL_BYTES = 2**16  # an upload that is not worth an event
_captured: list[Tensor] = []
_flag_lock = threading.Lock()
_flag_pages: list[Tensor] = []
_unused_flags: dict[bool, list[Tensor]] = {False: [], True: []}
_upload_lock = threading.Lock()
_uploads: collections.deque[tuple[torch.cuda.Event, int]] = collections.deque()  # with their bytes


class _Thread(threading.local):
    background: Background | None = None  # on a thread that it runs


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
    return index is None or index == torch_internals.current_device_index()


def stream_number(device: torch.device) -> int:
    """Tells the device's current stream from its others."""
    return torch_internals.current_raw_stream(device.index) if device.type == "cuda" else 0


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device) -> None:
    """Call this before the torch backend reads a value from the device."""
    if device.type == "cuda" and is_capturing():
        raise RuntimeError(
            'The "torch" backend waits for the GPU, so it cannot be captured in a CUDA graph. That '
            'takes the "triton" backend, which needs torch 2.8 or newer and a C compiler.'
        )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def free_bytes(device: torch.device) -> int:
    """What the driver has left, and what torch's allocator holds unused."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def pin(tensor: Tensor) -> Tensor:
    return tensor.pin_memory()


def waited_for(streams: Streams, device: torch.device) -> bool:
    """Wait for these streams and the current ones, unless one of them is being captured.

    A wait for a whole device would break the capture of any stream, even on another thread.
    """
    devices = {device, *(stream.device for stream in streams)}
    every = streams | set(map(torch.cuda.current_stream, devices))
    if any(map(_is_capturing, every)):
        return False
    for stream in every:
        stream.synchronize()
    return True


def staging(count: int, device: torch.device) -> Tensor:
    """Return int64 `[count]` on the host, from which a copy to `device` does not wait."""
    pins = device.type == "cuda"
    if pins and not torch_internals.PINS_IN_CAPTURE:
        with guard(device):
            captured = torch_internals.is_capturing()
        if captured:  # so every replay reads it, and it is never given back
            with runtime.beside_captures():
                staged = torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=True)
            _captured.append(staged)
            return staged
    return torch.empty(count, dtype=torch.int64, device="cpu", pin_memory=pins)


def refuse_set_up(device: torch.device) -> None:
    if device.type == "cuda" and _is_capturing(torch.cuda.current_stream(device)):
        raise RuntimeError(
            "This call sets something up on the GPU, which a CUDA graph cannot capture. Make it "
            "once before the capture, as a warm-up."
        )


def upload(out: Tensor, data: Tensor, piece_bytes: int = 2**25) -> None:
    """Copy a host tensor into a contiguous one on the current stream, through pinned memory.

    The host waits only where more than two pieces' worth would be under way in the whole process,
    since torch never gives pinned memory back. `data` may be changed as soon as this returns.
    """
    if not data.numel():
        return
    refuse_set_up(out.device)
    if data.is_contiguous():
        out, data = out.view(-1), data.view(-1)
    rows = max(piece_bytes // data[:1].nbytes, 1)
    for target, source in zip(out.split(rows), data.split(rows), strict=True):
        counts = out.is_cuda and source.nbytes > _SMALL_BYTES
        while counts and (oldest := _in_the_way(2 * piece_bytes - source.nbytes)) is not None:
            oldest.synchronize()
        target.copy_(_pinned(source, out.is_cuda), non_blocking=True)
        if counts:
            sent = torch.cuda.current_stream(out.device).record_event()
            with _upload_lock:
                _uploads.append((sent, source.nbytes))


def _in_the_way(most: int) -> torch.cuda.Event | None:
    """The oldest upload, if more than `most` bytes are under way."""
    with _upload_lock:
        while _uploads and _uploads[0][0].query():
            _uploads.popleft()
        over = _uploads and sum(size for _, size in _uploads) > most
        return _uploads.popleft()[0] if over else None


def _pinned(data: Tensor, pins: bool) -> Tensor:
    return torch.empty(data.shape, dtype=data.dtype, device="cpu", pin_memory=pins).copy_(data)


def uploaded(data: Tensor, device: torch.device) -> Tensor:
    """`data.to(device)`, with no wait for the device."""
    if device.type != "cuda" or not data.is_cpu:
        return data.to(device)
    out = torch.empty(data.shape, dtype=data.dtype, device=device)
    upload(out, data)
    return out


def address_on(device: torch.device, tensor: Tensor) -> int:
    """Where the kernels on `device` find a tensor. If that is on the host, it must be pinned."""
    address = tensor.data_ptr()
    if device.type != "cuda" or not tensor.is_cpu:
        return address
    with guard(device):
        return runtime.device_address(address) or address  # which is empty, or torch's own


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


def keep_for_stream(tensor: Tensor) -> None:
    """Keep a tensor's memory from being reused before the current stream has read it."""
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))


def unbroken(batches: Iterator[T], device: torch.device) -> Iterator[T]:
    """Refuse to go on with a pass across the start or the end of a CUDA graph's capture.

    What it has prepared would be gone at a replay, or not be there until one.
    """

    def checked() -> Iterator[T]:
        began = torch.cuda.is_current_stream_capturing()
        for batch in batches:
            yield batch
            if torch_internals.is_capturing() != began:
                raise RuntimeError(IN_CAPTURE)

    return checked() if device.type == "cuda" else batches


class Fence:
    """Lets any stream use tensors that the current one has been told to fill."""

    def __init__(
        self,
        device: torch.device,
        own: Iterable[Tensor | None],
        shared: Sequence[Tensor] = (),
        readers: Sequence[Streams] = (),
    ) -> None:
        """`own` were allocated on the current stream, and `shared` on any.

        Each of `readers` is given every stream that joins.
        """
        self._index = device.index if device.type == "cuda" else None
        if self._index is None:
            return
        stream, background = torch.cuda.current_stream(device), _thread.background
        self._tensors = [*shared, *(tensor for tensor in own if tensor is not None)]
        self._event = None if _is_capturing(stream) else stream.record_event()
        self._joined, self._readers = {stream.cuda_stream}, readers
        for streams in readers:
            streams.add(stream)
        for tensor in shared:
            keep_for_stream(tensor)
        self._kept = background is not None and background.adopts(self, stream)

    def join(self) -> None:
        """Order the current stream after the fence, and the tensors' reuse after that stream.

        The host does not wait. Nor does a capture, which cannot: `torch.cuda.graph` has waited.
        """
        index = self._index
        # The public current_stream() builds an object, at ten times the cost.
        if index is None or torch_internals.current_raw_stream(index) in self._joined:
            return
        stream = torch.cuda.current_stream(index)
        for streams in self._readers:
            streams.add(stream)
        if _is_capturing(stream):
            return
        if self._event is not None:
            stream.wait_event(self._event)
        for tensor in () if self._kept else self._tensors:
            keep_for_stream(tensor)
        self._joined.add(stream.cuda_stream)

    def disown(self) -> None:
        """From now on, no `Background` orders the reuse of the tensors."""
        self._kept, self._joined = False, set()


class Background:
    """Lets another thread fill tensors on the caller's GPU, beside the caller's own kernels.

    It orders the reuse of their memory itself, which `record_stream` would put off for a shard.
    """

    def __init__(self, device: torch.device | None) -> None:
        """Call this on the caller's thread: a new one would find GPU 0 current."""
        if device is None or device.type != "cuda":
            device = current_device() if torch.cuda.is_initialized() else None
        self._stream = None if device is None else _side_stream(device)
        self._readers: dict[int, torch.cuda.Stream] = {}
        self._fences: weakref.WeakSet[Fence] | None = weakref.WeakSet()
        self.catch_up()  # a load may read what the caller has just written

    def run(self, work: Callable[[], T]) -> tuple[T, Fence]:
        """On the other thread, which it leaves set up for this GPU. The fence is for all of it."""
        if self._stream is None:
            return work(), Fence(torch.device("cpu"), ())
        torch.cuda.set_device(self._stream.device)  # not restored: that would start up GPU 0
        _thread.background = self
        with runtime.beside_captures(), torch.cuda.stream(self._stream):
            return work(), Fence(self._stream.device, ())

    def adopts(self, fence: Fence, stream: torch.cuda.Stream) -> bool:
        """Take charge of a new fence's tensors until `close`, if it is on our stream."""
        fences = self._fences
        if fences is None or stream != self._stream:
            return False
        fences.add(fence)
        return True

    def note_reader(self) -> None:
        """On the caller's thread, whose current stream is about to read what we made."""
        if self._stream is not None:
            index = self._stream.device_index
            if (handle := torch_internals.current_raw_stream(index)) not in self._readers:
                self._readers[handle] = torch.cuda.current_stream(index)

    def catch_up(self) -> None:
        """On the caller's thread, also before it frees what we made: that memory returns to us."""
        if self._stream is not None:
            self.note_reader()
            for reader in self._readers.values():
                if not _is_capturing(reader):
                    self._stream.wait_stream(reader)

    def close(self) -> None:
        """What is still alive has been kept by `work`, and may be used in any way."""
        fences, self._fences = self._fences, None
        for fence in fences or ():
            fence.disown()


@functools.cache  # one for each GPU, since freed memory is reused only on its own stream
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    # torch hands out the same 32 streams of each priority again and again. One of the usual
    # priority might be the very stream that the caller captures on.
    return torch.cuda.Stream(device, priority=-1)


def _is_capturing(stream: torch.cuda.Stream) -> bool:
    with guard(stream.device), torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()
