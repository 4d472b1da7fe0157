"""fastbatch inside PyG's and torch's own loaders, and all else that knows PyG's private fields."""

from .collater import Collater
from .patch import register, status, unregister

__all__ = ["Collater", "register", "status", "unregister"]
