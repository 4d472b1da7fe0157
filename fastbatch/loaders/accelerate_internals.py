"""The one use of a private part of Accelerate. tests/test_internals.py checks it."""

from __future__ import annotations

import sys

_SKIPPER = "accelerate.data_loader", "skip_first_batches"


def skips_batches() -> bool:
    """Call this in a property. Whether Accelerate reads it to rebuild us as a `DataLoader`."""
    frame = sys._getframe(2)
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == _SKIPPER
