"""Shows how far a slow read has come."""

from __future__ import annotations

import sys
import time

_SLOW_SECONDS = 2.0


class Progress:
    """A bar on stderr, once reading has proved slow."""

    def __init__(self, total: int, doing: str = "Packing", unit: str = "samples") -> None:
        self._doing, self._unit = doing, unit
        self._total, self._done, self._shown = total, 0, False
        self._due = time.monotonic() + _SLOW_SECONDS

    def __enter__(self) -> Progress:
        return self

    def advance(self, samples: int) -> None:
        self._done += samples
        if time.monotonic() >= self._due:
            self._draw("")

    def __exit__(self, *error: object) -> None:
        if self._shown:
            self._draw("\n")

    def _draw(self, end: str) -> None:
        bar = "#" * (20 * self._done // self._total)
        text = f"\r{self._doing} [{bar:<20}] {self._done:,}/{self._total:,} {self._unit}"
        print(text, end=end, file=sys.stderr, flush=True)
        # A log file keeps every redraw.
        self._shown, self._due = True, time.monotonic() + (0.2 if sys.stderr.isatty() else 10)
