"""fastbatch in the place of PyG's loaders, or inside them."""

from .integrations.pyg.collater import Collater
from .integrations.pyg.neighbors.loaders import LinkNeighborLoader, NeighborLoader
from .integrations.pyg.patch import register, status, unregister

__all__ = ["Collater", "LinkNeighborLoader", "NeighborLoader", "register", "status", "unregister"]

for _each in (Collater, LinkNeighborLoader, NeighborLoader, register, status, unregister):
    _each.__module__ = __name__  # by which a pickle names it
