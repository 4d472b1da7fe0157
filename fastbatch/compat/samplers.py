"""Samplers that were pickled with all their insides -> what today's `_to_pickle` returns."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from ..epochs.spans import ShardPosition, own, parts
from ..formats.upgrades import Saved
from ..kernels.cpu import HOST

Old = Mapping[str, Any]  # the attributes of an object whose class is gone


def of_sampler(old: Saved) -> Saved:
    """Take its insides out of `old`. A loader's own sampler and a `ShardLoader`'s are such too."""
    sharded, budget = "_names" in old, _budget(old)
    ranks, tickets = vars(old.pop("_ranks")), old.pop("_tickets", None)
    rank, size = ranks["_given"] or (None, None)
    lengths, draw = old["lengths"] if sharded else None, old.pop("_draw", None)
    epochs, length = vars(old.pop("_epochs")), old.pop("_length", None)
    notes: Saved = {}
    if budget is not None and budget["grouped"]:
        notes["groupings"] = list(map(list, epochs.get("groupings", ())))
    elif budget is not None:
        notes["draw"] = epochs.get("draw", 0) if draw is None else draw
    made, store = old.pop("_of_loader", sharded), old.pop("_store", None)
    device = old.pop("_device", HOST) if sharded else old.pop("device")
    saved = {
        "device": None if store is not None and store.device == device else device,
        "n": sum(lengths or ()) if sharded else old.pop("_n"),
        "uneven": old.pop("_uneven"),
        "store": store,
        "num_samples": length if tickets and length != len(tickets[HOST]) else None,
        "role": "made" if made else "alone",
        "asked_seed": old.pop("_asked_seed"),
        "ranks": {"distributed": ranks["_distributed"], "rank": rank, "world_size": size}
        | {"agreed": ranks["_agreed"]},
        "shards": (old.pop("_names"), lengths) if sharded else None,
        "budget": budget,
        "tickets": tickets and tickets[HOST],
        "progress": of_epochs(epochs, "left" if sharded and budget else "position", notes),
    }
    for name in ("_chunker", "_most", "_counts", "_checksums", "_end"):
        old.pop(name, None)
    return saved


def _budget(old: Saved) -> Saved | None:
    if "_lengths" in old:
        each, padded, most = old.pop("_lengths")
        return {"costs": each[:, None], "limits": [most], "padded": int(padded), "grouped": True}
    if "_costs" in old:
        return {"costs": old.pop("_costs"), "limits": old.pop("_budgets"), "grouped": False}
    if (key := "budget" if "_names" in old else "_budget") not in old:
        return None
    if (budget := old.pop(key)) is None:  # the samples' sizes were not known yet
        return {"costs": torch.empty(0, 1, device=HOST), "limits": [], "grouped": False}
    padded = (1 << len(budget.limits)) - 1 if budget.padded else 0
    return {"costs": budget.costs, "limits": budget.limits, "padded": padded, "grouped": False}


def of_epochs(epochs: Old, key: str, notes: Saved) -> Saved:
    """`key` is that of the position in a state."""

    def position(epoch: int, place: Any) -> Saved:
        if not isinstance(place, tuple):
            return {"epoch": epoch, key: place, **notes}
        if key != "left":
            return {"epoch": epoch, **ShardPosition(*place[:3]).state(), **notes}
        left = None if place[3] is None else [[span.start, span.stop] for span in place[3]]
        return {"epoch": epoch, key: left, **notes}

    loaded, latest = epochs["_loaded"], epochs["_latest"]
    return {
        **{name: epochs.get(name, 0) for name in ("seed", "lap", "draws")},
        "next epoch": epochs["next"],
        "set epoch": None,
        "latest position": latest and position(latest[0], _reached(vars(latest[1]))),
        "loaded position": loaded and position(*loaded),
        "loaded state": None,
    }


def _reached(old: Old) -> Any:
    """The position of a pass, of whichever class. The first release had other names."""
    if "total" in old:  # of the user's sampler
        return None if old["done"] == old["total"] else old["done"]
    if "_marks" in old:
        return _reached_in_shards(old)
    share = vars(old.get("rank_slice") or old["share"]) if "_lends" not in old else old
    steps = old["done" if "done" in old else "made"] - operator.length_hint(old.get("items", ()))
    ended = steps >= share["steps"]
    at = share["length"] if ended else share["start"] + share["ranks"] * _taken(share, steps)
    if "bounds" not in old:
        return at
    return old["_length"] if ended and "_length" in old else old["bounds"][at]


def _reached_in_shards(old: Old) -> Any:
    if (found := old.get("rank_slice", old.get("share"))) is None:
        return old["_marks"][-1 - old["read_ahead"]]
    share, start = vars(found), old["_start"]
    if (steps := share["done"]) >= share["steps"]:
        return old["_end"]
    if "_batches" not in old:
        return ShardPosition(*start[:3]).after(share["ranks"], _taken(share, steps))
    whole, bounds, ranks, before = old["_batches"]
    numbers = (own(len(bounds) - 1, rank, ranks)[before + steps :] for rank in range(ranks))
    wanted = [range(bounds[each[0]], bounds[each[-1] + 1]) for each in numbers if each]
    left = [span for each in parts(whole, wanted) for span in each]
    return (0, 0, (), left) if steps else start


def _taken(share: Old, steps: int) -> int:
    return steps * share["batch_size"] - (share["_lends"] and steps == share["steps"] - 1)


def of_users_sampler(old: Old, n: int) -> Saved:
    """What `UserEpoch.pickled` returns."""
    draws = vars(old["draws"]) if old.get("draws") else None
    return {
        "batch_sampler": old["batches"],
        "distributed": old.get("distributed", old.get("_distributed")),
        "n": n,
        "progress": of_epochs(vars(old.get("epochs") or old["_epochs"]), "batches", {}),
        "draws": draws
        and {name: draws[f"_{name}"] for name in ("seed", "lap", "samples", "epoch")},
    }
