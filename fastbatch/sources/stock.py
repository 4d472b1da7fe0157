"""The one general check of packing: a few batches of ours against the stock collation's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

from ..base.arguments import is_array, is_stock
from ..kernels.reference import same_bits
from ..kernels.torch_internals import collate_rules
from ..schema.containers import is_record, is_sequence, items_of
from ..schema.graph_support import graph_support
from ..schema.objects import spread


def own_rules() -> str:
    """A sentence on the rules that the user has given torch's collation, if there are any."""
    kinds = [
        getattr(kind, "__name__", str(kind))
        for kind, rule in collate_rules.items()
        if str(getattr(rule, "__module__", "")).partition(".")[0] not in ("torch", "tensordict")
    ]
    return (
        f" default_collate_fn_map has a rule for {', '.join(kinds)}, which fastbatch cannot "
        "follow. Return plain tensors of the dtype that you want from the dataset instead."
        if kinds
        else ""
    )


def compare(
    name: str, samples: Sequence[object], ours: Callable[[list[int]], object], pyg: bool
) -> None:
    """Raise where `ours`, from positions in `samples` to a batch, differs from the stock loader."""
    collate = graph_support().stock_collate if pyg else default_collate
    # Each has another first sample, which is the one that the stock collation goes by.
    for rows in (list(range(len(samples))), list(range(len(samples)))[::-1]):
        try:
            stock = collate([samples[i] for i in rows])
        except Exception:  # we take more than it does
            return
        for fault in _differences(name, ours(rows), stock):
            raise ValueError(f"{fault}{own_rules()}")


def compare_rows(data: Any, size: int, collate: Callable[[list[int]], object]) -> None:
    """Rows of tensors are packed unread, so nothing else would show a rule of the user's."""
    parent = data
    while is_stock(parent, Subset):
        parent = parent.dataset
    if isinstance(parent, Tensor) or is_array(parent) or is_stock(parent, TensorDataset):
        at = spread(size, 3)
        samples = [data[i] for i in at]
        compare("data", samples, lambda rows: collate([at[i] for i in rows]), False)


def are_same(ours: object, stock: object) -> bool:
    return not any(_differences("", ours, stock))


def _differences(name: str, ours: Any, stock: Any) -> Iterator[str]:
    if hasattr(ours, "stores"):  # a graph, which graphs/batch.py verifies
        return
    if _outline(ours) != _outline(stock):
        yield f"The stock collation makes {name} {_outline(stock)}, not {_outline(ours)}."
    elif is_record(ours):
        yield from _differences(name, items_of(ours), items_of(stock))
    elif isinstance(ours, Mapping) or is_sequence(ours):
        for key in ours if isinstance(ours, Mapping) else range(len(ours)):
            yield from _differences(f"{name}[{key!r}]", ours[key], stock[key])
    elif not _equal(ours, stock):
        yield f"The stock collation gives other values for {name} than fastbatch would."


def _outline(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {type(value).__name__} of {value.dtype}{list(value.shape)}"
    kind = type(value).__name__
    if isinstance(value, Mapping):
        return f"a {kind} of {list(value.keys())}"
    return f"a {kind} of {len(value)}" if is_sequence(value) else f"a {kind}"


def _equal(a: Any, b: Any) -> bool:
    if a is b or _outline(a) != _outline(b):
        return a is b
    if isinstance(a, Tensor):
        return same_bits(a, b)
    return a.tobytes() == b.tobytes() if is_array(a) else repr(a) == repr(b) or bool(a == b)  # NaN
