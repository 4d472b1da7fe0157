"""The C++ extension; or where it was not built or cannot load, its twin in Python."""

from __future__ import annotations

__all__ = ["WHY_ABSENT", "native"]

WHY_ABSENT = ""
try:
    import _fastbatch_cpu as native
except ImportError as error:
    from . import python as native

    WHY_ABSENT = str(error)
