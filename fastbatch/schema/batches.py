"""What a batch of a `Ragged` or of padded text comes as, and a sample of `Graphs`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.arguments import Device
from .containers import is_record, is_sequence, items_of, list_like, with_items
from .pytree_internals import register_as_dict


class Sequences(NamedTuple):
    """A batch of a `Ragged`."""

    padded: Tensor  # [B, longest, ...]
    lengths: Tensor  # int64 [B]


class LeftSequences(Sequences):
    """The same with the padding before each sequence, which `unpad` has to know."""

    __slots__ = ()


class FlatSequences(NamedTuple):
    """A batch of a flat `Ragged`."""

    values: Tensor  # [total, ...]
    cu_seqlens: Tensor  # int32 [B + 1]


class TextBatch(dict[Any, Any]):
    """A batch under `pad_values`: a dict that moves as those of transformers' collators do."""

    __slots__ = ()

    def to(self, device: Device, non_blocking: bool = False) -> TextBatch:
        """Return the same with its tensors on `device`."""

        def moved(value: Any) -> Any:
            if hasattr(value, "to"):
                return value.to(device=device, non_blocking=non_blocking)
            if isinstance(value, Mapping) or is_record(value):
                return with_items(value, {k: moved(item) for k, item in items_of(value).items()})
            if hasattr(value, "_fields"):
                return type(value)(*map(moved, value))
            return list_like(value, list(map(moved, value))) if is_sequence(value) else value

        return TextBatch({key: moved(value) for key, value in self.items()})

    def copy(self) -> TextBatch:
        return TextBatch(self)

    def __reduce__(self) -> tuple[type, tuple[dict[Any, Any]]]:
        return TextBatch, (dict(self),)


register_as_dict(TextBatch)
torch.serialization.add_safe_globals([TextBatch])  # `torch.load` takes it as it takes a dict


class GraphDict(dict[str, Any]):
    """A sample of `Graphs`. It knows how it is collated, and so may be part of any dataset."""

    nodes: str
    shift: dict[str, str]
    cat_dim: dict[str, int]

    @classmethod
    def of(
        cls, fields: Mapping[str, Any], nodes: str, shift: dict[str, str], cat_dim: dict[str, int]
    ) -> GraphDict:
        sample = cls(fields)
        sample.nodes, sample.shift, sample.cat_dim = nodes, shift, cat_dim
        return sample
