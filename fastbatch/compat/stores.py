"""The first release kept sparse adjacency matrices as Python objects. Today they are columns."""

from __future__ import annotations

from collections.abc import Callable

from ..schema import cutting, nesting
from ..schema.builder import Builder, Options
from ..schema.nodes import Node, Role, SparseNode, StoreNode, mapped, referred, walk
from ..schema.numbering import pruned
from ..schema.recipe import Packed


def converted(packed: Packed, read: Callable[[], None]) -> Packed:
    if not packed.table.size or not any(map(_is_old, walk(packed.recipe.tree))):
        return packed
    from ..integrations.graphs.sparse import sparse_field  # noqa: PLC0415 (it imports PyG)

    read()
    table, recipe = cutting.smallest(packed, range(packed.table.size))
    stores, names = list(recipe.stores), list(recipe.object_names)
    known = dict(zip(sorted(set(referred(recipe.tree, Role.VALUES))), names, strict=False))

    def change(node: Node) -> Node:
        if not isinstance(node, SparseNode) or not _is_old(node):
            return node
        builder, name = Builder(Options()), known[node.values.values]
        builder.expect(name, table.size)
        field = sparse_field(builder, name, list(recipe.objects[node.values.values]), node.dim)
        stores.append(builder.finish(field.value, table.device, copy=False))
        names.remove(name)
        return StoreNode(len(stores) - 1)

    tree = mapped(recipe.tree, change)
    recipe = recipe._replace(tree=tree, object_names=names, stores=tuple(stores))
    return pruned(nesting.flattened(Packed(table, recipe)))


def _is_old(node: Node) -> bool:
    return isinstance(node, SparseNode) and node.dim == (0, 1)
