"""Loads the next shards on a thread, and holds no more of them than was asked.

The code that opens saved shards makes tuples from lists. In CPython, `tuple(generator)` raises
`SystemError` if another thread, such as a memory profiler's, holds `gc.get_objects()` meanwhile.
"""

from __future__ import annotations

import collections
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

import torch

from ..kernels import cuda

T = TypeVar("T")

# A load cannot be interrupted. Past this, it is left to end by itself, and its result is dropped.
_PATIENCE_SECONDS = 2.0


_unfinished: weakref.WeakSet[threading.Event] = weakref.WeakSet()


def _end_all() -> None:
    """A forked child has none of the threads. It loads for itself what they had not."""
    for done in _unfinished:
        done.set()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_end_all)


class _Job(Generic[T]):
    """One load, after the one before it. With a thread for each, none is ever left idle."""

    def __init__(
        self, work: Callable[[], T], after: threading.Event | None, background: cuda.Background
    ) -> None:
        self.work = work
        self.results: list[tuple[T, cuda.Fence | None]] = []
        self.errors: list[BaseException] = []
        # Not Thread.join: after Ctrl-C in that, Python may take the thread for finished.
        self.done = threading.Event()
        _unfinished.add(self.done)
        self.thread = threading.Thread(
            target=self._run, args=(after, background), name="fastbatch-prefetch", daemon=False
        )
        self._dropped = False

    def drop(self) -> None:
        self._dropped = True
        self.results.clear()
        self.errors.clear()

    def _run(self, after: threading.Event | None, background: cuda.Background) -> None:
        try:
            if after is not None:
                after.wait()
            torch.init_num_threads()  # or MKL would ignore set_num_threads here
            if not self._dropped and threading.main_thread().is_alive():
                self.results.append(background.run(self.work))
        except BaseException as error:
            self.errors.append(error)
        finally:
            if self._dropped:
                self.drop()
            self.done.set()


class Prefetcher(Generic[T]):
    """Runs `works` in turn. The result in use and at most `ahead` others are alive."""

    def __init__(
        self,
        works: Iterable[Callable[[], T]],
        ahead: int,
        background: cuda.Background,
        after: threading.Event | None,
    ) -> None:
        """`after` is what an earlier one's `close` returned."""
        self._works, self._ahead, self._background = iter(works), ahead, background
        self._jobs: collections.deque[_Job[T]] = collections.deque()
        self._last = after
        self._threads: collections.deque[threading.Thread] = collections.deque(maxlen=ahead + 2)

    def take(self) -> T:
        """Wait for the next result, or raise its error. The one before has been released."""
        if not self._ahead:
            return next(self._works)()
        self._start()
        job = self._jobs[0]
        job.done.wait()
        if job.errors:
            raise job.errors.pop()
        if not job.results:  # the main thread has ended, or this is a forked child
            job.results.append((job.work(), None))
        self.use()
        return job.results[0][0]

    def use(self) -> None:
        """Let the current stream read the result in use, if there is one."""
        if self._jobs and self._jobs[0].results:
            self._background.note_reader()
            if (fence := self._jobs[0].results[0][1]) is not None:
                fence.join()

    def release(self) -> None:
        """Free the result in use, of which the caller holds nothing now, and start another."""
        if self._ahead:
            self._background.catch_up()
            self._jobs.popleft().drop()
            self._start()

    def close(self) -> threading.Event | None:
        """Free everything. If a load takes too long to wait for, return what says that it ended."""
        if self._jobs:
            self._background.catch_up()
        while self._jobs:
            self._jobs.pop().drop()
        self._background.close()
        # The garbage collector may close a pass on one of its own threads.
        waits = threading.current_thread() not in self._threads
        if self._last is not None and not self._last.wait(_PATIENCE_SECONDS * waits):
            return self._last
        for thread in self._threads if waits else ():
            thread.join()
        return None

    def _start(self) -> None:
        while len(self._jobs) <= self._ahead and (work := next(self._works, None)) is not None:
            job = _Job(work, self._last, self._background)
            self._jobs.append(job)
            job.thread.start()
            self._last = job.done
            self._threads.append(job.thread)
