"""Runs transforms on each sample in Python, and collates the results as the stock loader does."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from ..kernels.cpu import HOST
from ..kernels.draws import Draws, stream
from ..kernels.table import Plan
from ..schema.graph_support import graph_support, is_graph
from ..schema.misplaced import refuse_datasets
from ..schema.nodes import Assemble
from . import forms
from .forms import Form
from .known import describe

_GENERATORS = threading.RLock()


class Request(NamedTuple):
    """What follows the kernel's outputs, where a batch has such transforms."""

    draws: Draws
    each: Callable[[Tensor], Tensor] | None = None  # to pass every tensor through


class PerSample(NamedTuple):
    name: str
    value: Assemble  # of the batch before the steps
    form: Form
    steps: list[Any]
    word: int
    device: torch.device
    channels_last: bool
    follow_batch: list[str]
    exclude_keys: list[str]

    def assemble(self, outputs: list[Any], plan: Plan | None) -> object:
        draws, each = outputs[-1]
        samples = self._samples(self.value(outputs, plan))
        if not samples:
            raise ValueError(
                f"An empty batch has no shape after {describe(self.steps[0])}. Pass an index."
            )
        seeds = stream(draws.keys(len(samples), HOST), self.word).tolist()
        with generators_kept(), HOST:
            batch = self._collated(list(map(self._transformed, samples, seeds)))

        def placed(tensor: Tensor) -> Tensor:
            last = self.channels_last and tensor.dim() == 4
            tensor = tensor.to(
                self.device, memory_format=torch.channels_last if last else torch.preserve_format
            )
            return tensor if each is None else each(tensor)

        return _mapped(placed, batch)

    def _samples(self, batch: Any) -> list[Any]:
        if isinstance(batch, Tensor):
            return [forms.restored(row, self.form) for row in batch.cpu()]
        if is_graph(batch):
            return batch.cpu().to_data_list()
        if self.form in ("PIL", "Image"):
            return [forms.restored(each, self.form) for each in batch]
        return [each.clone() if is_graph(each) else each for each in batch]

    def _transformed(self, sample: Any, key: int) -> Any:
        seed(key)
        for step in self.steps:
            try:
                sample = step(sample)
            except Exception as error:
                raise ValueError(
                    f"{describe(step)} fails on a sample of {self.name}, which it is given as "
                    f"{_outline(sample)}: {type(error).__name__}: {error}"
                ) from error
        return forms.stored(sample, "PIL") if forms.form_of(sample) == "PIL" else sample

    def _collated(self, samples: list[Any]) -> Any:
        first = samples[0]
        first = [*first.values()] if isinstance(first, Mapping) else first
        parts = first if isinstance(first, list | tuple) else [first]
        for graph in filter(is_graph, parts):
            refuse_datasets(graph, f"After its transforms, a field of {self.name}", {})
        try:
            if any(map(is_graph, parts)):
                return graph_support().stock_collate(samples, self.follow_batch, self.exclude_keys)
            return default_collate(samples)
        except (TypeError, RuntimeError) as error:
            raise ValueError(
                f"After its transforms, {self.name} cannot be collated: {error}"
            ) from error


def _mapped(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Replace each tensor of a batch that the stock collation has just made."""
    if isinstance(batch, Tensor):
        return function(batch)
    if is_graph(batch):
        return batch.apply(lambda value: function(value) if isinstance(value, Tensor) else value)
    if isinstance(batch, MutableMapping | list):
        for key in list(batch) if isinstance(batch, Mapping) else range(len(batch)):
            batch[key] = _mapped(function, batch[key])
    elif hasattr(batch, "_fields"):
        return type(batch)(*(_mapped(function, item) for item in batch))
    return batch


def seed(key: int) -> None:
    """Seed the global generators of Python, NumPy and torch's CPU, each in its own way."""
    low, high = key & 2**32 - 1, key >> 32 & 2**32 - 1
    random.seed(key % 2**64)
    torch.default_generator.manual_seed(low)  # it uses 32 bits
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(high)


@contextlib.contextmanager
def generators_kept() -> Iterator[None]:
    """Put back what `seed` changes, so that the training loop's own draws go on as they would."""
    with _GENERATORS:
        numpy = sys.modules.get("numpy")
        states = random.getstate(), torch.get_rng_state(), numpy and numpy.random.get_state()
        try:
            yield
        finally:
            random.setstate(states[0])
            torch.set_rng_state(states[1])
            if numpy:
                numpy.random.set_state(states[2])


def _outline(sample: Any) -> str:
    if isinstance(sample, Tensor):
        return f"a tensor of {sample.dtype}{list(sample.shape)}"
    return repr(sample) if is_graph(sample) else f"an object of the class {type(sample).__name__}"
