"""Objects that were pickled with all their insides -> the attributes that today's pickles have."""

from __future__ import annotations

from typing import Any

import torch

from ..epochs.budget import Budget
from ..formats import pickling
from ..formats.upgrades import FORMAT, KEY, Saved
from ..kernels.order import MAX_SAMPLES
from ..kernels.table import Padding
from ..pipeline.loader import Loader
from ..pipeline.shard_loader import ShardLoader
from ..schema.recipe import Packed
from ..sources.wrappers import Ragged
from ..stages.padding.budget import Limit, Sizes, limits_of, measures_of
from ..stages.padding.layout import Axis, Layout
from ..store.store import Store, engine_of
from . import samplers

Shapes = tuple[int, dict[Axis, int]] | None  # the slots and the capacities of a padded batch


def converted(made: object, old: Saved) -> None:
    """Replace our attributes, unless they are today's already. The user's own stay."""
    if isinstance(made, Ragged):
        saved: Saved = {"padding": tuple(old.pop("padding", Padding()))}
    elif isinstance(made, Loader) and "_shapes" in old:
        saved = _loader(old)
    elif isinstance(made, ShardLoader) and ("_reader" in old or "_shelf" in old):
        saved = _shard_loader(old)
    elif "_epochs" in old and "_ranks" in old:
        saved = samplers.of_sampler(old)
    elif "_epochs" in old:  # a sampler of single indices
        saved = {"progress": samplers.of_epochs(vars(old.pop("_epochs")), "position", {})}
    elif "_training" in old and "_arguments" not in old:
        saved = _data_module(old)
    else:
        return
    old[KEY] = {"format": FORMAT, **saved}


def _loader(old: Saved) -> Saved:
    store: Store = old.pop("store")
    sampler, shapes, dataset = old.pop("sampler"), old.pop("_shapes"), old.pop("dataset")
    custom = old.pop("_custom", None) or old.pop("_foreign", None)
    packed, data = engine_of(store).packed, dataset
    if (options := old.pop("_options", None)) is not None:
        packing, ordering, max_nodes, max_edges, pad, max_tokens, grouped = options
        sizes = Sizes(max_nodes, max_edges, max_tokens, grouped, pad)
    else:  # the first release kept no arguments, so its store is all that can be packed again
        packing, ordering, data = {}, {}, store
        sampling = None if custom else sampler.__sampling__
        sizes = _sizes(packed, sampling and sampling.budget, shapes)
        if sampling is not None:
            sampling.role = "made"
    if custom is None and sampler.__sampling__.role == "alone":
        sampler.__sampling__.role = "given"
    arguments = {name: old.pop(name) for name in ("generator", "pin_memory")}
    arguments |= {name: ordering.get(name) for name in ("seed", "weights")}
    for (
        name
    ) in "_foreign _on_device _changes _warned _remedy _recorder _watch batch_sampler".split():  # noqa: SIM905
        old.pop(name, None)
    return {
        "arguments": arguments | _with_units(sizes, packed, shapes)._asdict(),
        "pack options": packing,
        "dataset": dataset,
        "packed from": data,
        "store": store,
        "fitting batch size": None,
        "sampler": sampler
        if custom is None
        else samplers.of_users_sampler(vars(custom), len(store)),
    }


def _shard_loader(old: Saved) -> Saved:
    reader = vars(old.pop("_reader", None) or old.pop("_shelf"))
    asked, found, sizes = old.pop("_asked", None), reader.get("sizes"), None
    asked = Sizes() if asked is None else Sizes(asked[1], asked[2], pad=asked[3])
    if found is not None:
        whole, shapes = vars(found)["_whole"], vars(found)["_shapes"]
        asked = _with_units(
            _sizes(whole, old["sampler"].__sampling__.budget, shapes), whole, shapes
        )
        sizes = {"schema": pickling.state_of(vars(found)["_model"]), "offsets": whole.table.offsets}
    for name in ("_straggler", "_watch", "shards", "dataset"):
        old.pop(name, None)
    return {
        **{name: reader[name] for name in ("keys", "lengths", "unchecked")},
        **{name: reader[f"_{name}"] for name in ("load", "verify")},
        "device": old.pop("_device"),
        "weights": None,
        "options": {**reader["_pack_options"], "backend": reader["_backend"]},
        "counted": reader.get("counted", False),
        "asked": asked._asdict(),
        "sizes": sizes,
        "model": None,
    }


def _sizes(packed: Packed, budget: Budget | None, shapes: Shapes) -> Sizes:
    """The arguments that give this budget, found by what each sample costs under it."""
    sizes = Sizes(pad=shapes is not None)
    left = list(zip(budget.costs.unbind(1), budget.limits, strict=True)) if budget else []
    for unit in ("nodes", "edges"):
        kinds = dict.fromkeys(m.type for m in measures_of(packed) if m.unit == unit)
        found: dict[Any, int] = {}
        for costs, most in list(left) if kinds else ():
            each = {k: _limits(packed, unit, k, sizes.pad) for k in [None, *filter(None, kinds)]}
            # Types that cost alike were bounded alike, whichever of them was named.
            alike = [kind for kind, own in each.items() if _costs_are(own[0], costs, sizes.pad)]
            if None in found or not alike:
                continue
            for kind in alike[:1] if alike[0] is None and not found else filter(None, alike):
                given = most + each[kind][0].given - each[kind][0].most
                found[kind] = min(given, found.get(kind, given))
            del left[: len(each[alike[0]])]
        sizes = sizes._replace(**{f"max_{unit}": found.get(None, found or None)})  # type: ignore[arg-type]
    return sizes


def _limits(packed: Packed, unit: str, kind: object, pad: Any) -> list[Limit]:
    asked: Saved = {f"max_{unit}": MAX_SAMPLES if kind is None else {kind: MAX_SAMPLES}}
    return limits_of(packed, Sizes(pad=pad, **asked))


def _costs_are(limit: Limit, costs: torch.Tensor, pad: object) -> bool:
    """A padded dense graph used to cost as much as the largest."""
    own = limit.costs.max().expand_as(costs) if pad and limit.stacked else limit.costs
    return torch.equal(own, costs)


def _with_units(sizes: Sizes, packed: Packed, shapes: Shapes) -> Sizes:
    """Say what the fields in doubt have rows for, which earlier releases guessed."""
    if shapes is None:
        return sizes
    rows = {axis.field or (axis.measure and axis.measure[:3]): n for axis, n in shapes[1].items()}
    units: dict[str, str] = {}
    for axis, (_, key, choices, _) in Layout(packed).ambiguous.items():
        fitting = (
            unit
            for unit, own in choices.items()
            if axis.field not in rows
            or own is None
            or rows.get(own.measure and own.measure[:3]) == rows[axis.field]
        )
        units[key] = next(fitting, next(iter(choices)))
    return sizes._replace(
        pad={**units, **(sizes.pad if isinstance(sizes.pad, dict) else {})} or True
    )


def _data_module(old: Saved) -> Saved:
    every, training = old.pop("_every"), old.pop("_training")
    last, chain = every.pop("batch_transform"), list(training["batch_transform"] or ())
    transforms: Any = old.pop("_transforms", (None, None))
    arguments = {
        **{name: training[name] for name in ("drop_last", "uneven", "weights", "num_samples")},
        **{name: old.pop(f"_{name}") for name in ("data", "shuffle", "device")},
        **{"transform": transforms[0], "eval_transform": transforms[1], "eval_uneven": None},
        "sizes": Sizes(**every)._asdict(),
        "seed": old.pop("_asked_seed"),
        "train_transform": chain[0] if len(chain) > (last is not None) else None,
        "batch_transform": last,
        "pack options": old.pop("_pack_options"),
    }
    made = {"seed": old.pop("_seed"), "splits": old.pop("_made"), "loader": old.pop("_loader")}
    return {"arguments": arguments, **made}
