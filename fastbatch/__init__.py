"""Pack a dataset once; shuffle in one kernel; gather and collate each batch in one more."""

import importlib
import typing

from . import compat as compat
from .api import collate, load, pack, use
from .base import backends as _backends
from .loaders.loader import Loader
from .loaders.profile import profile
from .loaders.shards import ShardLoader
from .loaders.suggest import suggest_budget
from .packing.graph_dicts import Graphs
from .packing.marking import deterministic
from .packing.wrappers import Convert, Ragged
from .padding.unpadding import unpad
from .patch import register, status, unregister
from .sampling.items import DistributedSampler, RandomSampler
from .sampling.permutation import permutation
from .sampling.sampler import Sampler
from .store import Store

__all__ = [
    "Convert",
    "DistributedSampler",
    "Graphs",
    "Loader",
    "Ragged",
    "RandomSampler",
    "Sampler",
    "ShardLoader",
    "Store",
    "collate",
    "deterministic",
    "load",
    "pack",
    "permutation",
    "profile",
    "register",
    "status",
    "suggest_budget",
    "unpad",
    "unregister",
    "use",
]
__version__ = "0.1.0"

_backends.warn_of_no_extension()

if typing.TYPE_CHECKING:
    from . import lightning as lightning
    from . import pyg as pyg
else:

    def __getattr__(name: str) -> object:
        if name in ("lightning", "pyg"):  # on first use, since they import their namesakes
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
