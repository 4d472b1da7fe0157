"""A store's contents as a pickle has them, in the oldest format that can hold them."""

from __future__ import annotations

from typing import Any

import torch

from ..base import memory
from ..kernels import cpu, pins
from ..kernels.table import Column, Table
from ..kernels.words import as_words
from . import columns as encoding
from . import nesting
from .recipe import Packed, Recipe

# 1 has no conversions or sequences, and 2 only what a file of format 1 may have.
_FORMAT = 3
_PICKLABLE = {
    *(*cpu.NUMBERS, torch.bool, torch.float16, torch.bfloat16),
    *(torch.complex64, torch.complex128),
}


def state_of(packed: Packed, sent: bool = False) -> dict[str, object]:
    """If it is `sent` to another process, torch will move every storage into shared memory."""
    table, recipe = packed
    columns = _sendable(table) if sent else _picklable(table)
    return {
        "format": 2 if packed.is_of_format_1 and not table.on_host else _FORMAT,
        "columns": list(map(_column_state, columns)),
        "offsets": table.offsets,
        "selection": table.selection,
        "on_host": table.on_host,
        "recipe": recipe.state(),
        "stores": [state_of(store, sent) for store in recipe.stores],
    }


def from_state(state: dict[str, Any], device: torch.device) -> Packed:
    if state["format"] > _FORMAT:
        raise ValueError(
            f"This store was pickled in format {state['format']}, and this fastbatch reads up "
            f"to {_FORMAT}. Upgrade fastbatch."
        )
    columns = tuple([encoding.decode(column, column["data"]) for column in state["columns"]])
    selection = None if state["selection"] is None else state["selection"].cpu()
    stores = tuple([from_state(each, device) for each in state.get("stores", ())])
    recipe = Recipe.from_state(state["recipe"])._replace(stores=stores)
    return nesting.placed(
        Packed(Table(columns, state["offsets"].cpu(), device, selection), recipe),
        device,
        on_host=state.get("on_host", False),
    )


def _sendable(table: Table) -> list[Column]:
    """No copy will do: it would be freed before a process that is being spawned has opened it."""
    return [column._replace(data=pins.sendable(column.data)) for column in table.columns]


def _picklable(table: Table) -> list[Column]:
    """torch.save refuses two dtypes over one storage, and the user's tensor may be saved too."""
    viewed = [i for i, c in enumerate(table.columns) if c.data.dtype not in _PICKLABLE]
    return list(memory.place(table.columns, table.data_device, copied=viewed))


def _column_state(column: Column) -> dict[str, object]:
    """torch cannot unpickle uint16, float8 and their like, so those go as integers."""
    dtype = column.data.dtype
    data = column.data if dtype in _PICKLABLE else as_words(column.data)
    return {**encoding.encode(column), "data": data}
