"""A store's contents as a pickle has them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base import addresses, memory
from ..base.gaps import without_gaps
from ..kernels import cpu, pins
from ..kernels.table import Column, Table
from ..kernels.words import as_words
from ..schema import columns as encoding
from ..schema import nesting
from ..schema.recipe import Packed, Recipe
from ..schema.trimming import trimmed
from . import upgrades

# 1 has no conversions or sequences, 2 only what a file of format 1 may have, and 3 no `view`.
_FORMAT = 4
_Data = dict[str, object]  # what a column's state says of its data
_PICKLABLE = {
    *(*cpu.NUMBERS, torch.bool, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
}


def state_of(packed: Packed, sent: bool = False) -> dict[str, object]:
    """Return its own samples alone, unless it is `sent` to another process.

    torch will then move every storage into shared memory. No copy will do: it would be freed before
    a process that is being spawned has opened it.
    """
    packed = packed if sent else trimmed(packed)
    return _state(packed, sent, {})


def _state(packed: Packed, sent: bool, known: dict[object, Any]) -> dict[str, object]:
    """`known` has the data of the tables so far, by their views: those are pickled once."""
    table, recipe = packed
    if sent:
        data: list[_Data] = [{"data": _as_picklable(pins.sendable(c.data))} for c in table.columns]
    elif (key := tuple([addresses.view_of(c.data) for c in table.columns])) in known:
        data = known[key]
    else:
        data = known[key] = _data_of(table)
    return {
        "format": _FORMAT,
        "columns": [
            {**encoding.encode(c), **each} for c, each in zip(table.columns, data, strict=True)
        ],
        "offsets": table.offsets if sent else _alone(table.offsets),
        "selection": table.selection
        if sent or table.selection is None
        else table.selection.clone(),
        "on_host": table.on_host,
        "recipe": recipe.state(),
        "stores": [_state(store, sent, known) for store in recipe.stores],
    }


def from_state(state: dict[str, Any], device: torch.device) -> Packed:
    if state["format"] > _FORMAT:
        raise ValueError(
            f"This store was pickled in format {state['format']}, and this fastbatch reads up "
            f"to {_FORMAT}. Upgrade fastbatch."
        )
    columns = tuple([*map(_column, state["columns"])])
    selection = None if state["selection"] is None else state["selection"].cpu()
    stores = tuple([from_state(each, device) for each in state.get("stores", ())])
    recipe = Recipe.from_state(state["recipe"])._replace(stores=stores)
    packed = nesting.placed(
        Packed(Table(columns, state["offsets"].cpu(), device, selection), recipe),
        device,
        on_host=state.get("on_host", False),
    )
    return upgrades.packed(packed)


def _column(state: Any) -> Column:
    data = state["data"]
    return encoding.decode(state, data.as_strided(*state["view"]) if "view" in state else data)


def _data_of(table: Table) -> list[_Data]:
    """pickle writes all of a tensor's storage, and does so again for each other tensor in it."""
    found: dict[addresses.View, _Data] = {}
    tensors = [c.data for c in without_gaps(table._replace(selection=None), table.data_device)]
    for span in addresses.shared_spans(tensors):
        flat = _alone(memory.flat_of(span))
        for t in span.tensors:
            view = tuple(t.shape), t.stride(), span.offset(t)
            found[addresses.view_of(t)] = {"data": flat, "view": view}
    for tensor in tensors:
        if (key := addresses.view_of(tensor)) not in found:
            found[key] = {"data": _alone(tensor)}
    return [found[addresses.view_of(tensor)] for tensor in tensors]


def _alone(tensor: Tensor) -> Tensor:
    """The same values in a storage that has no others.

    torch.save refuses two dtypes over one storage, and the user's tensor may be saved too.
    """
    whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
    if whole and tensor.dtype in _PICKLABLE:
        return tensor
    return _as_picklable(memory.copy_to(tensor, None, tensor.device))


def _as_picklable(tensor: Tensor) -> Tensor:
    """torch cannot unpickle uint16, float8 and their like, so those go as integers."""
    return tensor if tensor.dtype in _PICKLABLE else as_words(tensor)
