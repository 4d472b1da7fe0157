"""The `GraphSupport` of schema/graph_support.py, which names all that is imported here."""

# ruff: noqa: F401

from collections.abc import Sequence

from torch_geometric.data import Batch, Data, HeteroData, TemporalData
from torch_geometric.loader.dataloader import Collater

from ...schema import nodes
from ...schema.nodes import Assemble, Node
from ...schema.recipe import Context
from . import batch, sparse, special
from .cache import agrees, cuts_of, graphs_of
from .datasets import add_flat, detached, reads_as_stock, rows_of
from .padded import padded_assembler, plan_of, set_origin, unpad
from .pyg_internals import (
    CACHE_NAME,
    PART_NAMES,
    dataset_parts,
    empty_batch,
    fields_by_type,
    state_names,
)
from .samples import add_graphs

graph_classes: tuple[type, ...] = Data, HeteroData, TemporalData
dataset_names: tuple[str, ...] = *PART_NAMES, CACHE_NAME


def graph_class(cls: type) -> type:
    """The class of the graphs in a batch of `cls`, which PyG made on demand; or else `cls`."""
    return next(base for base in cls.__mro__ if not issubclass(base, Batch))


def batch_class(cls: type) -> type:
    return type(empty_batch(cls))


def stock_collate(
    samples: list[object], follow_batch: Sequence[str] = (), exclude_keys: Sequence[str] = ()
) -> object:
    return Collater([], follow_batch, exclude_keys)(samples)


def graph_of(cls: type, fields: dict[str, object]) -> object:
    """One graph with these fields, as `Batch.get_example` makes it."""
    graph = graph_class(cls)()
    fields_by_type(graph)[None].update(fields)
    return graph


def assembler(node: Node, context: Context) -> Assemble:
    match node:
        case nodes.GraphNode():
            return batch.assembler(node, context)
        case nodes.DenseNode():
            return batch.dense_assembler(node, context)
        case nodes.StackedNode():
            return batch.stacked_assembler(node, context)
        case nodes.IndexNode():
            return special.index_assembler(node, context)
        case nodes.BlockDiagonalNode():
            return sparse.block_diagonal_assembler(node, context)
        case nodes.SparseNode():
            return sparse.sparse_assembler(node, context)
    raise nodes.unknown(node)
