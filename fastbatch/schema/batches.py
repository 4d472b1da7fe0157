"""What a batch of a `Ragged` comes as."""

from __future__ import annotations

from typing import NamedTuple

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
