"""Has torch's workers run the steps that are left to Python.

The kernels stay in this process. Each batch is begun ahead of its turn, its samples go through a
worker, and it is finished here when it is asked for.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from multiprocessing import connection
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader, Dataset

from ..base.arguments import warn
from ..epochs.replay import MOST_AHEAD
from ..kernels.torch_internals import end_workers, persistent_iterator, workers_of
from ..stages.stage import Later
from .hooks import Pass
from .spawning import Spawned

Function: TypeAlias = Callable[[Any], Any]
Jobs: TypeAlias = list[tuple[int, Any]]  # each with the number of its function


class _Functions(Dataset[Any]):
    def __init__(self, functions: Sequence[Function]) -> None:
        self.functions = functions

    @functools.cached_property
    def _spawned(self) -> Spawned:
        functions: Sequence[Any] = self.functions
        return Spawned(functions, [tensor for each in functions for tensor in each.tensors()])

    def __reduce__(self) -> tuple[Any, ...]:
        return _Functions, (self._spawned,)

    def __getitem__(self, jobs: Jobs) -> list[Any]:
        return [self.functions[number](job) for number, job in jobs]


class _Feed:
    """A sampler that a persistent `DataLoader` keeps, whose jobs are those of each pass in turn."""

    jobs: Iterator[_Pickled] = iter(())

    def __iter__(self) -> Iterator[_Pickled]:
        return self.jobs


class _Pickled:
    """Arrives as its value. A queue's own thread would drop what it cannot send, and so hang us."""

    def __init__(self, value: object) -> None:
        self._bytes = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> tuple[Any, ...]:
        return ForkingPickler.loads, (self._bytes,)


class Workers:
    def __init__(self, options: dict[str, Any]) -> None:
        """`options` are `DataLoader`'s, which checks them now."""
        self.options = options
        self._idle: list[DataLoader[Any]] = []  # whose workers persist
        loader = self._loader(())
        if loader.num_workers * (loader.prefetch_factor or 0) > MOST_AHEAD:
            raise ValueError(f"num_workers * prefetch_factor must be at most {MOST_AHEAD:,}.")

    def batches(self, begin: Callable[..., Any], each: Iterable[Any]) -> Pass:
        """Yield the batch that `begin` begins for each tuple of arguments."""
        begun = _begun(begin, each)
        if (first := next(begun, None)) is None:
            return
        functions, begun = [function for function, _ in first.jobs], itertools.chain([first], begun)
        if not functions:
            warn(
                "The transform has a generator of its own or data on a GPU, so it gets no workers."
            )
            yield from (later.finish(_alone(later)) for later in begun)
            return
        waiting: collections.deque[Later] = collections.deque()

        def jobs() -> Generator[_Pickled, None, None]:
            for later in begun:
                waiting.append(later)  # after an edit, it may be of a store that they do not have
                is_theirs = [function for function, _ in later.jobs] == functions
                yield _Pickled([(at, job) for at, (_, job) in enumerate(later.jobs) if is_theirs])

        loader = self._take(functions)
        generator: Any = loader.generator  # from which new workers get their seeds
        generator.manual_seed(first.jobs[0][1].draws.of_batch().key)
        feed: Any = loader.sampler
        feed.jobs = fed = jobs()
        with contextlib.closing(fed):  # torch's iterator keeps it, and so would keep itself
            iterator = iter(loader)
            try:
                for results in iterator:
                    later = waiting.popleft()
                    yield later.finish(iter(results) if results else _alone(later))
            except GeneratorExit:
                self._keep(loader)
                raise
            except Exception as error:
                _end(iterator, error)
                raise
        self._keep(loader)

    def _keep(self, loader: DataLoader[Any]) -> None:
        self._idle[:] = [loader] * loader.persistent_workers

    def _take(self, functions: Sequence[Function]) -> DataLoader[Any]:
        if self._idle:
            loader = self._idle.pop()
            alive = all(worker.is_alive() for worker in workers_of(persistent_iterator(loader)))
            if alive and getattr(loader.dataset, "functions", None) == functions:
                return loader
        return self._loader(functions)

    def _loader(self, functions: Sequence[Function]) -> DataLoader[Any]:
        # With a generator of its own, it leaves the training's random numbers as they are.
        own = {"sampler": _Feed(), "collate_fn": _Pickled, "generator": torch.Generator()}
        return DataLoader(_Functions(functions), None, **own, **self.options)  # type: ignore[arg-type]


def _end(iterator: object, error: Exception) -> None:
    """A dying worker closes its connections before the signal of its death arrives.

    Torch would raise for the first, and then again in whatever code handles that error.
    """
    workers, is_cut_off = workers_of(iterator), isinstance(error, EOFError | OSError)
    try:
        ended = is_cut_off and connection.wait([worker.sentinel for worker in workers], 1)
    finally:
        end_workers(iterator)
    if ended or (is_cut_off and any(worker.exitcode for worker in workers)):
        codes = [worker.exitcode for worker in workers]
        raise RuntimeError(f"A worker exited unexpectedly. The exit codes are {codes}.") from error


def _begun(begin: Callable[..., Later], each: Iterable[Any]) -> Iterator[Later]:
    """An error waits for its batch's turn, so that the earlier batches are not lost."""
    try:
        yield from itertools.starmap(begin, each)
    except Exception as error:

        def fail(results: object, error: Exception = error) -> None:
            raise error

        yield Later([], fail)


def _alone(later: Later) -> Iterator[Any]:
    return (function(job) for function, job in later.jobs)
