"""The Triton kernels and their launchers. Importing this package imports Triton."""

from .collator import Collator
from .neighbor_sampler import NeighborSampler
from .operators import operator
from .permute import permute
from .sample import probe, sample

__all__ = ["Collator", "NeighborSampler", "operator", "permute", "probe", "sample"]
