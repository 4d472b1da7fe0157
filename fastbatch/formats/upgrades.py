"""How our objects are pickled, and where compat/ steps in for what earlier releases have stored."""

from __future__ import annotations

import dataclasses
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
    # From an object, and attributes that have no format number, to today's attributes.
    attributes: Callable[[Any, Saved], Saved] = lambda made, attributes: attributes


converters = Converters()


def packed(found: Packed, read: Callable[[], None] = lambda: None) -> Packed:
    return converters.packed(found, read)


class Pickled:
    """Pickles as a format number and what `_saved` returns, beside any attributes of the user's."""

    _INSIDE: ClassVar[tuple[str, ...]] = ()  # the attributes that `_restore` sets

    def _saved(self) -> Saved:
        """Plain values, the user's own objects, and those of public classes."""
        raise NotImplementedError

    def _restore(self, saved: Saved) -> None:
        """It must neither pack nor wait for another rank."""
        raise NotImplementedError

    def __getstate__(self) -> Saved:
        others = {name: value for name, value in vars(self).items() if name not in self._INSIDE}
        return {**others, KEY: {"format": FORMAT, **self._saved()}}

    def __setstate__(self, attributes: Saved) -> None:
        attributes = dict(
            attributes if KEY in attributes else converters.attributes(self, attributes)
        )
        saved = attributes.pop(KEY, None)
        if saved is not None and saved["format"] > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was pickled in format {saved['format']}, and this "
                f"fastbatch reads up to {FORMAT}. Upgrade fastbatch."
            )
        vars(self).update(attributes)
        if saved is not None:
            self._restore(saved)
