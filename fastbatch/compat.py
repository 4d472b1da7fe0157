"""The names under which earlier releases pickled or saved what has since moved."""

import sys
import types

from . import adapter, api
from .base import memory
from .loaders import like_dataloader, shard_reader, suggest
from .padding import layout, unpadding
from .sampling import budgets, items, shards, slices, spans, user
from .schema import batches, recipe


class _Recipe:
    """Loads as a `Recipe` what was pickled with a tree of dicts."""

    def __new__(cls, *fields: object) -> recipe.Recipe:  # type: ignore[misc]
        return recipe.Recipe.from_state(dict(zip(recipe.Recipe._fields, fields, strict=False)))


def _renamed(new: type, **attributes: str) -> type:
    """Return a class that loads as `new`, with some attributes under new names."""

    class Old(new):
        def __setstate__(self, state: dict[str, object]) -> None:
            self.__class__ = new
            self.__dict__.update({attributes.get(name, name): state[name] for name in state})

    return Old


_MOVED: dict[str, dict[str, object]] = {
    "default": {"collate": api.collate, "use": api.use},
    "files.reading": {"load": api.load},
    "loaders.dataloader": {"Positions": adapter.Positions},
    "loaders.face": {"Batches": like_dataloader.Batches, "as_dataset": like_dataloader.as_dataset},
    "loaders.orders": {
        "ForeignOrder": _renamed(
            user.UserSchedule,
            _n="n",
            _distributed="distributed",
            _stateful="stateful",
            _epochs="epochs",
        ),
        "Progress": user.UserProgress,
    },
    "loaders.shelf": {"Shelf": shard_reader.ShardReader},
    "packing.cutting": {"Packed": recipe.Packed},
    "packing.pack": {"pack": api.pack},
    "packing.recipe": {
        "FlatSequences": batches.FlatSequences,
        "Recipe": _Recipe,
        "Sequences": batches.Sequences,
    },
    "padding.batches": {"unpad": unpadding.unpad},
    "padding.layout": {"Room": layout.Axis},
    "sampling.budgets": {"_Deal": _renamed(budgets.BudgetSlice, share="rank_slice")},
    "sampling.chunks": {"Chunker": types.SimpleNamespace},  # which nothing reads now
    "sampling.items": {"_Progress": _renamed(items.ItemProgress, share="rank_slice", made="done")},
    "sampling.shards": {
        "Tour": _renamed(shards.ShardProgress, share="rank_slice"),
        "Visit": shards.ShardLoad,
    },
    "sampling.share": {"Share": slices.RankSlice},
    "sampling.spans": {"Place": spans.ShardPosition},
    "sampling.suggest": {"suggest_budget": suggest.suggest_budget},
}

# Both pickle and files/classes.py look in `sys.modules`, so an old module needs no file.
for _path, _names in _MOVED.items():
    _name = f"{__package__}.{_path}"
    vars(sys.modules.setdefault(_name, types.ModuleType(_name))).update(_names)
sys.modules[f"{__package__}.memory"] = memory  # which scripts in bug reports import


# `torch.load(weights_only=True)` allows a class by its module, so batches keep their old one.
batches.Sequences.__module__ = batches.FlatSequences.__module__ = f"{__package__}.packing.recipe"
