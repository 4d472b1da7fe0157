"""The names under which earlier releases pickled or saved what has since moved or gone.

Both pickle and formats/classes.py look in `sys.modules`, so an old module needs no file.
"""

from __future__ import annotations

import sys
import types
from typing import Any

from ..epochs import items, permutation, sampler
from ..integrations import register
from ..integrations.serving.patch import Status
from ..pipeline import like_dataloader, loader, profile, shard_loader, suggest
from ..schema import batches, recipe
from ..sources import graph_dicts, marking, wrappers
from ..stages.padding import batches as padded
from ..stages.padding import budget, layout, unpadding
from ..store import adapter, api
from ..store.store import Store


class Attributes:
    """Stands for an object whose class is gone. Only loaders.py and samplers.py read it."""


class Fields(tuple[Any, ...]):
    """The same for a named tuple."""

    def __new__(cls, *fields: object) -> Fields:
        return super().__new__(cls, fields)


class _Recipe:
    """Loads as a `Recipe` what was pickled with a tree of dicts."""

    def __new__(cls, *fields: object) -> recipe.Recipe:  # type: ignore[misc]
        return recipe.Recipe.from_state(dict(zip(recipe.Recipe._fields, fields, strict=False)))


def _named(*things: Any) -> dict[str, object]:
    return {each.__name__: each for each in things}


def _gone(names: str, tuples: str = "", samplers: str = "") -> dict[str, object]:
    kinds = (names, Attributes), (tuples, Fields), (samplers, sampler.Sampler)
    return {name: kind for each, kind in kinds for name in each.split()}


_LIKE_DATALOADER = like_dataloader.Batches, like_dataloader.CollateFn, like_dataloader.as_dataset
_MOVED: dict[str, dict[str, object]] = {
    "adapter": _named(adapter.Positions),
    "api": _named(api.collate, api.load, api.pack, api.use),
    "default": _named(api.collate, api.use),
    "files.reading": _named(api.load),
    "loaders.batch_transforms": _gone("Watch"),
    "loaders.changes": _gone("Changes"),
    "loaders.dataloader": _named(adapter.Positions),
    "loaders.face": _named(*_LIKE_DATALOADER),
    "loaders.like_dataloader": _named(*_LIKE_DATALOADER),
    "loaders.loader": _named(loader.Loader)
    | _gone("", "_Options", "_InOrder _InOrderByLength _InOrderUnderBudget"),
    "loaders.orders": _gone("ForeignOrder Progress"),
    "loaders.profile": _named(profile.Profile, profile.profile),
    "loaders.shard_reader": _gone("ShardReader"),
    "loaders.shard_sizes": _gone("ShardSizes", "Asked"),
    "loaders.shards": _named(shard_loader.ShardLoader),
    "loaders.shelf": _gone("Shelf"),
    "loaders.suggest": _named(suggest.suggest_budget),
    "packing.cutting": _named(recipe.Packed),
    "packing.graph_dicts": _named(graph_dicts.Graphs),
    "packing.marking": _named(marking.deterministic),
    "packing.pack": _named(api.pack),
    "packing.recipe": _named(batches.FlatSequences, batches.Sequences) | {"Recipe": _Recipe},
    "packing.wrappers": _named(wrappers.Convert, wrappers.Ragged),
    "padding.batches": _named(padded.Padded, unpadding.unpad),
    "padding.budget": _named(budget.Measure),
    "padding.layout": {"Axis": layout.Axis, "Room": layout.Axis},
    "padding.unpadding": _named(unpadding.unpad),
    "patch": _named(register.register, register.status, register.unregister),
    "sampling.budgets": _gone("Budget BudgetSlice _Deal", "", "BudgetSampler"),
    "sampling.chunks": _gone("Chunker"),
    "sampling.epochs": _gone("Epochs"),
    "sampling.items": _named(items.DistributedSampler, items.RandomSampler)
    | _gone("ItemProgress _Progress"),
    "sampling.lengths": _gone("_GroupedSlice", "Grouping Lengths", "GroupedSampler"),
    "sampling.permutation": _named(permutation.permutation),
    "sampling.ranks": _gone("Ranks"),
    "sampling.sampler": _named(sampler.Sampler),
    "sampling.shard_budgets": _gone("_Progress", "_Batches", "BudgetShardSampler"),
    "sampling.shards": _gone("ShardProgress Tour", "ShardLoad Visit", "ShardSampler"),
    "sampling.share": _gone("Share"),
    "sampling.slices": _gone("RankSlice"),
    "sampling.spans": _gone("", "Place ShardPosition"),
    "sampling.suggest": _named(suggest.suggest_budget),
    "sampling.user": _gone("UserProgress UserSchedule"),
    "sampling.user_draws": _gone("UserDraws"),
    "serving.patch": _named(Status),
    "store": _named(Store),
}


def _of_pyg(name: str) -> object:
    if name not in ("Collater", "register", "status", "unregister"):
        raise AttributeError(name)
    from ..integrations.pyg import collater, patch  # noqa: PLC0415 (they import PyG)

    return getattr(collater if name == "Collater" else patch, name)


def install() -> None:
    lazy: dict[str, dict[str, object]] = {
        path: {"__getattr__": _of_pyg} for path in ("pyg.collater", "pyg.patch")
    }
    for path, names in {**_MOVED, **lazy}.items():
        name = f"fastbatch.{path}"
        vars(sys.modules.setdefault(name, types.ModuleType(name))).update(names)
    # `torch.load(weights_only=True)` allows a class by its module, so these keep their first one.
    batches.Sequences.__module__ = batches.FlatSequences.__module__ = "fastbatch.packing.recipe"
    padded.Padded.__module__, Store.__module__ = "fastbatch.padding.batches", "fastbatch.store"
