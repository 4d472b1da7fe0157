"""Finds the store that can stand in for a `DataLoader`, or the reason that none can."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from ...base import memory
from ...base.arguments import is_pandas, warn
from ...kernels.cpu import HOST
from ...kernels.torch_internals import AnyLoader
from ...schema.builder import Options
from ...sources import stock
from ...sources.reading import Leaf, leaves, read
from ...sources.watching.parts import Part, Untouched, joined
from ...store.building import Target, build
from ...store.store import Store, store_of
from .costs import Account, Costs, TooCostlyError, Usage
from .rules import Look, NotServedError, Rules, Source, attached

# All that a worker_init_fn may name if it only seeds generators, which served samples do not use.
_SEEDING = {"torch", "np", "numpy", "random", "cuda", "int", "get_state"}
_SEEDING |= {"seed", "initial_seed", "manual_seed", "manual_seed_all"}


class _Packed:
    """The outcome of packing some sources: a store, or why there is none."""

    def __init__(self, store: Store | None, reason: str = "") -> None:
        self.store, self.reason = store, reason


class _View(NamedTuple):
    """A loader's part of a store."""

    packed: _Packed
    rows: Tensor | None
    store: Store | None


class _LoaderState:
    """Keeps a loader's store for as long as the loader lives."""

    view: _View | None = None
    latest: Usage | None = None
    before: Usage | None = None  # the latest pass that took a batch, until `latest` does


class Request(NamedTuple):
    """What a loader needs now. Equal keys mean equal samples and options."""

    key: tuple[object, ...]
    sources: list[Source]
    rows: Tensor | None  # of the sources, end to end
    options: Options
    leaves: list[tuple[Source, int]]  # each wrapped dataset, and where its source starts
    places: list[Tensor | None]  # of each one's samples in the loader's dataset
    copy: bool  # whether the store must share no tensor
    dataset: object

    def untouched(self) -> Untouched:
        """Return the check of a batch's indices."""
        return joined(
            [
                Part(source.untouched, source.rows, places)
                for (source, _), places in zip(self.leaves, self.places, strict=True)
            ]
        )


class Server:
    """The stores behind one call of `register`."""

    def __init__(
        self, rules: Rules, device: torch.device | None, freeze: bool, augment: bool = False
    ) -> None:
        self.rules, self.device, self.freeze, self.augment = rules, device, freeze, augment
        self._warned: set[str] = set()
        self._account = Account()
        self._packed: weakref.WeakValueDictionary[object, _Packed] = weakref.WeakValueDictionary()

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    def pays(self, loader: AnyLoader) -> bool:
        """Whether the loader's next pass is expected to be long enough for a look."""
        return self._usage(loader).pays(_history(loader))

    def begin(self, loader: AnyLoader) -> tuple[Usage, bool]:
        """Return the record of a new pass, and whether it should start with a look."""
        self._require_stock(loader)
        held, usage, before = attached(loader, _LoaderState), self._usage(loader), _history(loader)
        held.latest, held.before, usage.is_reused = usage, before, before is not None
        unknown = before is None and held.view is None
        return usage, usage.pays(before) and not (unknown and usage.waits())

    def serve(
        self,
        loader: AnyLoader,
        before_packing: Callable[[], None] = lambda: None,
        thorough: bool = False,
    ) -> tuple[Store, Request]:
        """Return a store of the loader's dataset, or raise `NotServedError`.

        Unless the look is `thorough`, a batch is right only if the request finds it untouched.
        """
        held = attached(loader, _LoaderState)
        view, held.view = held.view, None
        thorough = thorough or loader.num_workers > 0
        request = self.request(loader, before_packing, thorough)
        if (known := self._packed.get(request.key)) is None or known.store is None:
            if known is None:
                before_packing()
            if not thorough:  # a store or a refusal is for all samples, so its key must be too
                request = self.request(loader, before_packing, thorough=True)
        packed = self._packed.get(request.key)
        if packed is None:
            view = None  # frees the outdated store first
            packed = self._packed[request.key] = self._pack(request, loader.collate_fn)
            if len(request.sources) == 1 and (stores := request.sources[0].stores) is not None:
                stores.append(packed)
        if view is None or view.packed is not packed or not _same_rows(view.rows, request.rows):
            whole = packed.store
            part = whole if whole is None or request.rows is None else whole.subset(request.rows)
            view = _View(packed, request.rows, part)
        held.view = view
        if view.store is None:
            raise NotServedError(packed.reason)
        return view.store, request

    def request(
        self, loader: AnyLoader, before_packing: Callable[[], None], thorough: bool = False
    ) -> Request:
        self._require_stock(loader)
        look = Look(self.freeze, before_packing, thorough, self.augment, self.device)
        # Workers have their own copy of the dataset, which no later edit reaches.
        copy = loader.num_workers > 0 and self.rules.shares_tensors
        try:
            options = self.rules.options(loader, self.freeze)
            options = options._replace(augment="known") if self.augment else options
            with torch.inference_mode(False):
                _require_positions(loader.dataset)
                found = list(leaves("The dataset", Leaf(loader.dataset, None, None)))
                look = look._replace(shares=len(found) == 1 and not copy)
                each = [self.rules.source_of(f.dataset, f.rows, look) for f in found]
                distinct, rows, starts = _joined(each, places := [leaf.places for leaf in found])
        except (NotServedError, TooCostlyError, Warning):
            raise
        except Exception as error:  # whatever it is, the stock loader may not mind
            raise NotServedError(f"The dataset could not be examined: {error!r}.") from error
        key = *(source.versions for source in distinct), options, torch.get_default_dtype(), copy
        wrapped = list(zip(each, starts, strict=True))
        return Request(key, distinct, rows, options, wrapped, places, copy, loader.dataset)

    def _usage(self, loader: AnyLoader) -> Usage:
        try:
            costs, length = self.rules.costs_of(loader.dataset, self.freeze), len(loader.dataset)  # type: ignore[arg-type]
        except Exception:  # `serve` will say what is wrong with it
            costs, length = Costs(0, 0, 0, None), 0
        return Usage(self._account, loader, costs, length, self.device)

    def _pack(self, request: Request, collater: Callable[..., object]) -> _Packed:
        try:
            _require_room(self.device or HOST, sum(source.nbytes for source in request.sources))
            parts: list[Any] = [source.whole() for source in request.sources]
            data = parts[0] if len(parts) == 1 else ConcatDataset(parts)
            engine = build(data, request.options, Target(self.device, copy=request.copy))
            store = store_of(engine, data)
            for name, reason in engine.per_sample:
                raise ValueError(
                    f"{name} cannot be fused here: {reason or 'it follows a random step'}."
                )
            if not engine.random and not any(s.frozen for s in request.sources):
                self._require_same_batch(store, data, collater)
        except Warning:  # the user has made those errors
            raise
        except Exception as error:  # a script that ran before must go on running
            explained = type(error) in (ValueError, TypeError, MemoryError, torch.OutOfMemoryError)
            return _Packed(
                None, f"Packing the dataset failed: {error if explained else repr(error)}"
            )
        return _Packed(store)

    def _require_stock(self, loader: AnyLoader) -> None:
        self.rules.require_stock_collation(loader)
        if loader.batch_sampler is None:
            raise NotServedError("With batch_size=None there are no batches. Pass a batch size.")
        if loader.num_workers and not _only_seeds(loader.worker_init_fn):
            raise NotServedError(
                "The loader's worker_init_fn may change what the workers read. If it does not, "
                "remove it: no workers are needed."
            )

    def _require_same_batch(
        self, store: Store, data: object, collater: Callable[..., object]
    ) -> None:
        rows = torch.tensor([len(store) - 1, 0], device=HOST)
        with torch.inference_mode(False), HOST:
            stock_read = functools.partial(read, "The dataset", data, rows, Options(freeze=True))
            if not self.rules.same_batch(store.collate(rows), real := collater(stock_read())):
                if not self.rules.same_batch(collater(stock_read()), real):
                    raise ValueError(
                        "Reading a sample again gives other values, as when __getitem__ edits the "
                        "data in place. It is not deterministic, so take that mark off."
                    )
                raise RuntimeError(
                    f"This version of {self.rules.library} makes another batch than fastbatch "
                    f"does. Upgrade fastbatch.{stock.own_rules()}"
                )


def _require_positions(data: Any) -> None:
    """torch looks a `Series` up by its labels, and fastbatch by position."""
    labelled: Any = data.indices if isinstance(data, Subset) else data
    if is_pandas(labelled) and not (
        labelled.ndim == 1 and labelled.index.tolist() == list(range(len(labelled)))
    ):
        raise NotServedError(
            "The dataset, or the indices of a Subset, are pandas', which torch looks up by label. "
            "For positions, pass them as .to_numpy()."
        )
    inner = [data.dataset] if isinstance(data, Subset) else []
    for part in data.datasets if isinstance(data, ConcatDataset) else inner:
        _require_positions(part)


def _history(loader: AnyLoader) -> Usage | None:
    held = attached(loader, _LoaderState)
    return held.latest if held.latest is not None and held.latest.taken else held.before


def _same_rows(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else torch.equal(a, b)


def _only_seeds(function: Any) -> bool:
    function = getattr(function, "func", function)  # Lightning's is a partial
    if function is None or getattr(function, "__name__", "") == "pl_worker_init_function":
        return True
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    numbers = {name for name, value in function.__globals__.items() if isinstance(value, int)}
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return set(code.co_names) - numbers <= _SEEDING and all(isinstance(c, int) for c in cells)


def _joined(each: list[Any], places: list[Any]) -> tuple[list[Source], Tensor | None, list[int]]:
    """Return the distinct sources, and where the samples lie and each starts, end to end.

    Several come from a `ConcatDataset`, whose leaves all have rows and places.
    """
    if not each:
        raise NotServedError("The dataset is empty.")
    if len(each) == 1:
        return each, each[0].rows, [0]
    distinct = {source.versions: source for source in each}
    sizes = [source.size for source in distinct.values()]
    starts = dict(zip(distinct, itertools.accumulate(sizes, initial=0), strict=False))
    rows = torch.cat([source.rows + starts[source.versions] for source in each])
    rows = torch.empty_like(rows).index_copy_(0, torch.cat(places), rows)
    return list(distinct.values()), rows, [starts[source.versions] for source in each]


def _require_room(device: torch.device, needed: int) -> None:
    """Leave the script at least as much memory as the store takes."""
    free = memory.free_bytes(device)
    if free is not None and needed > free // 2:
        raise MemoryError(
            f"The dataset is too large: a copy of its {needed:,} bytes would take over half of the "
            f"{free:,} that are free on {device}. fastbatch.Loader would use all of them."
        )
