"""The stage that gives all batches one shape."""

from __future__ import annotations

import dataclasses

from ...schema.nodes import CallNode
from ...schema.recipe import Packed
from ..stage import Staged
from . import batches
from .layout import Axis, Layout


@dataclasses.dataclass(frozen=True)
class Padder:
    """Gives each column a capacity, and adds the masks. It serves any part of the layout's data."""

    layout: Layout = dataclasses.field(compare=False)
    slots: int
    capacities: frozenset[tuple[Axis, int]]

    @classmethod
    def of(cls, layout: Layout, slots: int, capacities: dict[Axis, int]) -> Padder:
        return cls(layout, slots, frozenset(capacities.items()))

    def apply(self, staged: Staged) -> Staged:
        staged.require_fixed_shapes()
        packed, origin = staged.packed, staged.origin
        assert origin is not None
        layout = self.layout.of_part(packed)
        table = layout.table(self.slots, dict(self.capacities))
        padding = batches.Padding(
            layout, origin, packed, list(map(table.fixed_shape, table.columns))
        )
        # The layout has shown that no index can wrap round, so there are no limits left to check.
        tree = CallNode(padding.assembler(packed.recipe.tree))
        return staged._replace(packed=Packed(table, packed.recipe._replace(tree=tree, limits=[])))
