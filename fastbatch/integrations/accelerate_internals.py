"""The one use of a private part of Accelerate. tests/test_internals.py checks it."""

from __future__ import annotations

import sys

_SKIPPER = "accelerate.data_loader", "skip_first_batches"


def skips_batches() -> bool:
    """Call this in a property. Whether Accelerate reads it to rebuild us as a `DataLoader`."""
    frame = sys._getframe(2)
    # Between the two may be a comprehension, and a wrapper's `__getattr__`.
    while frame.f_code.co_name in ("<dictcomp>", "__getattr__") and frame.f_back is not None:
        frame = frame.f_back
    return (frame.f_globals.get("__name__"), frame.f_code.co_name) == _SKIPPER
