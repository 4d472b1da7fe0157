"""A packed dataset without the samples that it shares memory with, but has left out."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ..base import addresses
from ..base.gaps import without_gaps
from . import cutting
from .nodes import Role, referred
from .recipe import Packed, Recipe


def trimmed(packed: Packed) -> Packed:
    """Each sample is kept once, however often it is selected, and by however many of its stores."""
    return _trimmed([packed])[0]


def _trimmed(each: Sequence[Packed]) -> list[Packed]:
    alike: dict[object, list[int]] = {}
    for i, packed in enumerate(each):
        alike.setdefault(_identity(packed), []).append(i)
    cut = list(each)
    for places in alike.values():
        for i, packed in zip(places, _together([each[i] for i in places]), strict=True):
            cut[i] = packed
    inner = [store for packed in cut for store in packed.recipe.stores]
    stores = iter(_trimmed(inner) if inner else ())
    return [
        Packed(table, _used(recipe)._replace(stores=tuple([next(stores) for _ in recipe.stores])))
        for table, recipe in cut
    ]


def _identity(packed: Packed) -> object:
    """Equal for selections of the same samples."""
    table, recipe = packed
    tensors = table.offsets, *(column.data for column in table.columns)
    lists = [(i, id(recipe.objects[i])) for i in referred(recipe.tree, Role.VALUES, Role.NOTES)]
    return *map(addresses.view_of, tensors), *lists, *(id(each.table) for each in recipe.stores)


def _together(each: list[Packed]) -> list[Packed]:
    """Cut selections of one table down to the samples that any of them has."""
    selections = [p.table.selection for p in each if p.table.selection is not None]
    if len(selections) < len(each):
        return each
    rows, places = torch.cat(selections).unique(return_inverse=True)
    model = max(each, key=lambda packed: packed.planned)
    table, made = cutting.smallest(model._replace(table=model.table._replace(selection=None)), rows)
    if table.selection is not None:
        places = table.selection[places]
        table = table._replace(columns=without_gaps(table, table.data_device))
    cut, lists = [], set(referred(made.tree, Role.VALUES, Role.NOTES))
    for packed, own in zip(each, places.split(list(map(len, selections))), strict=True):
        pairs = zip(packed.table.columns, table.columns, strict=True)
        columns = tuple([old._replace(data=new.data) for old, new in pairs])
        whole = len(own) == len(table.offsets) - 1 and bool((own.diff() == 1).all())
        objects = [
            made.objects[i] if i in lists else o for i, o in enumerate(packed.recipe.objects)
        ]
        limits = cutting.limits_of(packed.recipe, rows)
        cut.append(
            Packed(
                table._replace(columns=columns, selection=None if whole else own, pins=()),
                packed.recipe._replace(objects=objects, limits=limits, stores=made.stores),
            )
        )
    return cut


def _used(recipe: Recipe) -> Recipe:
    """Without the objects of fields that it no longer has, which no cut reaches."""
    used = set(referred(recipe.tree, Role.CONSTANT, Role.VALUES, Role.NOTES))
    objects = [value if i in used else None for i, value in enumerate(recipe.objects)]
    return recipe._replace(objects=objects)
