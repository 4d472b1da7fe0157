"""Lightning with the data on the device: stop in mid-epoch, and go on from the checkpoint.

python -m examples.datamodule
"""

from __future__ import annotations

import functools
import tempfile
from typing import Any

import lightning
import torch
from torch import Tensor

from examples.data import random_graphs
from examples.models import GIN
from fastbatch.integrations.lightning.datamodule import DataModule


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = GIN(features=16, classes=2)

    def training_step(self, batch: Any) -> Tensor:
        return torch.nn.functional.cross_entropy(self.model(batch), batch.y)

    def validation_step(self, batch: Any) -> None:
        accuracy = (self.model(batch).argmax(1) == batch.y).float().mean()
        # Left to itself, Lightning would weight a batch by its nodes.
        self.log("accuracy", accuracy, batch_size=batch.num_graphs, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def main() -> None:
    lightning.seed_everything(0)
    # As functions, so that each rank makes its data only when it needs them.
    train = functools.partial(random_graphs, 2_000)
    val = functools.partial(random_graphs, 500, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = None
        for max_steps in (20, 80):  # an epoch has 16
            trainer = lightning.Trainer(
                max_steps=max_steps,
                devices=1,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            data = DataModule(train, val, batch_size=128)
            trainer.fit(Classifier(), data, ckpt_path=checkpoint)
            trainer.save_checkpoint(checkpoint := f"{folder}/last.ckpt")
            state, accuracy = data.state_dict(), trainer.callback_metrics["accuracy"]
            print(f"Epoch {state['epoch']}, sample {state['position']}: accuracy {accuracy:.2f}")


if __name__ == "__main__":
    main()
