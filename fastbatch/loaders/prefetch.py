"""Loads the next shards on a thread, and holds no more of them than was asked."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from ..kernels import cuda

T = TypeVar("T")

# A load cannot be interrupted. Past this, it is left to end by itself, and its result is dropped.
_PATIENCE_SECONDS = 2.0


class _Job(threading.Thread, Generic[T]):
    """One load, after the one before it. With a thread for each, none is ever left idle."""

    def __init__(
        self, work: Callable[[], T], after: threading.Thread | None, background: cuda.Background
    ) -> None:
        super().__init__(name="fastbatch-prefetch", daemon=False)
        self._work, self._after, self._background = work, after, background
        self.results: list[T] = []
        self.errors: list[BaseException] = []
        self._dropped = False

    def run(self) -> None:
        try:
            if self._after is not None:
                self._after.join()
                self._after = None
            torch.init_num_threads()  # or MKL would ignore set_num_threads here
            if not self._dropped:
                with self._background.working():
                    self.results.append(self._work())
        except BaseException as error:
            self.errors.append(error)
        finally:
            del self._work
            if self._dropped:
                self.drop()

    def drop(self) -> None:
        self._dropped = True
        self.results.clear()
        self.errors.clear()


class Prefetcher(Generic[T]):
    """Runs `works` in turn. The result in use and at most `ahead` others are alive."""

    def __init__(
        self,
        works: Iterable[Callable[[], T]],
        ahead: int,
        background: cuda.Background,
        after: threading.Thread | None,
    ) -> None:
        """`after` is what an earlier one's `close` returned."""
        self._works, self._ahead, self._background = iter(works), ahead, background
        self._jobs: collections.deque[_Job[T]] = collections.deque()
        self._last = after

    def take(self) -> T:
        """Wait for the next result, or raise its error. The one before has been released."""
        if not self._ahead:
            return next(self._works)()
        self._start()
        job = self._jobs[0]
        job.join()
        if job.errors:
            raise job.errors.pop()
        return job.results[0]

    def release(self) -> None:
        """Free the result in use, of which the caller holds nothing now, and start another."""
        if self._ahead:
            self._background.before_freeing()
            self._jobs.popleft().drop()
            self._start()

    def close(self) -> threading.Thread | None:
        """Free everything. Return the thread of a load that is taking too long to wait for."""
        if self._jobs:
            self._background.before_freeing()
        while self._jobs:
            self._jobs.pop().drop()
        last = self._last
        if last is not None and last.is_alive() and last is not threading.current_thread():
            last.join(_PATIENCE_SECONDS)
        return last if last is not None and last.is_alive() else None

    def _start(self) -> None:
        while len(self._jobs) <= self._ahead and (work := next(self._works, None)) is not None:
            job = _Job(work, self._last, self._background)
            self._jobs.append(job)
            job.start()
            self._last = job
