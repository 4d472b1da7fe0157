"""Takes out of a dataset a transform of several values, as in `self.transforms(image, mask)`."""

from __future__ import annotations

import dataclasses
from typing import Any

from torch.utils.data import Subset

from ..schema.containers import is_sequence
from ..schema.objects import ATOMS
from ..stages.transforms import known, samples
from ..stages.transforms.geometry import forms_in, has_targets
from .pending import Deferred, Pending


@dataclasses.dataclass(frozen=True, slots=True)
class Argument(Pending):
    """Stands in for one of the results."""

    place: tuple[int, int] = (0, 0)  # among how many
    transform: Any = None  # the `DeferredOwn` that was given it


class DeferredOwn(Deferred):
    """Stands in for a dataset's own transform."""

    def __init__(self, transform: Any) -> None:
        super().__init__(transform)
        self.together = Deferred(transform, whole=True)
        self.is_v2 = all(known.is_known(step) and known.is_v2(step) for step in self._steps)

    def __call__(self, *values: Any) -> Any:
        if len(values) == 1:
            if isinstance(values[0], dict) and has_targets(forms_in(values[0])):
                return self.together(*values)
            return super().__call__(*values)
        return tuple(
            Argument(value, "object", self._steps, None, (at, len(values)), self)
            for at, value in enumerate(values)
        )


class Joint(Subset[Any]):
    """Makes one `Pending` of each sample that holds `Argument`s."""

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset, range(len(dataset)))

    def __getitem__(self, index: Any) -> Any:
        return _joined(self.dataset[index])

    def __getitems__(self, indices: list[int]) -> list[Any]:
        return list(map(_joined, super().__getitems__(indices)))


def _joined(sample: Any) -> Any:
    every = list(samples.leaves(sample))
    found = [leaf for leaf in every if isinstance(leaf, Argument)]
    alone = is_sequence(sample) and all(isinstance(item, Argument) for item in sample)
    # v2 does the same in any container, and passes numbers and text on.
    beside_atoms = all(isinstance(leaf, Argument) or type(leaf) in ATOMS for leaf in every)
    in_order = [leaf.place for leaf in found] == [(at, len(found)) for at in range(len(found))]
    if not (found and in_order and (alone or (beside_atoms and found[0].transform.is_v2))):
        raise ValueError("The dataset does not return just the results of its joint transform.")
    values = samples.mapped(lambda leaf: leaf.value if isinstance(leaf, Argument) else leaf, sample)
    return found[0].transform.together(values)
