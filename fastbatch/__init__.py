"""Pack a dataset once; shuffle in one kernel; gather and collate each batch in one more."""

from .default import collate, use
from .loaders.loader import Loader
from .packing.pack import pack
from .sampling.permutation import permutation
from .sampling.sampler import Sampler
from .store import Store

__all__ = ["Loader", "Sampler", "Store", "collate", "pack", "permutation", "use"]
__version__ = "0.1.0"
