"""A Lightning `DataModule` that packs on each rank's device, shards, and resumes exactly."""

from __future__ import annotations

import copy
import dataclasses
import functools
import importlib
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...base.arguments import Device, as_device, integer
from ...epochs.permutation import MAX_SEED, draw_seed
from ...epochs.ranks import Ranks, agree
from ...epochs.sampler import continue_from
from ...epochs.slices import Uneven, as_uneven
from ...epochs.states import SavedState, State
from ...epochs.weights import Weights
from ...formats.upgrades import Pickled, Saved
from ...kernels.order import MAX_SAMPLES
from ...pipeline.batch_transforms import Transform
from ...pipeline.like_dataloader import check_options
from ...pipeline.loader import RELOAD, Loader, manage
from ...pipeline.shard_loader import ShardLoader, arguments_of, learn_lengths
from ...sources.reading import is_map_style
from ...stages.padding.budget import Most, Pad, Sizes
from ...stages.transforms import attaching
from ...store.adapter import ignore_workers
from ...store.changes import Changes
from ...store.store import Store, engine_of
from ...store.watched import Watched, pack_split
from . import lightning_internals, resume
from .evaluation import require_prepared

_PLACING = "device", "backend", "copy", "compact", "resident", "freeze"
_SPLITS = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


class _Record(NamedTuple):
    """In which of a trainer's epochs a split was made, and what it was like then."""

    epoch: int | None = None
    changes: Changes | None = None


def _bases() -> tuple[type, ...]:
    """Lightning comes under two names, and each one's `Trainer` knows only its own base class."""
    bases, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(name).LightningDataModule)
        except ImportError as error:
            errors.append(error)
    if not bases:
        message = "fastbatch.lightning needs Lightning: pip install lightning."
        raise ImportError(message) from errors[0]
    return tuple(bases)


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = type("_Base", _bases(), {"__module__": __name__})


class DataModule(Pickled, _Base):
    """Packs each split on each rank's own device, and gives each rank its slice.

    Training resumes exactly from Lightning's checkpoints, also on another number of ranks or at
    another batch size. It serves the `Trainer` of `lightning`
    and that of `pytorch_lightning`.

    Args:
        train, val, test, predict: Whatever `pack` takes, or a function that returns it. A function
            is called on each rank, when its split is first needed, and again whenever the trainer
            reloads it. A `ShardLoader` is used as it
            is, with its own batch size, order, ranks and device.
        batch_size: Of one rank. `eval_batch_size` is for the other splits, and by default the same.
            Under a budget both may be left out.
        eval_uneven: `uneven` for the other splits. By default each sample comes once, and where the
            ranks would then take unequal numbers of steps, that raises.
        shuffle, seed, drop_last, uneven, weights, num_samples: As for `Sampler`, for `train`, which
            is shuffled unless `shuffle=False`.
        max_nodes, max_edges, max_tokens, pad: As for `Loader`, for every split.
        group_by_length: As for `Loader`, for every split but `predict`, which keeps its order.
        transform: For each sample of `train`, as for `Loader`. `eval_transform` is for the others.
        train_transform: Runs on each training batch, on the device.
        batch_transform: Runs on each batch of every split, after `train_transform`.
        device: By default the one that the rank trains on.
        **pack_options: The others of `pack`.

    >>> data = fastbatch.lightning.DataModule(lambda: torch.arange(5), batch_size=2, shuffle=False)
    >>> list(data.train_dataloader())
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    _INSIDE = (
        *("_arguments", "_transforms", "_eval_uneven", "_asked_seed", "_seed", "_device", "_data"),
        *("_pack_options", "_every", "_training", "_shuffle", "_made", "_loader", "_records"),
    )

    def __init__(
        self,
        train: object,
        val: object = None,
        test: object = None,
        predict: object = None,
        *,
        batch_size: int | None = None,
        eval_batch_size: int | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        drop_last: bool = False,
        uneven: Uneven = "pad",
        eval_uneven: Uneven | None = None,
        weights: Weights | None = None,
        num_samples: int | None = None,
        max_nodes: Most = None,
        max_edges: Most = None,
        max_tokens: int | None = None,
        group_by_length: bool = False,
        pad: Pad = False,
        transform: attaching.Transform | None = None,
        eval_transform: attaching.Transform | None = None,
        train_transform: Transform | None = None,
        batch_transform: Transform | None = None,
        device: Device | None = None,
        **pack_options: Any,
    ) -> None:
        super().__init__()
        workers = check_options("DataModule", train_transform, pack_options)
        check_options("DataModule", batch_transform, pack_options)
        attaching.check(transform)
        attaching.check(eval_transform, "eval_transform")
        if any(isinstance(each, Loader) for each in (train, val, test, predict)):
            raise TypeError("A DataModule takes datasets. Pass a loader to the Trainer itself.")
        self.batch_size: Any = _size("batch_size", batch_size)  # the Tuner sets it
        self.eval_batch_size = _size("eval_batch_size", eval_batch_size)
        seed = None if seed is None else integer("seed", seed, 0, MAX_SEED)
        arguments = {
            "data": {"train": train, "val": val, "test": test, "predict": predict},
            "sizes": Sizes(max_nodes, max_edges, max_tokens, group_by_length, pad)._asdict(),
            **{"shuffle": shuffle, "seed": seed, "drop_last": drop_last, "device": device},
            **{"uneven": as_uneven(uneven), "weights": weights, "num_samples": num_samples},
            "eval_uneven": None if eval_uneven is None else as_uneven(eval_uneven),
            **{"transform": transform, "eval_transform": eval_transform},
            **{"train_transform": train_transform, "batch_transform": batch_transform},
            **{"pack options": pack_options, "workers": workers},
        }
        self._from_pickle({"arguments": arguments, "seed": seed, "splits": {}, "loader": None})
        if val is None and type(self).val_dataloader is DataModule.val_dataloader:
            self.val_dataloader = None  # type: ignore[assignment]  # so Lightning sees none

    def _to_pickle(self) -> Saved:
        made = {"seed": self._seed, "splits": self._made, "loader": self._loader}
        return {"arguments": self._arguments, **made}

    def _from_pickle(self, saved: Saved) -> None:
        self._arguments = given = saved["arguments"]
        self._data: dict[str, Any] = given["data"]
        self._transforms = given["transform"], given["eval_transform"]
        self._device, self._pack_options = given["device"], given["pack options"]
        self._asked_seed, self._shuffle = given["seed"], given["shuffle"]
        self._eval_uneven: Uneven | None = given["eval_uneven"]
        self._every: dict[str, Any] = {
            **given["sizes"],
            "batch_transform": given["batch_transform"],
        }
        self._training: dict[str, Any] = {
            **self._every,
            **{name: given[name] for name in ("drop_last", "uneven", "weights", "num_samples")},
            "shuffle": self._shuffle is None or self._shuffle,
            "batch_transform": _Chain.of(given["train_transform"], given["batch_transform"]),
        }
        self._seed: int | None = saved["seed"]
        self._made: dict[str, Any] = saved["splits"]
        self._loader: Loader | ShardLoader | None = saved["loader"]
        self._records: dict[str, _Record] = {}

    def setup(self, stage: str | None = None) -> None:
        """Pack the splits that `stage` needs. All ranks call it together."""
        name = getattr(stage, "value", stage)
        splits = [s for s in _SPLITS.get(name or "", self._data) if self._data[s] is not None]
        for split in splits:
            self._forget_if_outdated(split)
        stores = {s: made for s in splits if isinstance(made := self._split(s), Store)}
        settings: dict[str, object] = {f"the length of {s}": len(stores[s]) for s in stores}
        if "train" in stores:
            seed = draw_seed(None) if self._seed is None else self._seed
            self._seed = seed if self.trainer is None else self.trainer.strategy.broadcast(seed)
            epoch = self._train_loader(anew=True).__epoch__()
            settings |= {**epoch.settings(), "seed": self._asked_seed}
        if self.trainer is not None and self.trainer.world_size > 1:
            agree(0, settings, self.trainer.strategy.root_device)

    def train_dataloader(self) -> Loader | ShardLoader:
        return self._train_loader()

    def val_dataloader(self) -> Loader | ShardLoader:
        return self._eval_loader("val")

    def test_dataloader(self) -> Loader | ShardLoader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> Loader | ShardLoader:
        return self._eval_loader("predict")

    def state_dict(self) -> State:
        """The training loader's state, less any batch that was fetched but not trained on."""
        if self._loader is None:
            return {}
        if self.trainer is None:
            return {**self._loader.__epoch__().state(), "cut_short": False}
        return resume.state_for(self.trainer, self._loader)

    def load_state_dict(self, state_dict: SavedState) -> None:
        """Go on from `state_dict`, and correct the loop counters that Lightning will load next."""
        trainer = self.trainer
        if not state_dict or (trainer is not None and trainer.state.fn not in (None, "fit")):
            return
        loader = self._train_loader()
        loader.load_state_dict(state_dict)
        self._seed = loader.sampler.seed
        if trainer is None or (loop := lightning_internals.loaded_fit_loop(trainer)) is None:
            return
        resume.align(loader, state_dict, loop, trainer.limit_train_batches)

    def _place(self) -> dict[str, Any]:
        """The ranks that share the data. Under model parallelism they are not all ranks."""
        found = self.trainer is not None and self.trainer.distributed_sampler_kwargs
        if not found:
            return {"distributed": None if self.trainer is None else False}
        return {"rank": found["rank"], "world_size": found["num_replicas"]}

    def _split(self, split: str) -> Store | ShardLoader:
        """Make the split if this is the first time, and bring a store to this rank's device."""
        device: torch.device | None = None if self._device is None else as_device(self._device)
        if device is None and self.trainer is not None:
            device = self.trainer.strategy.root_device
        data, options, epoch = self._made.get(split), {}, self._reloading_epoch()
        fresh = data is None or (epoch is not None and (self._record(split).epoch or 0) != epoch)
        changes = None
        if fresh:
            data = self._data[split]
            options = {**self._pack_options, "transform": self._transform(split)}
            data = data() if callable(data) and not is_map_style(data) else data
        if self._data[split] is None:
            raise ValueError(f"This DataModule has no {split} data. Pass {split}= to make one.")
        if isinstance(data, ShardLoader):
            self._check_shards(split, data)
        elif self._batch_size(split) is None and not self._budgeted:
            raise TypeError(f"The DataModule needs batch_size= for its {split} data.")
        else:
            if fresh and data is self._data[split]:  # what a function has made is not kept
                _, _, data, changes = Watched.of(data, options, device=device)
            else:
                data = pack_split(data, device=device, **options)
            if fresh and split != "train" and self._transforms[1] is None:
                require_prepared(split, data, self._transforms[0])
        if fresh:
            epoch = None if self.trainer is None else self.trainer.current_epoch
            self._records[split] = _Record(epoch, changes)
        self._made[split] = data
        return data

    def _transform(self, split: str) -> attaching.Transform | None:
        return self._transforms[split != "train"]

    def _batch_size(self, split: str) -> int | None:
        return self.batch_size if split == "train" else self.eval_batch_size or self.batch_size

    @property
    def _budgeted(self) -> bool:
        return any(self._every.get(f"max_{of}") is not None for of in ("nodes", "edges", "tokens"))

    def _record(self, split: str) -> _Record:
        return self._records.get(split, _Record())

    def _forget_if_outdated(self, split: str) -> None:
        """At the start of another `fit`, `test` or the like."""
        epoch = self._record(split).epoch
        reloads = self.trainer is not None and self.trainer.reload_dataloaders_every_n_epochs
        if (reloads and epoch is not None) or self._has_changed(split):
            self._made.pop(split, None)

    def _has_changed(self, split: str) -> bool:
        if split in self._records:
            return (changes := self._records[split].changes) is not None and changes.found()
        data, options = self._data[split], self._pack_options  # a pickle has no records
        kept = options.get("freeze") or options.get("copy") or isinstance(data, ShardLoader)
        return not kept and (is_map_style(data) or not callable(data))

    def _reloading_epoch(self) -> int | None:
        """The trainer's epoch, if it asks for its loaders anew as it fits."""
        trainer = self.trainer
        reloads = trainer is not None and trainer.reload_dataloaders_every_n_epochs
        return trainer.current_epoch if reloads and trainer.state.fn == "fit" else None

    def _watching(self, split: str, loader: Loader) -> Loader:
        store = self._made.get(split, loader.store)
        watched = Watched(store, {}, store, self._record(split).changes)
        return manage(loader, watched, functools.partial(self._follow, split))

    def _follow(self, split: str, loader: Loader) -> None:
        """Before each pass. Lightning counts the batches only when it asks for a loader."""
        if self._has_changed(split):
            self._made.pop(split, None)
            self._split(split)
        if self._made.get(split, loader.store) is loader.store:
            return
        running = self.trainer is not None and self.trainer.state.status == "running"
        counted, before = running and loader.__epoch__().progress.cursor, len(loader.__epoch__())
        self._watching(split, loader)
        if counted and (now := len(loader.__epoch__())) != before:
            raise RuntimeError(
                f"The {split} data have changed, and make {now} batches where the Trainer expects "
                f"{before}. {RELOAD}"
            )

    def _check_shards(self, split: str, shards: ShardLoader) -> None:
        if split == "train":
            ignore_workers(self._arguments.get("workers", {}), "A ShardLoader has")
        learn_lengths(shards, always=split == "train")  # an exact resume needs them
        size = self.batch_size if split == "train" else self.eval_batch_size
        asked = {**(self._training if split == "train" else self._every), "batch_size": size}
        asked["transform"] = self._transform(split)
        asked |= {"seed": self._asked_seed, "shuffle": self._shuffle} if split == "train" else {}
        asked |= {} if split == "train" else {"uneven": self._eval_uneven}
        its = arguments_of(shards)
        others = [self._data[name] for name in self._data if name != split]
        packs = any(not isinstance(each, ShardLoader | None) for each in others)
        # Where the data lie is for the splits that are packed here, if there may be any.
        placing = {**self._pack_options, "device": self._device}
        asked |= {k: v for k, v in placing.items() if v and not (packs and k in _PLACING)}
        if split != "train" and self._transforms[1] is None and its.get("transform") is None:
            require_prepared(split, None, self._transforms[0])
        its.pop("transform", None)
        unset = {"drop_last": False, "pad": False, "group_by_length": False, "uneven": "pad"}
        for name, value in asked.items():
            if value is not None and (
                name == "weights" or value not in (unset.get(name), its.get(name))
            ):
                raise ValueError(
                    f"The ShardLoader for {split} is used as it is, so the DataModule's {name} "
                    f"would not reach it. Leave that out, or give the ShardLoader its own {name}."
                )

    def _train_loader(self, anew: bool = False) -> Loader | ShardLoader:
        """Keep one position, however often Lightning asks, and whatever the ranks become."""
        old, made = self._loader, self._split("train")
        if isinstance(made, ShardLoader):
            self._loader = made
            return made
        if (
            isinstance(old, Loader)
            and old.store is made
            and self.batch_size in (None, old.batch_size)
            and not anew
        ):
            return old
        options = {**self._training, **self._place(), "seed": self._seed}
        options |= self._arguments.get("workers", {})
        if self.trainer is not None and self.trainer.overfit_batches:
            options.update(shuffle=False, weights=None, num_samples=None)
        self._loader = loader = self._watching("train", Loader(made, self.batch_size, **options))
        if isinstance(old, Loader):
            continue_from(loader.sampler, old.sampler)
            if self._seed is not None:
                loader.sampler.seed = self._seed
        return loader

    def _eval_loader(self, split: str) -> Loader | ShardLoader:
        made, place = self._split(split), self._place()
        if isinstance(made, ShardLoader):
            return made
        size, ranks = self._batch_size(split), place.get("world_size", 1)
        uneven = self._eval_uneven or "keep"
        # With a seed, so that the run's random numbers do not depend on when this is called.
        options = {"seed": 0, "uneven": uneven, **self._every, **place}
        options |= {"group_by_length": False} if split == "predict" else {}
        options |= self._arguments.get("workers", {}) if engine_of(made).per_sample else {}
        loader = Loader(made, size, **options)
        if self._eval_uneven is None and ranks > 1:
            first, last = (_steps(loader, rank, ranks) for rank in (0, ranks - 1))
            # Prediction has no collectives in its steps, so there a rank may end early.
            if first != last and not (split == "predict" and last):
                raise ValueError(
                    f"{ranks} ranks cannot take equal numbers of steps over the {len(made)} "
                    f"samples of {split} in these batches, unless some count twice. Evaluate with "
                    "larger batches (eval_batch_size=2 will do), on no more ranks than samples. Or "
                    'pass eval_uneven="pad" to repeat some, or "keep" if no step has a collective.'
                )
        return self._watching(split, loader)


def _steps(loader: Loader, rank: int, ranks: int) -> int:
    """The batches that another rank gets."""
    other = copy.copy(loader.sampler)
    other.__sampling__ = dataclasses.replace(other.__sampling__, ranks=Ranks(None, rank, ranks))
    return len(other.__epoch__())


def _size(name: str, size: int | None) -> int | None:
    return None if size is None else integer(name, size, 1, MAX_SAMPLES)


class _Chain(tuple[Transform, ...]):
    """Transforms in turn. Unlike a closure it pickles, as `ddp_spawn` needs."""

    @classmethod
    def of(cls, *transforms: Transform | None) -> Transform | None:
        given = [each for each in transforms if each is not None]
        return cls(given) if len(given) > 1 else next(iter(given), None)

    def __call__(self, batch: object) -> object:
        for transform in self:
            batch = transform(batch)
        return batch
