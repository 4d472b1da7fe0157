"""Columns whose rows a transform has to get together, as those of images and of their masks."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def samples_for(transform: Any, name: str, data: Any, rows: Tensor | None) -> list[Any] | None:
    return None
