"""A `Convert`'s mean and deviation, as one number for each value of a row."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.arguments import is_array, unlabelled
from ..base.libraries import is_frame, is_of
from ..kernels.cpu import HOST
from .frames import first_row
from .tensors import from_array


def moments_of(
    name: str, mean: Any, std: Any, row: torch.Size, labels: Sequence[str], series: object
) -> tuple[Tensor, Tensor]:
    """`labels` are those of a matrix's columns, and `series` is the name of a single column.

    Both results are float64, but for a mean of integers, which float64 may not hold.
    """
    given = {f"The mean of {name}": 0 if mean is None else mean}
    given[f"The std of {name}"] = 1 if std is None else std
    found = []
    for what, value in given.items():
        if (pairs := _pairs(what, value)) is not None:
            own = [label for label, _ in pairs]
            if not row and str(series) in own:
                value = dict(pairs)[str(series)]
            elif labels and not (_is_numbered(value) and set(labels) - set(own)):
                value = _by_label(what, pairs, labels)
            else:  # it goes by position, and the std with it
                value, labels = [each for _, each in pairs], () if _is_numbered(value) else own
        found.append(_expanded(what, _numbers(what, value), row))
    if not found[1].all():
        raise ValueError(f"The std of {name} has a zero, which would make every batch infinite.")
    return found[0], found[1].double()


def _pairs(what: str, value: Any) -> list[tuple[str, Any]] | None:
    """Each label and its number, if it has labels."""
    if is_frame(value):
        if len(value) != 1:
            raise ValueError(f"{what} is a frame of {len(value)} rows. Pass one row.")
        return [(str(label), each) for label, each in first_row(value)]
    if isinstance(value, Mapping) or is_of(value, "pandas", "Series"):
        return [(str(label), each) for label, each in value.items()]
    return None


def _is_numbered(value: Any) -> bool:
    """Whether its labels are only those that pandas gives to an array."""
    return is_of(value, "pandas", "Series") and is_of(value.index, "pandas", "RangeIndex")


def _by_label(what: str, pairs: list[tuple[str, Any]], labels: Sequence[str]) -> list[Any]:
    own, values = [label for label, _ in pairs], dict(pairs)
    if own == list(labels):
        return [each for _, each in pairs]
    way_out = "To go by position and not by label, pass its values as a list."
    if missing := [label for label in labels if label not in values]:
        raise ValueError(f"{what} lacks {missing[0]!r}: it has {reprlib.repr(own)}. {way_out}")
    if len(values) < len(own):
        raise ValueError(f"{what} has a label twice. {way_out}")
    return [values[label] for label in labels]


def _numbers(what: str, value: Any) -> Tensor:
    value = unlabelled(value.as_py() if is_of(value, "pyarrow", "Scalar") else value)
    if is_array(value):
        value = value.tolist() if value.dtype == object else from_array(what, value)
    try:
        wide = torch.as_tensor(value, dtype=torch.float64, device=HOST).detach()
        exact = torch.as_tensor(value, device=HOST) if (wide.abs() < 2**63).all() else wide
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{what} must be numbers: {error}") from None
    if not wide.isfinite().all():
        raise ValueError(f"{what} is not finite.")
    return exact if exact.dtype == torch.int64 else wide


def _expanded(what: str, given: Tensor, row: torch.Size) -> Tensor:
    shapes = [given.shape, (*given.shape, *[1] * (len(row) - 1))][: 1 + (given.dim() == 1)]
    for shape in shapes:
        try:
            return given.reshape(shape).expand(1, *row).flatten()
        except RuntimeError:
            continue
    raise ValueError(f"{what} has shape {list(given.shape)}, but a row has shape {list(row)}.")
