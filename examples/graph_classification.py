"""A usual PyG script, before and after one line: the same weights, sooner.

python -m examples.graph_classification
"""

from __future__ import annotations

import sys
import time

import torch
from torch import Tensor
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory, has_real, random_graphs, real
from examples.models import GIN, train_epoch


def script() -> list[Tensor]:
    """It knows nothing of fastbatch."""
    torch.manual_seed(0)
    dataset = (real("NCI1") if has_real("NCI1") else InMemory(random_graphs(4_000))).shuffle()
    train_loader = DataLoader(dataset[:0.9], batch_size=128, shuffle=True)
    test_loader = DataLoader(dataset[0.9:], batch_size=128)
    model = GIN(dataset.num_features, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    start = time.perf_counter()
    for _ in range(5):
        train_epoch(model.train(), optimizer, train_loader)
        with torch.no_grad():
            right = sum(int((model.eval()(b).argmax(1) == b.y).sum()) for b in test_loader)
    accuracy = right / len(test_loader.dataset)
    print(f"  test accuracy {accuracy:.3f}, in {time.perf_counter() - start:.2f} s")
    return list(model.parameters())


if __name__ == "__main__":
    print("Before:")
    before = script()
    fastbatch.pyg.register()
    print("After fastbatch.pyg.register():")
    if not all(map(torch.equal, script(), before)):
        sys.exit("The weights differ.")
    print("The weights are identical.")
