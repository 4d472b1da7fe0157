"""Plain DDP with checkpoints. Kill it at any time, and start it again on any number of ranks.

torchrun --nproc-per-node=2 -m examples.ddp --checkpoint /tmp/ddp.pt
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fastbatch
from examples.data import random_graphs
from examples.models import GIN


def train(checkpoint: Path, epochs: int) -> None:
    graphs = random_graphs(2_001)
    loader = fastbatch.Loader(graphs, 64, shuffle=True, distributed=True, device="auto")
    model = torch.nn.parallel.DistributedDataParallel(GIN(16, 2).to(loader.store.device))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    for epoch in range(loader.state_dict()["epoch"], epochs):
        loader.set_epoch(epoch)
        for step, batch in enumerate(loader):
            loss = torch.nn.functional.cross_entropy(model(batch), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 5 == 0 and dist.get_rank() == 0:
                partial = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(checkpoint)
                position = loader.state_dict()["position"]
                print(f"Epoch {epoch}, sample {position}: loss {loss.item():.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    if torch.cuda.is_available():  # first: device="auto" is the current GPU
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    train(options.checkpoint, options.epochs)
    # With the model gone and the ranks idle: a group that a DDP model outlives can hang at exit.
    dist.barrier()
    dist.destroy_process_group()
