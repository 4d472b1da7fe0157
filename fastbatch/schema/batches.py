"""What a batch of a `Ragged` comes as, and a sample of `Graphs`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor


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
