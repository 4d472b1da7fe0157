"""The `GraphSupport` of schema/graph_support.py, which names all that is imported here."""

# ruff: noqa: F401

from collections.abc import Sequence

from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.loader.dataloader import Collater

from ..schema.nodes import Assemble, GraphNode, IndexNode, Node, SparseNode, unknown
from ..schema.recipe import Context
from . import batch, special
from .datasets import add_flat, detached, reads_as_stock
from .padded import padded_assembler, plan_of, set_origin, unpad
from .pyg_internals import dataset_parts, empty_batch, fields_by_type
from .samples import add_graphs

graph_classes: tuple[type, ...] = Data, HeteroData, TemporalData


def graph_class(cls: type) -> type:
    """The class of the graphs in a batch of `cls`, which PyG made on demand; or else `cls`."""
    return next(base for base in cls.__mro__ if not issubclass(base, Batch))


def batch_class(cls: type) -> type:
    return type(empty_batch(cls))


def stock_collate(
    samples: list[object], follow_batch: Sequence[str] = (), exclude_keys: Sequence[str] = ()
) -> object:
    return Collater([], follow_batch, exclude_keys)(samples)


def assembler(node: Node, context: Context) -> Assemble:
    if isinstance(node, GraphNode):
        return batch.assembler(node, context)
    if isinstance(node, IndexNode):
        return special.index_assembler(node, context)
    if isinstance(node, SparseNode):
        return special.sparse_assembler(node, context)
    raise unknown(node)
