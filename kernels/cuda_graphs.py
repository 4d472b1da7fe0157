"""The calls into `torch.cuda` that try a step out and capture it. tests/capturing runs them."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from . import torch_internals


@contextlib.contextmanager
def on_capture_stream(device: torch.device) -> Iterator[None]:
    """Go on with the current stream's work on one that can be captured, and then come back.

    Each waits for the other, so both may use and free whatever either has allocated.
    """
    current, side = torch.cuda.current_stream(device), _capture_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)


@contextlib.contextmanager
def captured(beside: torch.cuda.CUDAGraph | None) -> Iterator[torch.cuda.CUDAGraph]:
    """Capture the current stream, in the memory of another graph. Other threads are left alone."""
    graph, pool = (
        torch.cuda.CUDAGraph(),
        beside.pool() if beside else torch.cuda.graph_pool_handle(),
    )
    _capture_nothing()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        yield graph
    finally:
        if not (ended := _ended(graph)):
            torch_internals.stop_allocating_from(pool)
        _capture_nothing()
    if not ended:
        raise RuntimeError("CUDA could not make a graph of these operators.")


def _capture_nothing() -> None:
    """Clear what torch keeps for the current stream.

    Some releases free the stream's cuBLAS workspace with any of its graphs, though others use it.
    There this frees it now, so that the next capture has one in its own memory. Other releases go
    on as if in a capture that has failed, until another has ended.
    """
    (empty := torch.cuda.CUDAGraph()).capture_begin(capture_error_mode="thread_local")
    _ended(empty)
    empty.reset()


def _ended(graph: torch.cuda.CUDAGraph) -> bool:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            return False
    return True


@contextlib.contextmanager
def no_waits() -> Iterator[None]:
    """Make an operator raise where it would wait for a GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def same_draws_after(device: torch.device) -> AbstractContextManager[object]:
    """Put the generators of the CPU and of this device back afterwards."""
    return torch.random.fork_rng([device])


@functools.cache  # one for each GPU, since cuBLAS keeps a workspace for each stream
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
