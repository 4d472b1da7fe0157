"""A SciPy sparse matrix, which stays sparse in the store and gives dense rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..base.arguments import as_indices
from ..kernels.cpu import HOST
from ..kernels.table import Column, DenseRow, Kind
from ..kernels.words import as_words
from ..schema.builder import Builder
from ..schema.columns import check_conversion, pair_dtype
from ..schema.narrowing import narrowed
from ..schema.nodes import Node
from .tensors import from_array


def add_sparse(
    builder: Builder, name: str, matrix: Any, rows: Tensor | None, dtype: torch.dtype | None = None
) -> Node:
    """Add these rows, or all, and convert their values to `dtype`."""
    if matrix.ndim != 2 or matrix.shape[1] >= 2**31 or matrix.dtype.itemsize > 8:
        raise TypeError(
            f"{name} is a sparse {matrix.dtype}{list(matrix.shape)}. It must have two dimensions, "
            "fewer than 2**31 columns, and values of at most 8 bytes."
        )
    matrix = matrix.tocsr() if rows is None else matrix.tocsr()[rows.numpy()]
    if not matrix.has_canonical_format:  # repeated entries add up, as in `toarray`
        matrix = matrix.copy()
        matrix.sum_duplicates()
    builder.expect(name, matrix.shape[0])
    values = from_array(name, matrix.data[: matrix.nnz])
    if dtype is not None:
        check_conversion(name, values.dtype, dtype)
        values = narrowed(name, values, dtype)
    pairs = torch.empty(len(values), 2, dtype=pair_dtype(values.dtype), device=HOST)
    pairs[:, 0], pairs[:, 1] = from_array(name, matrix.indices[: matrix.nnz]), as_words(values)
    level, row = builder.level(as_indices(matrix.indptr)), DenseRow(values.dtype, matrix.shape[1:])
    return builder.column(Column(name, pairs, level, kind=Kind.SCATTER, row=row))
