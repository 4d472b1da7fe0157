"""How many bytes columns take, whether they fit, and their move to a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from .kernels import cpu, cuda, reference
from .kernels.table import Column

_ALWAYS_FITS = 2**26  # asking costs more than a small copy, and a failure is caught anyway
_PAGE = 4096
View = tuple[object, ...]


class Span(NamedTuple):
    """A run of memory, and the distinct tensors that overlap in it, by address."""

    low: int
    high: int
    tensors: list[Tensor]

    @property
    def nbytes(self) -> int:
        return self.high - self.low

    def offset(self, tensor: Tensor) -> int:
        """Where one of the tensors starts, in its elements."""
        return (tensor.data_ptr() - self.low) // tensor.element_size()


def view_of(tensor: Tensor) -> View:
    """Equal for tensors that are the same memory, read in the same way."""
    lazy = tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, lazy


def _spans(tensors: Iterable[Tensor]) -> list[Span]:
    spans: list[Span] = []
    distinct = {view_of(tensor): tensor for tensor in tensors if tensor.numel()}
    for tensor in sorted(distinct.values(), key=Tensor.data_ptr):
        low, high = tensor.data_ptr(), tensor.data_ptr() + span(tensor)
        if not spans or low >= spans[-1].high:
            spans.append(Span(low, high, []))
        spans[-1] = spans[-1]._replace(high=max(spans[-1].high, high))
        spans[-1].tensors.append(tensor)
    return spans


def nbytes(tensors: Iterable[Tensor]) -> int:
    """Count the tensors' bytes, those that overlap only once."""
    # Strided views leave gaps in their span.
    return sum(min(s.nbytes, sum(t.nbytes for t in s.tensors)) for s in _spans(tensors))


def shared_spans(tensors: Iterable[Tensor]) -> list[Span]:
    """The runs of memory that are smaller than the rows in them, as under token windows."""
    alike: dict[object, list[Tensor]] = {}
    for t in tensors:
        if is_ready(t, t.device):
            alike.setdefault((t.device, t.dtype, t.data_ptr() % t.element_size()), []).append(t)
    spans = (s for group in alike.values() for s in _spans(group))
    return [s for s in spans if s.nbytes < sum(t.nbytes for t in s.tensors)]


def touch(tensors: Iterable[Tensor]) -> None:
    """Read a byte of each page of host tensors, so that a mapped file is in memory when needed."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.numel():
            _flat(tensor).view(torch.uint8)[::_PAGE].sum()


def _flat(tensor: Tensor) -> Tensor:
    """All elements from a tensor's first to its last."""
    return tensor.as_strided((span(tensor) // tensor.element_size(),), (1,))


def span(tensor: Tensor) -> int:
    """The bytes from a tensor's first element to past its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * step for size, step in steps)) * tensor.element_size()


def free_bytes(device: torch.device) -> int | None:
    """What `device` can still hold, where that is known."""
    if device.type == "cuda":
        return cuda.free_bytes(device)
    if device.type == "cpu":
        with contextlib.suppress(OSError, KeyError):
            fields = dict(
                line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines()
            )
            return 1024 * (int(fields["MemAvailable:"]) + int(fields["SwapFree:"]))
    return None


@contextlib.contextmanager
def room(device: torch.device, needed: int) -> Iterator[None]:
    """Guard a block that allocates `needed` bytes: refuse before it, or explain its failure."""
    free = free_bytes(device) if needed > _ALWAYS_FITS else None
    if free is not None and needed > free:
        raise _too_large(device, needed, free)
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise _too_large(device, needed, free_bytes(device)) from error


def _too_large(device: torch.device, needed: int, free: int | None) -> Exception:
    has = "too few" if free is None else f"{free:,} bytes"
    way_out = (
        "Pack a part of it at a time, by fastbatch.ShardLoader(parts, ..., load=...). Files for it "
        "come from store.save or store.save_shards."
        if device.type == "cpu"
        else 'Pack it with device="cpu", split it with store.save_shards(folder, max_bytes=...), '
        f'and train with fastbatch.ShardLoader(paths, ..., device="{device}").'
    )
    return torch.OutOfMemoryError(
        f"The dataset needs {needed:,} bytes on {device}, which has {has} free. {way_out}"
    )


def is_ready(data: Tensor, device: torch.device) -> bool:
    """Whether the kernels on `device` can read these dense rows where they lie."""
    lazy = data.is_conj() or data.is_neg()
    return data.device == device and not lazy and data[:1].is_contiguous()


def place(
    columns: Sequence[Column],
    device: torch.device,
    rows: dict[int, Tensor] | None = None,
    copied: Iterable[int] = (),
) -> tuple[Column, ...]:
    """Return the columns on `device`, sharing the memory of those that are ready there.

    `rows` has the rows to keep of some dense columns, and `copied` the columns that must not be
    shared, both by position. Columns that are one tensor stay one tensor, and rows that overlap
    are copied once.
    """
    rows, forced = rows or {}, set(copied)
    keys, sources = {}, {}
    for i, column in enumerate(columns):
        data, kept = column.data, rows.get(i)
        if i in forced or kept is not None or not is_ready(data, device):
            keys[i] = key = view_of(data), None if kept is None else id(kept)
            sources[key] = data, kept
    spans = shared_spans(data for data, kept in sources.values() if kept is None)
    for tensor in (tensor for shared in spans for tensor in shared.tensors):
        del sources[view_of(tensor), None]
    needed = sum(shared.nbytes for shared in spans) + sum(
        data.nbytes if kept is None else data[:1].nbytes * len(kept)
        for data, kept in sources.values()
    )
    with room(device, needed):
        copies = {key: copy_to(data, kept, device) for key, (data, kept) in sources.items()}
        for shared in spans:
            copies |= {(view, None): copy for view, copy in _copy_span(shared, device).items()}
    return tuple(
        c._replace(data=copies[keys[i]]) if i in keys else c for i, c in enumerate(columns)
    )


def _copy_span(shared: Span, device: torch.device) -> dict[View, Tensor]:
    """Copy the memory once, and lay the same views over it. They may be of several storages."""
    first, done = shared.tensors[0], 0
    out = _empty((shared.nbytes // first.element_size(),), first.dtype, device)
    for tensor in shared.tensors:
        new = _flat(tensor)[done - shared.offset(tensor) :]
        _fill(out[done : done + len(new)], new)
        done += len(new)
    return {
        view_of(t): out.as_strided(t.shape, t.stride(), shared.offset(t)) for t in shared.tensors
    }


def copy_to(data: Tensor, rows: Tensor | None, device: torch.device) -> Tensor:
    """Return a contiguous copy of these rows of `data`, or of all."""
    data = data.resolve_conj().resolve_neg()
    if rows is not None:
        return reference.select(data, 0, rows.to(data.device)).to(device)
    out = _empty(data.shape, data.dtype, device)
    _fill(out, data)
    return out


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return cpu.prefer_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def _fill(out: Tensor, data: Tensor) -> None:
    out, data = reference.as_words(out), reference.as_words(data)
    if out.is_cuda and data.is_cpu and data.is_contiguous():
        cuda.upload(out.view(-1), data.view(-1))
    else:
        out.copy_(data)
