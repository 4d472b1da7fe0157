"""What scripts and frameworks expect of a `DataLoader`, for loaders that are none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from operator import contains, delitem, getitem, setitem
from typing import Any, TypeAlias

from torch import Tensor
from torch.utils.data import TensorDataset

from ..base.arguments import Indices, Requested, is_array
from ..base.libraries import is_sparse_matrix, is_tensordict
from ..epochs.sampler import Sampler, one_pass
from ..kernels import cpu
from ..kernels.draws import Draws
from ..kernels.torch_internals import hidden_from_compiler
from ..schema.containers import is_record
from ..sources.reading import is_columns, is_map_style, is_store
from ..store.adapter import worker_options
from ..store.api import pack
from . import batch_transforms

Collate: TypeAlias = Callable[..., object]  # of indices, and perhaps their draws
NO_COLLATE_FN = (
    "{} does not take collate_fn=. Batches are those of the stock collation: pass batch_transform= "
    "to change them."
)


class _Default(int):
    """`DataLoader`'s batch size of 1, where nobody has asked for it."""


DEFAULT_SIZE = _Default(1)


class SizedIterator(itertools.chain[Any]):
    """A generator of batches, with its loader's length. `next` costs no Python."""

    _batches: Any
    _length: Callable[[], int]

    @classmethod
    def of(cls, batches: Iterator[object], length: Callable[[], int]) -> Iterator[Any]:
        made = cls(hidden_from_compiler(batches))
        made._batches, made._length = batches, length
        return made

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    def close(self) -> None:
        self._batches.close()


class Columns:
    """A tuple or a mapping of columns, but as long as the number of samples."""

    def __init__(self, columns: object, length: int) -> None:
        self.__wrapped__, self._length = columns, length

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # so that it passes for a tuple, or a dict
        return type(self.__wrapped__)

    def __len__(self) -> int:
        return self._length

    def __or__(self, other: object) -> Any:
        return self.__wrapped__ | unwrapped(other)

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__

    def __getitems__(self, indices: list[int]) -> Requested:
        return Requested(self.__wrapped__, indices)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ is unwrapped(other) or bool(self.__wrapped__ == unwrapped(other))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return as_dataset, (self.__wrapped__, self._length)


def _forwarded(function: Callable[..., object]) -> Callable[..., object]:
    return lambda self, *arguments: function(self.__wrapped__, *arguments)


for _each in (iter, reversed, hash, repr, contains, getitem, setitem, delitem):
    setattr(Columns, f"__{_each.__name__}__", _forwarded(_each))


class _ColumnTuple(Columns, tuple[Any, ...]):
    """A true tuple as well, for `+` and for functions such as `torch.stack`."""

    def __new__(cls, columns: Any, length: int) -> _ColumnTuple:
        return tuple.__new__(cls, columns)


def as_dataset(data: Any, length: int) -> Any:
    """`data`, unless it is columns."""
    unsized = is_sparse_matrix(data) or (is_record(data) and not is_tensordict(data))
    if unsized or (is_columns(data) and len(data) != length):
        return (_ColumnTuple if isinstance(data, tuple) else Columns)(data, length)
    return data


def unwrapped(data: Any) -> Any:
    return data.__wrapped__ if issubclass(type(data), Columns) else data


class Batches:
    """A `Sampler`'s batches as lists, like those of torch's `BatchSampler`."""

    sampler: Sampler
    batch_size: int
    drop_last: bool

    def __init__(self, sampler: Sampler) -> None:
        object.__setattr__(self, "sampler", sampler)
        for name in ("batch_size", "drop_last"):
            object.__setattr__(self, name, getattr(sampler, name))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"batch_sampler.{name} cannot be set. Make a new Loader.")

    def __len__(self) -> int:
        return len(self.sampler.__epoch__())

    def set_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)

    def __iter__(self) -> Iterator[list[int]]:
        return one_pass(self.sampler, lambda run: map(Tensor.tolist, cpu.batches_of(run)))


class Deferred:
    """A loader's own pass as a batch sampler. Each item is a function that makes the batch.

    So a `DataLoader` that is built on it has the loader's draws, epochs and state, and pays nothing
    for the batches that it skips.
    """

    def __init__(self, loader: Any, batches: Callable[[], Iterator[object]]) -> None:
        self._loader, self._batches = loader, batches

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[object]:
        return self._batches()

    def set_epoch(self, epoch: int) -> None:
        self._loader.set_epoch(epoch)


class CollateFn:
    """Makes a loader's batch of samples that were read from its `dataset`.

    Accelerate's `skip_first_batches`, for one, rebuilds a loader as a `DataLoader` with this.
    """

    def __init__(self, loader: object, collate: Callable[[Any], object]) -> None:
        self.loader, self._collate = loader, collate

    def __call__(self, samples: object) -> Any:
        return self._collate(samples)


def guarded(collate: Collate, data: object, n: int) -> Collate:
    """Return `collate`, refusing what the stock loader would not take for positions."""
    # A dataset may take a tuple for a key. A list in the place of an index means more rows.
    keyed = is_map_style(data) and not is_columns(data) and not is_store(data)
    nests = not keyed or isinstance(data, Tensor | TensorDataset) or is_array(data)

    def checked(indices: Indices, *draws: Draws) -> object:
        first: object = indices[0] if isinstance(indices, list | tuple) and indices else 0
        rows = isinstance(first, list | range) or getattr(first, "ndim", 0) > 0
        try:
            if (rows and not nests) or (isinstance(first, tuple) and keyed):
                raise TypeError(f"It gave {first!r}.")
            return collate(indices, *draws)
        except StopIteration as error:  # which would pass for the end of the epoch
            raise RuntimeError("A transform raised StopIteration.") from error
        except (IndexError, TypeError) as error:
            if "earlier" in str(error):  # a kernel's flag
                raise
            raise type(error)(
                f"The sampler must yield positions, from 0 to {n - 1}. {error} If the "
                "dataset goes by other keys, pass Subset(dataset, keys), and sample from that."
            ) from None

    return checked


def check_options(name: str, transform: object, options: dict[str, Any]) -> dict[str, Any]:
    """Leave only `pack`'s in `options`, and return those about workers."""
    if options.pop("collate_fn", None) is not None:
        raise TypeError(NO_COLLATE_FN.format(name))
    batch_transforms.check(transform)
    workers = worker_options(options)
    if unknown := sorted(options.keys() - set(pack.__kwdefaults__ or ())):
        raise TypeError(f"{name} got unexpected arguments: {', '.join(unknown)}.")
    for key in ("follow_batch", "exclude_keys", "pairwise"):  # they are read again later
        if isinstance(options.get(key), Iterator):
            options[key] = list(options[key])
    return workers
