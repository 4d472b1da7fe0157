"""The Triton kernels and their launchers. Importing this package imports Triton."""

from .collator import Collator
from .neighbor_sampler import NeighborSampler
from .permute import permute
from .sample import probe, sample

__all__ = ["Collator", "NeighborSampler", "permute", "probe", "sample"]
