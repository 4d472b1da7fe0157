"""Which rank this is, of how many, and how the ranks come to agree."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ..base.arguments import integer
from ..kernels import cuda
from .permutation import MAX_SEED, draw_seed

T = TypeVar("T")
MAX_RANKS = 2**31 - 1
_HAS_GROUPS = dist.is_available()
Settings = Mapping[str, object]  # by the name that an error gives them


def group_size() -> int | None:
    """The size of the default process group, if there is one yet."""
    return dist.get_world_size() if _HAS_GROUPS and dist.is_initialized() else None


def require_one_seed(seed: int | None, generator: torch.Generator | None) -> None:
    if seed is not None and generator is not None:
        raise ValueError("generator= only draws the seed, which seed= gives. Pass one of them.")


class Ranks:
    """What a loader was told about ranks.

    The process group is looked up at each use: under Lightning it starts after loaders are made.
    """

    def __init__(
        self,
        distributed: bool | None,
        rank: int | None,
        world_size: int | None,
        settings: Settings | None = None,
    ) -> None:
        """`settings` are the loader's own, in which the ranks must agree too."""
        if distributed is not None and not isinstance(distributed, bool):
            raise TypeError(f"distributed must be True, False or None, not {distributed!r}.")
        self._distributed, self._settings, self.have_agreed = distributed, settings or {}, False
        self._given: tuple[int, int] | None = None
        if rank is None and world_size is None:
            return
        if rank is None or world_size is None or distributed is not None:
            raise ValueError("Pass either distributed=, or both rank= and world_size=.")
        size = integer("world_size", world_size, 1, MAX_RANKS)
        self._given = integer("rank", rank, 0, size - 1), size

    def pickled(self) -> dict[str, Any]:
        rank, size = self._given or (None, None)
        given = {"distributed": self._distributed, "rank": rank, "world_size": size}
        return {**given, "settings": self._settings, "agreed": self.have_agreed}

    @classmethod
    def unpickled(cls, saved: Mapping[str, Any]) -> Ranks:
        made = cls(saved["distributed"], saved["rank"], saved["world_size"], saved.get("settings"))
        made.have_agreed = saved["agreed"]
        return made

    def anew(self) -> Ranks:
        """The same, which have yet to agree."""
        return Ranks.unpickled({**self.pickled(), "agreed": False})

    def place(self) -> tuple[int, int]:
        """Return this rank, and the number of ranks that share the data."""
        if self._given is not None:
            return self._given
        size = group_size()
        if self._distributed is None and size is not None and size > 1:
            raise RuntimeError(
                f"This process is one of {size} ranks, and each would get all of the data. Pass "
                "distributed=True to give each its slice, or distributed=False if that is meant."
            )
        if not self._distributed:
            return 0, 1
        if size is None and os.environ.get("WORLD_SIZE", "1") != "1":
            raise RuntimeError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but there is no process group yet. "
                "Use this loader after init_process_group, or pass rank= and world_size=."
            )
        return (0, 1) if size is None else (dist.get_rank(), size)

    @property
    def known(self) -> bool:
        """Whether `place` is final. If not, a group may still start."""
        return self._given is not None or group_size() is not None

    @property
    def are_apart(self) -> bool:
        """Whether there are several, which cannot talk."""
        return self._given is not None and self._given[1] > 1

    def shared(
        self, work: Callable[[range], list[T]], names: Sequence[object], device: torch.device
    ) -> list[T]:
        """Return a result for each name. Ranks that can talk divide the work: a collective."""
        rank, size = self.place()
        if self._given is not None or size == 1:
            return work(range(len(names)))
        agree(0, {"the shards' names and order": list(names)}, device)
        mine: list[T] | None = None
        found: list[Any] = [None] * size
        try:
            mine = work(range(rank, len(names), size))
        finally:  # the others must not wait for ever
            with cuda.guard(_group_device(device)):
                dist.all_gather_object(found, mine)
        if any(each is None for each in found):
            raise RuntimeError("Another rank could not load a shard to count it. See its error.")
        return [found[i % size][i // size] for i in range(len(names))]

    def first_seed(self, seed: int | None, generator: torch.Generator | None, random: bool) -> int:
        """Return the seed to start with. `random` says whether the order depends on it."""
        require_one_seed(seed, generator)
        if seed is not None:
            return integer("seed", seed, 0, MAX_SEED)
        if not self.are_apart:
            return draw_seed(generator)
        if generator is not None and random:
            raise ValueError(
                "With rank= and world_size=, the ranks cannot agree on a seed from generator=. "
                "Pass the same seed= on each, or distributed=True."
            )
        return 0  # as torch's DistributedSampler: these ranks may have no way to talk

    @property
    def must_agree(self) -> bool:
        return bool(self._distributed) and not self.have_agreed

    def agreed(self, seed: int, settings: Callable[[], Settings], device: torch.device) -> int:
        """The first time that there is a group to share with, `agree`. Otherwise return `seed`."""
        if not self.must_agree or group_size() is None:
            return seed
        seed, self.have_agreed = agree(seed, {**self._settings, **settings()}, device), True
        return seed


def agree(seed: int, settings: Settings, device: torch.device) -> int:
    """Return rank 0's seed, or raise on every rank if their `settings` differ. A collective.

    Ranks that differ would take unequal numbers of steps, and so hang much later.
    """
    size = group_size() or 1
    if size == 1:
        return seed
    # Not all_gather_object, which needs NumPy.
    words = [seed - 2**63, *map(_digest, settings.values())]
    mine = torch.tensor(words, dtype=torch.int64, device=_group_device(device))
    gathered = [torch.empty_like(mine) for _ in range(size)]
    dist.all_gather(gathered, mine)
    first, *others = torch.stack(gathered).tolist()
    for rank, other in enumerate(others, 1):
        for (name, value), ours, theirs in zip(settings.items(), first[1:], other[1:], strict=True):
            if ours != theirs:
                raise ValueError(
                    f"Ranks 0 and {rank} differ in {name}, which is {value!r} on this rank "
                    f"({dist.get_rank()}). Give every rank the whole dataset and the same options."
                )
    return first[0] + 2**63


def _digest(value: object) -> int:
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _group_device(preferred: torch.device) -> torch.device:
    """A device whose tensors the group can send. Its configuration reads "cpu:gloo,cuda:nccl"."""
    kinds = [pair.split(":")[0] for pair in dist.get_backend_config().split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    if (bound := getattr(dist.group.WORLD, "bound_device_id", None)) is not None:
        return bound
    # Index 0 is current where nobody has chosen one, and then the data say which is this rank's.
    index = torch.get_device_module(kinds[0]).current_device()
    return preferred if not index and preferred.type in kinds else torch.device(kinds[0], index)
