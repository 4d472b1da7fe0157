"""A `collate_fn` over indices."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ...base.arguments import Indices
from ...schema.graph_support import is_graph
from ...store.api import pack


class Collater:
    """Packs `dataset` once, and collates the indices that a torch `DataLoader` hands it.

    It takes the options of `pack`, and keeps the result in `.store`. Later edits are not seen.

    >>> graphs = [Data(x=torch.ones(n, 1)) for n in (2, 3)]
    >>> collater = fastbatch.pyg.Collater(graphs)
    >>> next(iter(torch.utils.data.DataLoader(range(2), batch_size=2, collate_fn=collater)))
    DataBatch(x=[5, 1], batch=[5], ptr=[3])
    """

    def __init__(
        self,
        dataset: object,
        follow_batch: Iterable[str] | None = None,
        exclude_keys: Iterable[str] | None = None,
        **pack_options: Any,
    ) -> None:
        self.store = pack(
            dataset, follow_batch=follow_batch, exclude_keys=exclude_keys, **pack_options
        )

    def __call__(self, indices: Indices) -> Any:
        if isinstance(indices, list) and indices and is_graph(indices[0]):
            raise TypeError(
                "fastbatch.pyg.Collater takes indices, not graphs. Give the DataLoader "
                "range(len(dataset)) in place of the dataset."
            )
        return self.store.collate(indices)
