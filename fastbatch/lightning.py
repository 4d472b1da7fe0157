"""fastbatch under Lightning."""

from .integrations.lightning.datamodule import DataModule, _Chain

__all__ = ["DataModule"]

DataModule.__module__ = _Chain.__module__ = __name__  # by which a pickle names them
