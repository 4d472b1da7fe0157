"""Makes PyG's own `DataLoader` and `DenseDataLoader` serve their batches from stores."""

from __future__ import annotations

from ...base.arguments import Device
from ...base.libraries import is_pygs
from ..serving.patch import Patch, Registration, Status
from .loaders import CLASSES, rules_of

_patch = Patch(CLASSES, "fastbatch.pyg.register()", rules_of)


def register(
    device: Device | None = None, freeze: bool = False, *, augment: bool = False
) -> Registration:
    """Serve PyG's `DataLoader`s from stores, from their next `iter()` on, wherever that is safe.

    That includes `DenseDataLoader`. Batches and random numbers stay the same. Any other loader of
    PyG's takes the stock path, with a warning. So does, without one, a pass that a store would not
    speed up. A second call replaces the options. As a context manager, it lasts for the block.

    Args:
        device: Keep the stores, and deliver all batches, on this device. "auto" is the current
            GPU, or else the CPU.
        freeze: Serve any map-style dataset and any transform too, by reading each sample once.
            `fastbatch.deterministic` says that of one dataset or transform.
        augment: Serve an `InMemoryDataset` whose random transforms fastbatch fuses. Their draws
            have the same distribution as PyG's, but are other numbers.

    >>> loader = DataLoader([Data(x=torch.ones(2, 1))] * 3, batch_size=2)
    >>> with fastbatch.pyg.register():
    ...     fastbatch.pyg.status(loader).served, [batch.num_graphs for batch in loader]
    (True, [2, 1])
    """
    return _patch.register(device, freeze, augment)


def unregister() -> None:
    """Give PyG's `DataLoader` its own path back, and free the stores.

    A loader with persistent workers keeps the iterator that it has, as it does in torch.

    >>> fastbatch.pyg.unregister()
    """
    _patch.unregister()


def status(loader: object) -> Status:
    """Say which path the loader's next pass takes, and why. It packs the dataset to find out.

    >>> print(fastbatch.pyg.status(DataLoader([Data()])))
    On the stock path. fastbatch.pyg.register() has not been called.
    """
    if not is_pygs(loader):
        return Status(False, f"{type(loader).__name__} is not PyG's DataLoader.")
    return _patch.status(loader)
