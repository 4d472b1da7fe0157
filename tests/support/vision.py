"""torchvision's transforms, and its datasets with generated pixels. Importing this may skip."""

import numpy as np
import pytest
import torch

torchvision = pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")
v1, v2 = torchvision.transforms, pytest.importorskip("torchvision.transforms.v2")
MEAN, STD = (0.49, 0.48, 0.45), (0.25, 0.24, 0.26)
both = pytest.mark.parametrize("T", [v1, v2], ids=["v1", "v2"])


def pixels(count, *shape):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(256, (count, *shape), dtype=torch.uint8, generator=generator)


def dataset(name, count, transform=None, target_transform=None):
    """One of the real classes, as it is once it has read its files."""
    cls = getattr(torchvision.datasets, name)
    made = cls.__new__(cls)
    torchvision.datasets.VisionDataset.__init__(made, "", None, transform, target_transform)
    labels = torch.arange(count) % 10
    if "MNIST" in name:
        made.data, made.targets = pixels(count, 28, 28), labels
    elif name == "SVHN":
        made.data = np.transpose(pixels(32, 32, 3, count).numpy(), (3, 2, 0, 1))
        made.labels = labels.numpy()
    else:
        made.data, made.targets = pixels(count, 3, 32, 32).numpy(), labels.tolist()
        made.data = made.data.transpose(0, 2, 3, 1)
    return made


def cifar_transform(T=v1):
    to_tensor = [v1.ToTensor()] if T is v1 else [v2.ToImage(), v2.ToDtype(torch.float32, True)]
    steps = T.RandomCrop(32, padding=4), T.RandomHorizontalFlip(), *to_tensor
    return T.Compose([*steps, T.Normalize(MEAN, STD)])


class Transformed(torch.utils.data.Dataset):
    def __init__(self, items, transform):
        self.items, self.transform = items, transform

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.transform(self.items[index]) if self.transform else self.items[index]
