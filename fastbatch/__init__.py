"""Pack a dataset once; shuffle in one kernel; gather and collate each batch in one more."""

import importlib
import typing

from .default import collate, use
from .loaders.loader import Loader
from .packing.pack import pack
from .sampling.permutation import permutation
from .sampling.sampler import Sampler
from .store import Store

__all__ = ["Loader", "Sampler", "Store", "collate", "pack", "permutation", "use"]
__version__ = "0.1.0"

if typing.TYPE_CHECKING:
    from . import pyg as pyg
else:

    def __getattr__(name: str) -> object:
        if name == "pyg":  # on first use, since it imports PyG
            return importlib.import_module(".pyg", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
