"""How many bytes columns take, whether they fit, and their move to a device."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from .kernels import cpu, cuda, reference
from .kernels.table import Column

_ALWAYS_FITS = 2**26  # asking costs more than a small copy, and a failure is caught anyway


def nbytes(tensors: Iterable[Tensor]) -> int:
    """Count the tensors' bytes, those that overlap only once."""
    groups: list[list[int]] = []  # of extents that overlap: start, end, the tensors' own bytes
    extents = {(t.data_ptr(), t.data_ptr() + span(t), t.nbytes) for t in tensors if t.numel()}
    for low, high, size in sorted(extents):
        if groups and low < groups[-1][1]:
            groups[-1][1:] = max(groups[-1][1], high), groups[-1][2] + size
        else:
            groups.append([low, high, size])
    # Strided views leave gaps in their extent.
    return sum(min(high - low, size) for low, high, size in groups)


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
        "Pack a part of it at a time, or store it in a narrower dtype."
        if device.type == "cpu"
        else 'Pack it with device="cpu" and move each batch, or pack a part of it at a time.'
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
    shared, both by position. Columns that are one tensor stay one tensor.
    """
    rows, forced = rows or {}, set(copied)
    keys, sources = {}, {}
    for i, column in enumerate(columns):
        data, kept = column.data, rows.get(i)
        if i in forced or kept is not None or not is_ready(data, device):
            view = data.shape, data.stride(), data.dtype, data.is_conj(), data.is_neg()
            keys[i] = key = data.device, data.data_ptr(), view, id(kept)
            sources[key] = data, kept
    needed = sum(
        data.nbytes if kept is None else data[:1].nbytes * len(kept)
        for data, kept in sources.values()
    )
    with room(device, needed):
        copies = {key: copy_to(data, kept, device) for key, (data, kept) in sources.items()}
    return tuple(
        c._replace(data=copies[keys[i]]) if i in keys else c for i, c in enumerate(columns)
    )


def copy_to(data: Tensor, rows: Tensor | None, device: torch.device) -> Tensor:
    """Return a contiguous copy of these rows of `data`, or of all."""
    data = data.resolve_conj().resolve_neg()
    if rows is not None:
        return reference.select(data, 0, rows.to(data.device)).to(device)
    out = cpu.prefer_huge_pages(torch.empty(data.shape, dtype=data.dtype, device=device))
    reference.as_words(out).copy_(reference.as_words(data))
    return out
