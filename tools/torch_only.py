"""Checks an installed fastbatch, from outside the checkout, with nothing but torch."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path

import torch

import fastbatch

package = Path(fastbatch.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert (package / "py.typed").exists()
assert (package / "kernels" / "gpu" / "collate.py").exists()
assert importlib.util.find_spec("kernels") is None, "another project's name is taken"

rows = torch.arange(100)
for backend in ("cpu", "torch"):
    batches = list(fastbatch.Loader(rows, 32, shuffle=True, seed=1, backend=backend))
    assert torch.equal(torch.cat(batches), fastbatch.permutation(100, seed=1))
assert fastbatch.pack([("a", 1), ("b", 2)]).collate([1])[0] == ("b",)
print(f"fastbatch {fastbatch.__version__} works from {package}")
