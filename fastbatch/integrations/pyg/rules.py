"""What the server needs to know of PyG's loaders."""

from __future__ import annotations

from torch_geometric.loader import DataLoader, dense_data_loader
from torch_geometric.loader.dataloader import Collater

from ...kernels.reference import same_bits
from ...schema.builder import Options
from ..graphs import compare
from ..graphs.pyg_internals import fields_by_type
from ..serving.rules import NotServedError
from . import costs, sources

_REPLACED = "The loader's collate_fn was replaced. Leave PyG's own in place."


class PygRules:
    """The `Rules` of serving/rules.py."""

    library = "PyG"
    shares_tensors = False
    source_of = staticmethod(sources.source_of)
    forget = staticmethod(sources.forget)
    costs_of = staticmethod(costs.costs_of)

    def require_stock_collation(self, loader: DataLoader) -> None:
        if type(loader.collate_fn) is not Collater:
            raise NotServedError(_REPLACED)

    def options(self, loader: DataLoader, freeze: bool) -> Options:
        return Options(
            frozenset(loader.collate_fn.follow_batch or ()),
            frozenset(loader.collate_fn.exclude_keys or ()),
            freeze,
            pyg_collation=True,
            repair=False,
            share_objects=True,
            freezes_all=True,
        )

    def same_batch(self, ours: object, theirs: object) -> bool:
        return compare.same(ours, theirs, same_bits)

    def samples_in(self, batch: object) -> int:
        return getattr(batch, "num_graphs", 1)


class DenseRules(PygRules):
    """`DenseDataLoader` stacks each field of its graphs by torch's rules."""

    def require_stock_collation(self, loader: DataLoader) -> None:
        if loader.collate_fn is not dense_data_loader.collate_fn:
            raise NotServedError(_REPLACED)

    def options(self, loader: DataLoader, freeze: bool) -> Options:
        return Options(
            freeze=freeze, repair=False, share_objects=True, freezes_all=True, stacks_graphs=True
        )

    def same_batch(self, ours: object, theirs: object) -> bool:
        return type(ours) is type(theirs) and super().same_batch(
            *map(fields_by_type, (ours, theirs))
        )

    def samples_in(self, batch: object) -> int:
        return next((len(value) for value in fields_by_type(batch)[None].values()), 1)
