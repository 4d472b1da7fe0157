"""The C++ extension's twin in Python, for installs that had no compiler.

It has the same names and gives the same results, more slowly. Collating, sampling neighbours and
changing images are left out, since the torch backend does those. cpu/bindings.cpp and
cpu/kernels.h describe the arguments.
"""

from ..draws import streams_of as streams
from ..hashes import keys_of as keys
from .columns import catch_bus_errors, extremes, narrow, prefer_huge_pages, release
from .launch import Kernel, Launch, Launches, Outputs, Storages
from .plan import Plan, Planner
from .sample import fill, sample
from .watch import bound_checks, digests, same_checks, same_items, same_rows, set_tensor_layout

__all__ = [
    "Kernel",
    "Launch",
    "Launches",
    "Outputs",
    "Plan",
    "Planner",
    "Storages",
    "bound_checks",
    "catch_bus_errors",
    "digests",
    "extremes",
    "fill",
    "keys",
    "narrow",
    "prefer_huge_pages",
    "release",
    "same_checks",
    "same_items",
    "same_rows",
    "sample",
    "set_tensor_layout",
    "streams",
]
