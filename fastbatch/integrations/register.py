"""Makes torch's own `DataLoader`, and PyG's where that is in use, serve its batches from stores."""

from __future__ import annotations

from torch.utils.data import DataLoader

from ..base.arguments import Device
from ..base.libraries import is_pygs
from ..kernels.torch_internals import AnyLoader
from .lightning import lightning_internals
from .serving.patch import Patch, Registration, Status
from .serving.rules import Rules
from .serving.torch_rules import TorchRules


def _rules_of(loader: AnyLoader) -> type[Rules] | str:
    if not is_pygs(loader):
        return TorchRules
    from .pyg.loaders import rules_of  # noqa: PLC0415 (the user has imported PyG by now)

    return rules_of(loader)


_patch = Patch([DataLoader], "fastbatch.register()", _rules_of)


def register(
    device: Device | None = None, freeze: bool = False, *, augment: bool = False
) -> Registration:
    """Serve torch's and PyG's `DataLoader`s from stores, from their next `iter()` on, where safe.

    Batches and random numbers stay the same, and edits of a dataset are seen. Any other loader
    takes the stock path, with one warning. So does, without one, a pass that a store would not
    speed up. A second call replaces the options. As a context manager, it lasts for the block.

    Args:
        device: Keep the stores, and deliver all batches, on this device. "auto" is the current
            GPU, or else the CPU.
        freeze: Serve every map-style dataset and transform, by reading each sample once.
            `deterministic` says that of one dataset or transform, and is the safer way.
        augment: Serve torchvision's and PyG's datasets whose random transforms fastbatch fuses.
            Their draws have the same distribution as the originals', but are other numbers.

    >>> loader = torch.utils.data.DataLoader(torch.arange(3), batch_size=2)
    >>> with fastbatch.register():
    ...     fastbatch.status(loader).served, list(loader)
    (True, [tensor([0, 1]), tensor([2])])
    """
    return _patch.register(device, freeze, augment)


def unregister() -> None:
    """Undo `register`, and free its stores. `pyg.register` has an `unregister` of its own.

    A loader with persistent workers keeps the iterator that it has, as it does in torch.

    >>> fastbatch.unregister()
    """
    _patch.unregister()


def status(loader: object) -> Status:
    """Say which path the loader's next pass takes, and why. It packs the dataset to find out.

    >>> print(fastbatch.status(torch.utils.data.DataLoader([1, 2])))
    On the stock path. fastbatch.register() has not been called.
    """
    loader = lightning_internals.inside_fabric(loader)
    loader = getattr(loader, "base_dataloader", loader)  # Accelerate's
    if not isinstance(loader, DataLoader) and not is_pygs(loader):
        return Status(False, f"{type(loader).__name__} is not a DataLoader of torch's or PyG's.")
    return _patch.status(loader)
