"""Every use of a private part of torch, and what differs between its releases.

tests/test_internals.py says what each relies on. This file lies in the lowest layer because every
layer needs some of it.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, UntypedStorage
from torch.utils.data import DataLoader
from torch.utils.data._utils import collate, fetch, pin_memory
from torch.utils.data.dataloader import _BaseDataLoaderIter

if TYPE_CHECKING:
    from multiprocessing.process import BaseProcess

AnyLoader: TypeAlias = DataLoader[Any]

# The public functions cost a Python frame or more, and these run for every batch.
is_tracing: Callable[[], bool] = torch._C._is_tracing
version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
# Only builds for a GPU have these three.
_c = vars(torch._C)
current_device_index: Callable[[], int] = _c.get("_cuda_getDevice")  # type: ignore[assignment]
current_raw_stream: Callable[[int], int] = _c.get("_cuda_getCurrentRawStream")  # type: ignore[assignment]
is_capturing: Callable[[], bool] = _c.get("_cuda_isCurrentStreamCapturing")  # type: ignore[assignment]

LIBRARY = torch._C.__file__  # which links to the GPU's runtime
# An older compiler cannot take an operator that writes a list of tensors, and merges two calls that
# differ only in an empty tensor.
COMPILES_SIDE_EFFECTS = torch.__version__ >= "2.6"
# An older allocator of pinned memory breaks a capture, or reuses what the graph will read.
PINS_IN_CAPTURE = torch.__version__ >= "2.11"
_swap: Any = getattr(UntypedStorage, "_swap_data_ptr_", None)  # from torch 2.12 on
TAKES_MEMORY = _swap is not None
_TAKES_LISTS = torch.__version__ >= "2.5"
VERSION_ATTRIBUTE = "_version"  # for C++
collate_rules = collate.default_collate_fn_map


def allocator(device: torch.device) -> Callable[..., Tensor] | None:
    """`empty(sizes, strides, dtype)` of torch's own compiled code: half the time of the public."""
    return getattr(getattr(torch._C._dynamo, "guards", None), f"_empty_strided_{device.type}", None)


def stop_allocating_from(pool: object) -> None:
    """Of a capture that has failed, if torch has not done so."""
    with contextlib.suppress(RuntimeError):
        _c["_cuda_endAllocateToPool"](current_device_index(), pool)


def increment_versions(tensors: list[Tensor]) -> None:
    """Before torch 2.5, it takes one tensor at a time."""
    for each in (tensors,) if _TAKES_LISTS else tensors:
        torch.autograd.graph.increment_version(each)


def hidden_from_compiler(batches: Any) -> Iterator[Any]:
    """Keep compiled code that calls `next` on this generator from tracing what makes a batch.

    Depending on its release, the compiler fails on plans or miscompiles calls into the extension.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):  # which costs nothing for each batch
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(batches.gi_code, frames._FrameExecStrategy(skip, skip))
        return batches

    def step(_: None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(lambda: next(batches))()
        return next(batches)

    return map(step, itertools.repeat(None))


def is_device_error(error: Exception) -> bool:
    """Before torch 2.8, one that is not about memory is a plain `RuntimeError`."""
    kinds = torch.OutOfMemoryError, getattr(torch, "AcceleratorError", torch.OutOfMemoryError)
    return isinstance(error, kinds) or str(error).startswith(("CUDA error", "HIP error"))


def address_of(item: Tensor | UntypedStorage) -> int:
    """Of the C++ object behind it, and not of its data."""
    return item._cdata


def holders_of(storage: UntypedStorage) -> int:
    """How many tensors lie in the storage."""
    return torch._C._storage_Use_Count(storage._cdata) - 1  # less its Python object


def take_memory(storage: UntypedStorage) -> UntypedStorage:
    """Return a new owner of a storage's memory, which then stays even if the storage moves.

    The storage keeps its address, and cannot be resized until `return_memory`. One in shared memory
    stays its own owner: torch would else take it for private, and it has no reason to move.
    """
    if not TAKES_MEMORY or storage.is_shared():
        return storage
    owner = storage[:]  # a slice has the same bytes, and keeps what it is cut from alive
    spare = owner[:]
    _swap(storage, spare)
    _swap(owner, spare)
    return owner


def return_memory(storage: UntypedStorage, owner: UntypedStorage, known: int) -> None:
    """Undo `take_memory`, unless the storage has moved. `known` of its tensors are our own."""
    if owner is not storage and owner.data_ptr() == storage.data_ptr():
        spare = UntypedStorage(0)
        _swap(owner, spare)
        _swap(storage, spare)
        # It is resizable again, which torch forbids if one of the views is a NumPy array.
        if holders_of(storage) > known + 1 and "numpy" in sys.modules:
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """A sparse tensor's indices, and then its values, even if it is not coalesced."""
    if tensor.layout == torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def hold_gpu(cycles: int) -> None:
    """Keep the current stream busy, as a benchmark does while it queues its work."""
    torch.cuda._sleep(cycles)


class IteratorPatch:
    """Makes the iterators of `DataLoader` or a subclass, however and whenever it was imported."""

    def __init__(
        self, cls: type[AnyLoader], make: Callable[[IteratorPatch, AnyLoader], object]
    ) -> None:
        self._cls, self._make = (
            cls,
            lambda loader: make(self, loader),
        )  # a function, so that it binds
        self._applied = False
        self._before: Any = None
        vars(self._make)["patch"] = self

    def apply(self) -> None:
        if not self._applied:
            self._applied, self._before = True, vars(self._cls).get("_get_iterator")
            self._cls._get_iterator = self._make  # type: ignore[method-assign, assignment]

    def undo(self) -> None:
        """It stays in place if another library has wrapped it."""
        if vars(self._cls).get("_get_iterator") is self._make:
            del self._cls._get_iterator
            self._applied = False
            if self._before is not None:
                self._cls._get_iterator = self._before  # type: ignore[method-assign]

    def reaches(self, loader: AnyLoader) -> bool:
        return type(loader)._get_iterator is self._make

    def is_overridden(self, loader: AnyLoader) -> bool:
        """Whether the loader's class has a method of its own, which may call this one."""
        return type(loader)._get_iterator is not self._cls._get_iterator

    def stock(self, loader: AnyLoader) -> _BaseDataLoaderIter:
        """The iterator that the loader would have made with no such patch."""
        make = self._before or super(self._cls, type(loader))._get_iterator  # type: ignore[misc]
        other = vars(make).get("patch")
        return other.stock(loader) if isinstance(other, IteratorPatch) else make(loader)


def persistent_iterator(loader: AnyLoader) -> object:
    """The one that a loader with persistent workers has kept, or None."""
    return loader._iterator


def workers_of(iterator: Any) -> list[BaseProcess]:
    return iterator._workers


def end_workers(iterator: Any) -> None:
    """Wait for them to end. Torch then raises no error for any of them from its signal handler."""
    iterator._shutdown_workers()
    for worker in workers_of(iterator):  # an older torch does not wait for one that it terminates
        worker.join(5)


class SamplerIterator(_BaseDataLoaderIter):
    """Takes indices from a loader's sampler exactly when torch would.

    The base class draws the workers' seed as for any loader. With workers, torch reads the sampler
    ahead, which decides where its random numbers fall among the model's.
    """

    def __init__(self, loader: AnyLoader) -> None:
        super().__init__(loader)
        self.pins, self.has_workers = self._pin_memory, loader.num_workers > 0
        self._depth = loader.num_workers * (loader.prefetch_factor or 0)
        self._ahead: collections.deque[list[int]] = collections.deque()
        if self._depth:
            self._reset(loader, first_iter=True)

    @property
    def seed(self) -> int:
        """The one that torch has drawn for the workers."""
        return int(self._base_seed)

    def next_indices(self) -> list[int]:
        if not self._depth:
            indices = self._next_index()
        elif self._ahead:
            indices = self._ahead.popleft()
            self._read_ahead()
        else:
            raise StopIteration
        self._num_yielded += 1
        return indices

    def stock_batch(self, indices: list[int]) -> object:
        batch = fetch._MapDatasetFetcher(self._dataset, True, self._collate_fn, False).fetch(
            indices
        )
        return pin_memory.pin_memory(batch) if self.pins else batch

    def _reset(self, loader: AnyLoader, first_iter: bool = False) -> None:
        super()._reset(loader, first_iter)
        self._ahead.clear()
        for _ in range(self._depth):
            self._read_ahead()

    def _read_ahead(self) -> None:
        with contextlib.suppress(StopIteration):
            self._ahead.append(self._next_index())


class MappedIterator(Iterator[object]):
    """A stock iterator, with a function applied to its batches."""

    def __init__(self, stock: _BaseDataLoaderIter, function: Callable[[object], object]) -> None:
        self._stock, self._function = stock, function

    def __next__(self) -> object:
        return self._function(next(self._stock))

    def __len__(self) -> int:
        return len(self._stock)

    def _reset(self, loader: AnyLoader) -> None:
        self._stock._reset(loader)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling it may do more than its `forward`."""
    return bool(module._forward_hooks or module._forward_pre_hooks)
