"""A Lightning `DataModule` that packs on each rank's device, shards, and resumes exactly."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch

from .arguments import Device, as_device, integer, warn
from .kernels.order import MAX_SAMPLES
from .loaders import checkpoints
from .loaders.loader import Loader, check_options
from .packing.pack import pack
from .packing.reading import is_map_style
from .sampling.epochs import State
from .sampling.permutation import MAX_SEED, draw_seed
from .sampling.ranks import agree
from .sampling.share import Uneven, as_uneven
from .store import Store

__all__ = ["DataModule"]

_SPLITS = {
    "fit": ("train", "val"),
    "validate": ("val",),
    "test": ("test",),
    "predict": ("predict",),
}


def _bases() -> tuple[type, ...]:
    """Lightning comes under two names, and each one's `Trainer` knows only its own base class."""
    bases, errors = [], []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            bases.append(importlib.import_module(name).LightningDataModule)
        except ImportError as error:
            errors.append(error)
    if not bases:
        message = 'fastbatch.lightning needs Lightning: pip install "fastbatch[lightning]".'
        raise ImportError(message) from errors[0]
    return tuple(bases)


if TYPE_CHECKING:
    _Base = Any
else:
    _Base = type("_Base", _bases(), {"__module__": __name__})


class DataModule(_Base):
    """Packs each split on each rank's own device, and gives each rank its share.

    Training resumes exactly from Lightning's checkpoints, also on another number of ranks or at
    another batch size. Evaluation sees each sample once. It serves the `Trainer` of `lightning`
    and that of `pytorch_lightning`.

    Args:
        train, val, test, predict: Whatever `pack` takes, or a function that returns it. A function
            is called on each rank, when its split is first needed.
        batch_size: Of one rank. `eval_batch_size` is for the other splits, and by default the same.
        shuffle, seed, drop_last, uneven, weights, num_samples: As for `Sampler`, for `train`.
        train_transform: Runs on each training batch, on the device.
        batch_transform: Runs on each batch of every split, after `train_transform`.
        device: By default the one that the rank trains on.
        **pack_options: The others of `pack`.

    >>> data = fastbatch.lightning.DataModule(lambda: torch.arange(5), batch_size=2, shuffle=False)
    >>> list(data.train_dataloader())
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    def __init__(
        self,
        train: Any,
        val: Any = None,
        test: Any = None,
        predict: Any = None,
        *,
        batch_size: int,
        eval_batch_size: int | None = None,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
        uneven: Uneven = "pad",
        weights: Any = None,
        num_samples: int | None = None,
        train_transform: Callable[[Any], Any] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: Device | None = None,
        **pack_options: Any,
    ) -> None:
        super().__init__()
        for transform in (train_transform, batch_transform):
            check_options("DataModule", transform, pack_options)
        self.batch_size = integer("batch_size", batch_size, 1, MAX_SAMPLES)  # the Tuner sets it
        self.eval_batch_size = eval_batch_size
        if eval_batch_size is not None:
            self.eval_batch_size = integer("eval_batch_size", eval_batch_size, 1, MAX_SAMPLES)
        self._asked_seed = None if seed is None else integer("seed", seed, 0, MAX_SEED)
        self._seed, self._device, self._pack_options = self._asked_seed, device, pack_options
        self._data = {"train": train, "val": val, "test": test, "predict": predict}
        self._batch_transform = batch_transform
        self._training: dict[str, Any] = {
            "shuffle": shuffle,
            "drop_last": drop_last,
            "uneven": as_uneven(uneven),
            "weights": weights,
            "num_samples": num_samples,
            "batch_transform": _Chain.of(train_transform, batch_transform),
        }
        self._stores: dict[str, Store] = {}
        self._loader: Loader | None = None
        if val is None and type(self).val_dataloader is DataModule.val_dataloader:
            self.val_dataloader = None  # type: ignore[assignment]  # so Lightning sees none

    def setup(self, stage: str | None = None) -> None:
        """Pack the splits that `stage` needs. All ranks call it together."""
        name = getattr(stage, "value", stage)
        splits = [s for s in _SPLITS.get(name or "", self._data) if self._data[s] is not None]
        settings = {f"the length of {split}": len(self._store(split)) for split in splits}
        if "train" in splits:
            seed = draw_seed(None) if self._seed is None else self._seed
            self._seed = seed if self.trainer is None else self.trainer.strategy.broadcast(seed)
            settings |= self._train_loader(anew=True).sampler._settings() | {
                "seed": self._asked_seed
            }
        if self.trainer is not None and self.trainer.world_size > 1:
            agree(0, settings, self.trainer.strategy.root_device)

    def train_dataloader(self) -> Loader:
        return self._train_loader()

    def val_dataloader(self) -> Loader:
        return self._eval_loader("val")

    def test_dataloader(self) -> Loader:
        return self._eval_loader("test")

    def predict_dataloader(self) -> Loader:
        return self._eval_loader("predict")

    def state_dict(self) -> State:
        """The training loader's state, less any batch that was fetched but not trained on."""
        if self._loader is None:
            return {}
        untrained = 0
        if self.trainer is not None:
            current = self.trainer.fit_loop.epoch_loop.batch_progress.current
            untrained = current.ready - current.processed
        return self._loader.sampler._state(untrained)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from `state_dict`, and correct the loop counters that Lightning will load next."""
        trainer = self.trainer
        if not state_dict or (trainer is not None and trainer.state.fn not in (None, "fit")):
            return
        loader = self._train_loader()
        loader.load_state_dict(state_dict)
        self._seed = loader.sampler.seed
        # No public hook hands a DataModule the checkpoint.
        checkpoint = {} if trainer is None else trainer._checkpoint_connector._loaded_checkpoint
        if "loops" not in checkpoint:
            return
        steps, limit = len(loader), trainer.limit_train_batches
        done = steps - loader.sampler._share(state_dict["position"]).steps
        last = min(steps, limit) if isinstance(limit, int) else int(steps * limit)
        done = max(min(done, last - 1), 0)
        where = checkpoints.align(checkpoint["loops"]["fit_loop"], state_dict["epoch"], done)
        positions = {"start": 0, "middle": state_dict["position"], "end": state_dict["length"]}
        loader.load_state_dict({**state_dict, "position": positions[where]})

    def _place(self) -> dict[str, Any]:
        """The ranks that share the data. Under model parallelism they are not all ranks."""
        found = self.trainer is not None and self.trainer.distributed_sampler_kwargs
        if not found:
            return {"distributed": None if self.trainer is None else False}
        return {"rank": found["rank"], "world_size": found["num_replicas"]}

    def _store(self, split: str) -> Store:
        device: torch.device | None = None if self._device is None else as_device(self._device)
        if device is None and self.trainer is not None:
            device = self.trainer.strategy.root_device
        if split in self._stores:
            store = pack(self._stores[split], device=device)
        elif (data := self._data[split]) is None:
            raise ValueError(
                f"This DataModule has no {split} data. Pass {split}= when you make it."
            )
        else:
            data = data() if callable(data) and not is_map_style(data) else data
            store = pack(data, device=device, **self._pack_options)
        self._stores[split] = store
        return store

    def _train_loader(self, anew: bool = False) -> Loader:
        """Keep one position, however often Lightning asks, and whatever the ranks become."""
        old = self._loader
        if old is not None and old.batch_size == self.batch_size and not anew:
            return old
        options = {**self._training, **self._place(), "seed": self._seed}
        if self.trainer is not None and self.trainer.overfit_batches:
            options.update(shuffle=False, weights=None, num_samples=None)
        self._loader = Loader(self._store("train"), self.batch_size, **options)
        if old is not None:
            self._loader.sampler._epochs = old.sampler._epochs
            self._loader.sampler.seed = old.sampler.seed if self._seed is None else self._seed
        return self._loader

    def _eval_loader(self, split: str) -> Loader:
        store, place = self._store(split), self._place()
        uneven: Uneven = "keep"
        if len(store) < place.get("world_size", 1):
            uneven = "pad"
            warn(
                f"{split} has {len(store)} samples for {place['world_size']} ranks. Lightning "
                "needs a batch on each, so some samples are repeated."
            )
        size, transform = self.eval_batch_size or self.batch_size, self._batch_transform
        # With a seed, so that the run's random numbers do not depend on when this is called.
        return Loader(store, size, seed=0, uneven=uneven, batch_transform=transform, **place)


class _Chain(tuple[Callable[[Any], Any], ...]):
    """Transforms in turn. Unlike a closure it pickles, as `ddp_spawn` needs."""

    @classmethod
    def of(cls, *transforms: Callable[[Any], Any] | None) -> _Chain | None:
        return cls(f for f in transforms if f is not None) or None

    def __call__(self, batch: Any) -> Any:
        for transform in self:
            batch = transform(batch)
        return batch
