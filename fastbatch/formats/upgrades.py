"""How our objects are pickled, and where compat/ steps in for what earlier releases have stored."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias

from ..schema.recipe import Packed

FORMAT = 1
KEY = "_fastbatch"  # in an object's pickled attributes
Saved: TypeAlias = dict[str, Any]


@dataclasses.dataclass
class Converters:
    # From a store's contents, and the function that reads their data, to today's.
    packed: Callable[[Packed, Callable[[], None]], Packed] = lambda packed, read: packed
    # Edits the attributes of an object that was pickled with no format number into today's.
    attributes: Callable[[Any, Saved], None] = lambda made, attributes: None


converters = Converters()


def packed(found: Packed, read: Callable[[], None] = lambda: None) -> Packed:
    return converters.packed(found, read)


class Pickled:
    """Pickles as a format number and what `_to_pickle` returns, beside the user's attributes."""

    _INSIDE: ClassVar[tuple[str, ...]] = ()  # the attributes that `_from_pickle` sets

    def _to_pickle(self) -> Saved:
        """Plain values, the user's own objects, and those of public classes."""
        raise NotImplementedError

    def _from_pickle(self, saved: Saved) -> None:
        """It must neither pack nor wait for another rank."""
        raise NotImplementedError

    def __getstate__(self) -> Any:
        members = (item for cls in type(self).__mro__ for item in vars(cls).items())
        names = [name for name, kind in members if isinstance(kind, types.MemberDescriptorType)]
        slots = {name: getattr(self, name) for name in names if hasattr(self, name)}
        return (_with_ours(self, vars(self)), slots) if slots else _with_ours(self, vars(self))

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        for name, value in slots.items():
            setattr(self, name, value)
        _take_ours(self)

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass's own methods often go straight to `__dict__`, and never call these two."""
        super().__init_subclass__(**options)
        get, put = vars(cls).get("__getstate__"), vars(cls).get("__setstate__")

        def __getstate__(self: Pickled) -> Any:
            return _with_ours(self, get(self))  # type: ignore[misc]

        def __setstate__(self: Pickled, state: Any) -> None:
            put(self, state)  # type: ignore[misc]
            _take_ours(self)

        for own, ours in (get, __getstate__), (put, __setstate__):
            if own is not None:
                setattr(cls, ours.__name__, ours)


# ruff: disable[SLF001]
def _with_ours(made: Pickled, state: Any) -> Any:
    if not isinstance(state, dict) or KEY in state or state.keys().isdisjoint(made._INSIDE):
        return state
    others = {name: value for name, value in state.items() if name not in made._INSIDE}
    return {**others, KEY: {"format": FORMAT, **made._to_pickle()}}


def _take_ours(made: Pickled) -> None:
    attributes = vars(made)
    if KEY not in attributes:
        converters.attributes(made, attributes)
    if (saved := attributes.pop(KEY, None)) is None:
        return
    if saved["format"] > FORMAT:
        raise ValueError(
            f"This {type(made).__name__} was pickled in format {saved['format']}, and this "
            f"fastbatch reads up to {FORMAT}. Upgrade fastbatch."
        )
    made._from_pickle(saved)


# ruff: enable[SLF001]
