"""A tiny GPT under Lightning, on shards of tokens that are made only when their turn comes.

python -m examples.gpt_shards --devices 2
"""

from __future__ import annotations

import argparse
import functools
import math

import lightning
import torch
from torch import Tensor, nn

import fastbatch
from fastbatch.integrations.lightning.datamodule import DataModule

VOCABULARY, CONTEXT, STRIDE, WINDOWS = 32, 16, 8, 500  # windows in a shard


def load(key: int) -> tuple[Tensor, Tensor]:
    """Make a shard: tokens that count up by 1 or 2. Yours would be read from a file."""
    generator = torch.Generator().manual_seed(key)  # not the global one: training runs meanwhile
    steps = torch.randint(1, 3, ((WINDOWS - 1) * STRIDE + CONTEXT + 1,), generator=generator)
    tokens = steps.cumsum(0) % VOCABULARY
    return tokens[:-1].unfold(0, CONTEXT, STRIDE), tokens[1:].unfold(0, CONTEXT, STRIDE)


class GPT(lightning.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, VOCABULARY)

    def loss(self, batch: list[Tensor]) -> Tensor:
        inputs, targets = batch
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, self.device)
        hidden = self.block(self.tokens(inputs) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.loss(batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch: list[Tensor]) -> None:
        self.log("test_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 0.01)


def main(devices: int) -> None:
    lightning.seed_everything(0)
    shards = functools.partial(
        fastbatch.ShardLoader,
        batch_size=64,
        load=load,
        lengths=WINDOWS,
        distributed=True,
        device="auto",
    )
    data = DataModule(
        train=shards(range(10), shuffle=True),
        val=shards(range(10, 12), uneven="keep"),
        test=shards([12], uneven="keep"),
    )
    trainer = lightning.Trainer(
        max_epochs=2,
        devices=devices,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model := GPT(), data)
    loss = trainer.test(model, data, verbose=False)[0]["test_loss"]
    trainer.print(f"Test loss {loss:.2f}; the best possible is {math.log(2):.2f}")
    if torch.distributed.is_initialized():  # Lightning leaves gloo's threads running into the exit
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    if loss > 1:
        raise SystemExit("The model has not learnt to count.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    main(parser.parse_args().devices)
