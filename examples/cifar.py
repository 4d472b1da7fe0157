"""A small CNN with torchvision's augmentation. A run that is stopped resumes to the same weights.

python -m examples.cifar                # on generated images
python -m examples.cifar --folder data  # on CIFAR-10, which torchvision has downloaded there
"""

from __future__ import annotations

import argparse
import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import datasets, transforms

import fastbatch

PREPARE = transforms.Compose(
    [transforms.ToTensor(), transforms.Normalize((0.4914, 0.4822, 0.4465), (0.247, 0.243, 0.261))]
)
AUGMENT = transforms.Compose(
    [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip(), PREPARE]
)


def generated(count: int) -> tuple[Tensor, Tensor]:
    """Noise with horizontal stripes, whose width is the class, and outlasts a crop and a flip."""
    generator = torch.Generator().manual_seed(count)
    labels = torch.randint(10, (count,), generator=generator)
    stripes = torch.arange(32)[:, None] // (labels.view(-1, 1, 1, 1) + 1) % 2
    noise = torch.randint(128, (count, 3, 32, 32), generator=generator)
    return (noise + 127 * stripes).to(torch.uint8), labels


def loader_of(folder: Path | None, train: bool) -> fastbatch.Loader:
    transform = AUGMENT if train else PREPARE
    if folder is None:
        data = generated(2_560 if train else 512)
        return fastbatch.Loader(data, 128, shuffle=train, transform=transform, device="auto")
    dataset = datasets.CIFAR10(folder, train, transform)  # its own transform is picked up
    return fastbatch.Loader(dataset, 128, shuffle=train, device="auto")


def cnn() -> nn.Module:
    blocks = [
        nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU())
        for inputs, outputs in ((3, 16), (16, 32), (32, 64))
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def train(folder: Path | None, epochs: int, saved: bytes = b"") -> tuple[nn.Module, bytes]:
    """Return the model, and a checkpoint from the middle of the first epoch."""
    loader = loader_of(folder, train=True)
    model = cnn().to(loader.store.device)
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
    if saved:
        for name, state in torch.load(io.BytesIO(saved), weights_only=True).items():
            parts[name].load_state_dict(state)

    checkpoint = io.BytesIO()
    for epoch in range(loader.state_dict()["epoch"], epochs):
        loader.set_epoch(epoch)
        for step, (images, labels) in enumerate(loader):
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if (epoch, step) == (0, len(loader) // 2):
                torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(f"Epoch {epoch}: loss {loss.item():.3f}")
    return model, checkpoint.getvalue()


@torch.no_grad()
def accuracy(model: nn.Module, loader: fastbatch.Loader) -> float:
    model.eval()
    right = sum((model(images).argmax(1) == labels).sum() for images, labels in loader)
    return float(right) / len(loader.dataset)


def main(folder: Path | None, epochs: int) -> None:
    torch.backends.cudnn.deterministic = True
    whole, checkpoint = train(folder, epochs)
    print(f"Test accuracy: {accuracy(whole, loader_of(folder, train=False)):.1%}")
    print("Again, from the checkpoint in the middle of epoch 0")
    resumed, _ = train(folder, epochs, checkpoint)  # the checkpoint brings the loader's seed
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    print("The weights are identical.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="the one that holds cifar-10-batches-py")
    parser.add_argument("--epochs", type=int, default=2)
    main(**vars(parser.parse_args()))
