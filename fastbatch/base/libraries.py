"""Tells other libraries' objects by their classes, and imports none of those libraries."""

from __future__ import annotations

import sys


def is_of(value: object, module: str, *classes: str) -> bool:
    """Whether `value` is of one of these classes. It cannot be unless their module is imported."""
    found = sys.modules.get(module)
    for name in () if found is None else classes:
        if isinstance(value, getattr(found, name, ())):
            return True
    return False


def is_frame(value: object) -> bool:
    """Whether it is a table of pandas, polars or Arrow."""
    return (
        is_of(value, "pandas", "DataFrame")
        or is_of(value, "polars", "DataFrame")
        or is_of(value, "pyarrow", "Table", "RecordBatch")
    )


def is_series(value: object) -> bool:
    """Whether it is a column of such a table."""
    return (
        is_of(value, "pandas", "Series")
        or is_of(value, "polars", "Series")
        or is_of(value, "pyarrow", "Array", "ChunkedArray")
    )


def is_sparse_matrix(value: object) -> bool:
    return is_of(value, "scipy.sparse", "spmatrix", "sparray")


def is_tensordict(value: object) -> bool:
    """Whether it is a `TensorDict` or a tensorclass."""
    module = sys.modules.get("tensordict")
    return module is not None and module.is_tensor_collection(type(value))


def is_pygs(value: object) -> bool:
    """Whether its class is one of PyG's, or derives from one."""
    return any(cls.__module__.startswith("torch_geometric.") for cls in type(value).__mro__)
