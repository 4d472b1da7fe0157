"""Clears what lies between a table's own rows, where rows that overlap are kept as one run."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels.cpu import HOST
from ..kernels.table import Column, Table
from ..kernels.words import as_words
from . import addresses, memory
from .addresses import Span, view_of


def without_gaps(table: Table, device: torch.device) -> tuple[Column, ...]:
    """Return the columns on `device`, with zeros wherever none of the table's samples has a value.

    A table with a selection has only dense columns. What has no gap is not copied.
    """
    columns = memory.place(table.columns, device)
    rows = None if table.selection is None else table.selection.unique()
    if rows is not None and len(rows) == len(table.offsets) - 1:
        rows = None
    tensors, cleared = [column.data for column in columns], dict[addresses.View, Tensor]()
    for span in addresses.shared_spans(tensors):
        if (gaps := _gaps(span, rows)) is not None:
            flat = memory.flat_copy(span, device)
            as_words(flat).masked_fill_(gaps.to(device), 0)
            cleared |= memory.views_over(flat, span)
        else:
            cleared |= {view_of(tensor): tensor for tensor in span.tensors}
    for tensor in tensors:
        if rows is not None and view_of(tensor) not in cleared:
            cleared[view_of(tensor)] = copy = memory.copy_to(tensor, None, device)
            left_out = torch.ones(len(tensor), dtype=torch.bool, device=HOST).index_fill_(
                0, rows, 0
            )
            as_words(copy)[left_out.to(device)] = 0
    return tuple([c._replace(data=cleared.get(view_of(c.data), c.data)) for c in columns])


def _gaps(span: Span, rows: Tensor | None) -> Tensor | None:
    """For each element, whether it is in none of these rows; or None if all are in one."""
    if rows is None and all(len(t) == 1 or t.stride(0) <= t[0].numel() for t in span.tensors):
        return None
    size = span.nbytes // span.tensors[0].element_size()
    gaps = torch.ones(size, dtype=torch.bool, device=HOST)
    for tensor in span.tensors:
        width, step = tensor[0].numel(), tensor.stride(0)
        if step >= width or not step:
            own = gaps.as_strided((len(tensor), width), (step, 1), span.offset(tensor))
            own[(slice(None) if rows is None else rows) if step else 0] = False
            continue
        # Each element is in many rows, so mark only where runs of them start and end.
        starts = step * (torch.arange(len(tensor), device=HOST) if rows is None else rows)
        apart, end = starts.diff() > width, torch.ones(1, dtype=torch.bool, device=HOST)
        edges = torch.zeros((len(tensor) - 1) * step + width + 1, dtype=torch.int8, device=HOST)
        edges[starts[torch.cat([end, apart])]] = 1
        edges[starts[torch.cat([apart, end])] + width] = -1
        gaps[span.offset(tensor) :][: len(edges) - 1] &= edges.cumsum(0, dtype=torch.int8)[:-1] == 0
    return gaps if gaps.any() else None
