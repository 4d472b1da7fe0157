"""Pack a dataset once; shuffle in one kernel; gather and collate each batch in one more."""

import importlib
import typing

from . import compat as compat
from . import integrations as integrations
from .base import backends as _backends
from .capturing.steps import capture
from .epochs.items import DistributedSampler, RandomSampler
from .epochs.permutation import permutation
from .epochs.sampler import Sampler
from .integrations.register import register, status, unregister
from .pipeline.loader import Loader
from .pipeline.profile import profile
from .pipeline.shard_loader import ShardLoader
from .pipeline.suggest import suggest_budget
from .sources.graph_dicts import Graphs
from .sources.marking import deterministic
from .sources.wrappers import Convert, Ragged
from .stages.padding.unpadding import unpad
from .stages.transforms.views import Views
from .store.api import collate, load, pack, use
from .store.store import Store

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
    "Views",
    "capture",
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

# A pickle names these by their public paths, which stay when the files move. compat/ has Store's.
for _name in {*__all__} - {"Store"}:
    globals()[_name].__module__ = __name__

_backends.warn_of_no_extension()

if typing.TYPE_CHECKING:
    from . import lightning as lightning
    from . import pyg as pyg
else:

    def __getattr__(name: str) -> object:
        if name in ("lightning", "pyg"):  # on first use, since they import their namesakes
            return importlib.import_module(f".{name}", __name__)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
