"""Predicts solubility, and names the worst prediction by the SMILES string in its batch.

    python -m examples.molecules

It needs RDKit. Without the ESOL dataset, it makes a few alcohols up.
"""

from __future__ import annotations

from typing import Any

import torch
from torch_geometric.utils import from_smiles

import fastbatch
from examples.data import has_real, real
from examples.models import GIN


def molecules() -> Any:
    if has_real("esol"):
        return real("esol")
    return [
        from_smiles("C" * n + "O").update({"y": torch.tensor([[-n / 2]])}) for n in range(1, 20)
    ]


def as_floats(batch: Any) -> Any:
    """Atom features are stored as integers. This runs once a batch, on the device."""
    return batch.update({"x": batch.x.float()})


def main() -> None:
    torch.manual_seed(0)
    loader = fastbatch.Loader(
        molecules(), 64, shuffle=True, device="auto", batch_transform=as_floats
    )
    print(loader.store)
    model = GIN(9, 1).to(loader.store.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(20):
        for batch in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), batch.y).backward()
            optimizer.step()
    errors: dict[str, float] = {}
    with torch.no_grad():
        for batch in loader:
            misses = (model.eval()(batch) - batch.y).abs().flatten().tolist()
            errors.update(zip(batch.smiles, misses, strict=True))
    worst = max(errors, key=errors.__getitem__)
    print(f"Mean training error {sum(errors.values()) / len(errors):.2f}")
    print(f"Worst: {worst}, off by {errors[worst]:.2f}")


if __name__ == "__main__":
    main()
