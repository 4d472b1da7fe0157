"""fastbatch inside PyG's and torch's own loaders."""

from .integrations.pyg.collater import Collater
from .integrations.pyg.patch import register, status, unregister

__all__ = ["Collater", "register", "status", "unregister"]

for _each in (Collater, register, status, unregister):
    _each.__module__ = __name__  # by which a pickle names it
