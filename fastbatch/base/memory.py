"""Whether columns fit, and their move to a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..kernels import cpu, cuda
from ..kernels.table import Column, span
from ..kernels.words import as_words, select
from .addresses import Span, View, is_ready, shared_spans, view_of

ALWAYS_FITS = 2**26  # asking costs more than a small copy, and a failure is caught anyway
_PAGE = 4096


def touch(tensors: Iterable[Tensor]) -> None:
    """Read a byte of each page of host tensors, so that a mapped file is in memory when needed."""
    for tensor in tensors:
        if tensor.is_cpu and tensor.numel():
            _flat(tensor).view(torch.uint8)[::_PAGE].sum()


def _flat(tensor: Tensor) -> Tensor:
    """All elements from a tensor's first to its last."""
    return tensor.as_strided((span(tensor) // tensor.element_size(),), (1,))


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


def could_hold(device: torch.device, needed: int) -> bool:
    return needed <= ALWAYS_FITS or needed <= (free_bytes(device) or 2**48)


@contextlib.contextmanager
def room(device: torch.device, needed: int) -> Iterator[None]:
    """Guard a block that allocates `needed` bytes: refuse before it, or explain its failure."""
    free = free_bytes(device) if needed > ALWAYS_FITS else None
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
        else 'Pass resident="host" to pack, load or Loader, which keeps it in host memory. Or else '
        'pack parts of it with device="cpu", save them by store.save or store.save_shards, '
        f'and train with fastbatch.ShardLoader(paths, ..., device="{device}").'
    )
    return torch.OutOfMemoryError(
        f"The dataset needs {needed:,} bytes on {device}, which has {has} free. {way_out}"
    )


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
            views = views_over(flat_copy(shared, device), shared)
            copies |= {(view, None): copy for view, copy in views.items()}
    return tuple(
        [c._replace(data=copies[keys[i]]) if i in keys else c for i, c in enumerate(columns)]
    )


def flat_of(shared: Span) -> Tensor:
    """Return all of its memory as a vector: a view, or a copy if it lies in several storages."""
    first, size = shared.tensors[0], shared.nbytes // shared.tensors[0].element_size()
    start = int(first.storage_offset()) * first.element_size()
    if start + shared.nbytes <= first.untyped_storage().nbytes():
        return first.as_strided((size,), (1,))
    return flat_copy(shared, first.device)


def flat_copy(shared: Span, device: torch.device) -> Tensor:
    first, done = shared.tensors[0], 0
    out = _empty((shared.nbytes // first.element_size(),), first.dtype, device)
    for tensor in shared.tensors:
        new = _flat(tensor)[done - shared.offset(tensor) :]
        _fill(out[done : done + len(new)], new)
        done += len(new)
    return out


def views_over(flat: Tensor, shared: Span) -> dict[View, Tensor]:
    """Lay a span's views over a copy of its memory."""
    return {
        view_of(t): flat.as_strided(t.shape, t.stride(), shared.offset(t)) for t in shared.tensors
    }


def copy_to(data: Tensor, rows: Tensor | None, device: torch.device) -> Tensor:
    """Return a contiguous copy of these rows of `data`, or of all."""
    data = data.resolve_conj().resolve_neg()
    if rows is not None:
        return cuda.uploaded(select(data, 0, cuda.uploaded(rows, data.device)), device)
    out = _empty(data.shape, data.dtype, device)
    _fill(out, data)
    return out


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return cpu.prefer_huge_pages(torch.empty(shape, dtype=dtype, device=device))


def _fill(out: Tensor, data: Tensor) -> None:
    out, data = as_words(out), as_words(data)
    if out.is_cuda and data.is_cpu:
        cuda.upload(out, data)
    else:
        out.copy_(data)
