"""Batches from a dataset that is on the device a shard at a time."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from ..base.arguments import Device, as_device, integer
from ..epochs.budget import Budget
from ..epochs.contiguous import ShardCursor
from ..epochs.cursor import Cursor
from ..epochs.orders import Shards
from ..epochs.ranks import Ranks
from ..epochs.sampler import made_by_loader
from ..epochs.sampling import Sampling
from ..epochs.slices import Uneven, as_uneven
from ..epochs.states import SavedState
from ..epochs.weights import Weights
from ..formats.upgrades import Saved
from ..kernels import cpu
from ..kernels.order import MAX_SAMPLES
from ..sources.watching.watch import Watch
from ..stages.padding.budget import Most, Pad, Sizes
from ..stages.transforms import attaching
from ..store.adapter import ignore_workers
from .base import FIXED, INSIDE, BaseLoader, Reader
from .batch_transforms import Transform
from .fitting import checked_size
from .hooks import Consumer, hooks
from .like_dataloader import check_options
from .repeatable import carry_generators
from .shard_pass import ShardPass, refuse_capture
from .shard_reader import ShardReader


class ShardLoader(BaseLoader):
    """Loads each shard in turn, trains on it, and frees it. Batches are full across shards.

    A loaded state goes on at any batch size and world size, and loads no finished shard.

    Args:
        shards: Paths of saved stores, or keys for `load`.
        shuffle: Each epoch shuffles the order of the shards, and the samples within each.
        load: Turns a key into whatever `pack` takes. It runs on another thread, beside training.
            If it uses a global random generator, the training waits for it instead, and it finds
            that generator seeded for the shard and the epoch.
        lengths: The samples in each shard, or in all alike. Saved stores say it themselves.
            Several ranks learn them otherwise, by loading each shard once more. On one rank,
            `len()` needs them.
        prefetch: How many shards are loaded ahead. At most `1 + prefetch` are alive. With 0, no
            thread is used.
        device: Where shards go; `None` is where they are. It is resolved as each pass starts.
        verify: As for `fastbatch.load`. The checksums of saved shards are checked without it.
        partial: The paths are meant to be only a part of what `save_shards` wrote.
        max_nodes, max_edges, max_tokens, pad: As for `Loader`, over all shards together. They need
            every sample's size first, for which `load` is called on each shard once more.
        group_by_length: As for `Loader`, within each shard. It needs those sizes too.
        weights, num_samples: As for `Loader`, with a weight for each sample of all shards in turn.
            An epoch loads each shard that it has drawn from once. They need the lengths.
        distributed, rank, world_size, uneven: As for `Loader`. Each rank takes one contiguous span
            of the epoch's run of shards.
        batch_size: As for `Loader`. Only under a budget may it be left out.
        seed, drop_last, generator, transform, batch_transform: As for `Loader`.
        **pack_options: Those of `pack`.

    >>> list(fastbatch.ShardLoader([0, 10], 2, load=lambda first: torch.arange(first, first + 3)))
    [tensor([0, 1]), tensor([ 2, 10]), tensor([11, 12])]
    """

    _FIXED = *FIXED, "shards"
    _INSIDE = *INSIDE, "_shard_reader", "_device", "_straggler", "shards", "_weights"
    _capture_device = cpu.HOST  # since a pass refuses to run in any capture
    _straggler: threading.Event | None = None  # is set once an earlier pass's last load has ended

    def __init__(
        self,
        shards: Iterable[object],
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        load: Callable[[Any], object] | None = None,
        lengths: int | Iterable[int] | None = None,
        prefetch: int = 1,
        device: Device | None = None,
        verify: bool = False,
        partial: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven = "pad",
        weights: Weights | None = None,
        num_samples: int | None = None,
        max_nodes: Most = None,
        max_edges: Most = None,
        max_tokens: int | None = None,
        group_by_length: bool = False,
        pad: Pad = False,
        transform: attaching.Transform | None = None,
        batch_transform: Transform | None = None,
        **pack_options: Any,
    ) -> None:
        ignore_workers(
            check_options("ShardLoader", batch_transform, pack_options), "A ShardLoader has"
        )
        pack_options |= {} if transform is None else {"transform": transform}
        if pack_options.get("freeze"):
            raise ValueError(
                "freeze=True keeps one result for all epochs, but shards are read anew in each. "
                "Save them with it, as by pack(dataset, freeze=True).save_shards(folder)."
            )
        # Neither starts CUDA, nor asks which GPU is current: a launcher may set that later.
        named = ("cuda", device) if isinstance(device, int) else (device,)
        home = cpu.HOST if device in (None, "auto") else torch.device(*named)
        self.prefetch = integer("prefetch", prefetch, 0, 1024)
        self.batch_transform, self._device = batch_transform, device
        sizes = Sizes(max_nodes, max_edges, max_tokens, bool(group_by_length), pad == {} or pad)
        reader = ShardReader.of(shards, load, lengths, verify, partial, sizes, pack_options)
        self._shard_reader, self.shards = reader, reader.keys
        ranks, size = (
            Ranks(distributed, rank, world_size),
            checked_size(batch_size, drop_last, sizes),
        )
        sampling = Sampling(0, ranks, as_uneven(uneven), shards=Shards.of(reader.names, None))
        sampling.weigh(weights, num_samples, home)
        if sizes.limit or sizes.group_by_length:  # its kind, until the samples' sizes are known
            sampling.budget = Budget(
                torch.empty(0, 1, device=cpu.HOST), [], 0, sizes.group_by_length
            )
        size = size or MAX_SAMPLES
        if ranks.known or not distributed:
            reader.learn(ranks, home, size, sampling.draws)
        size = reader.describe(sampling, size)
        augments = transform is not None or None
        order = size, shuffle, drop_last, home, seed, generator, augments
        self.sampler = made_by_loader(sampling, *order)
        self.sampler.lengths = reader.lengths
        self._watch_weights(weights)
        self._is_made = True

    @property
    def dataset(self) -> range | None:
        """For its `len()`, once that is known."""
        return None if self._shard_reader.lengths is None else range(self.sampler.__sampling__.n)

    @dataset.setter
    def dataset(self, data: object) -> None:  # only before `__init__`, by a subclass
        pass

    @property
    def batch_sampler(self) -> None:
        if hooks.rebuilds():
            raise TypeError("A ShardLoader cannot skip batches. Resume it by load_state_dict.")

    @property
    def batch_size(self) -> int:
        return self.sampler.batch_size

    @property
    def drop_last(self) -> bool:
        return self.sampler.drop_last

    def __len__(self) -> int:
        """This rank's batches in a whole epoch. A `TypeError` where lengths are unknown."""
        learn_lengths(self)
        return super().__len__()

    def load_state_dict(self, state: SavedState) -> None:
        """Make the next pass go on from `state`. See `Sampler.load_state_dict`."""
        learn_lengths(self, always=isinstance(state, Mapping) and bool(state.get("cuts")))
        super().load_state_dict(state)

    def _before_pass(self, consumer: Consumer) -> None:
        refuse_capture()
        learn_lengths(self)
        weights, watch = self._weights
        if weights is not None and (watch is None or not watch.unchanged(None)):
            sampling = dataclasses.replace(self.sampler.__sampling__)
            sampling.weigh(weights, sampling.num_samples, cpu.HOST)
            _describe(self._shard_reader, self.sampler, sampling)
            self._watch_weights(weights)
        if self._device is not None:
            self.sampler.device = as_device(self._device)  # by which the ranks talk

    def _watch_weights(self, weights: Weights | None) -> None:
        """Keep what shows an edit of the weights, and find the transform's generators."""
        self._weights: tuple[Weights | None, Watch | None]
        self._weights = weights, None if weights is None else Watch(None, beside=[weights])
        carry_generators(self.__epoch__().progress, [self._shard_reader.options.get("transform")])

    def _reader_of_pass(self, cursor: Cursor, consumer: Consumer) -> Reader:
        assert isinstance(cursor, ShardCursor)
        device = None if self._device is None else self.sampler.device
        place, options = self.sampler.__sampling__.ranks.place(), (self.prefetch, self.drop_last)
        made = ShardPass(self._shard_reader, cursor, device, place, *options, self._straggler)

        def close() -> None:
            self._straggler = made.close()

        return Reader(made.runs, made.batches, close)

    def _to_pickle(self) -> Saved:
        return {"device": self._device, "weights": self._weights[0], **self._shard_reader.pickled()}

    def _from_pickle(self, saved: Saved) -> None:
        self._device, self._shard_reader = saved["device"], ShardReader.unpickled(saved)
        self.shards, self._is_made = self._shard_reader.keys, True
        with contextlib.suppress(AttributeError):  # in a cycle, the sampler may be unfinished
            self._watch_weights(None)
        self._weights = saved["weights"], None  # which may have been edited since the last pass


def learn_lengths(loader: ShardLoader, always: bool = False) -> None:
    """Learn what the epochs need of the shards, as once a process group has started."""
    reader, sampler = loader._shard_reader, loader.sampler  # noqa: SLF001
    old = sampler.__sampling__
    reader.learn(old.ranks, sampler.device, sampler.batch_size, old.draws, always)
    budget = old.budget if reader.fit is None else reader.fit.budget
    if old.shards and (old.shards.lengths is not reader.lengths or old.budget is not budget):
        _describe(reader, sampler, dataclasses.replace(old))


def _describe(reader: ShardReader, sampler: Any, sampling: Sampling) -> None:
    """Give the sampler `sampling`, with what the reader knows; or raise and change nothing."""
    size = reader.describe(sampling, sampler.batch_size)
    sampler.__sampling__, sampler.batch_size, sampler.lengths = sampling, size, reader.lengths


def arguments_of(loader: ShardLoader) -> dict[str, Any]:
    """Some of those that it was made with."""
    reader, sampler, device = loader._shard_reader, loader.sampler, loader._device  # noqa: SLF001
    own = {name: getattr(sampler, name) for name in ("batch_size", "shuffle", "seed", "drop_last")}
    return {
        **reader.options,
        **reader.asked._asdict(),
        **own,
        "device": device,
        "uneven": sampler.__sampling__.uneven,
    }
