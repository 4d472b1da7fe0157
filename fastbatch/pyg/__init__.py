"""fastbatch inside PyG's and torch's own loaders."""

from .collater import Collater
from .patch import register, status, unregister

__all__ = ["Collater", "register", "status", "unregister"]
