"""`register()` keeps PyG's own draws, unless it is told to `augment`."""

import random

import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_same
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory, random_clouds
from fastbatch.integrations.serving.iterators import StoreIterator

CLOUDS = random_clouds(8, 5)
TRANSFORM = T.Compose([T.Center(), T.RandomScale((1, 2))])


def epochs(loader):
    torch.manual_seed(1), random.seed(1)
    return [list(loader) for _ in range(2)]


@pytest.mark.parametrize(
    ("augment", "transform", "advice"),
    [
        (False, TRANSFORM, "augment=True"),
        (True, T.Compose([TRANSFORM, lambda graph: graph]), "lambda"),
        (True, T.Compose([TRANSFORM, T.Center()]), "Center"),
    ],
)
def test_the_stock_batches_are_kept(augment, transform, advice):
    loader = DataLoader(InMemory(CLOUDS, transform), 3, shuffle=True)
    stock = epochs(loader)
    fastbatch.pyg.register(augment=augment)
    with pytest.warns(UserWarning, match=advice):
        assert_same(epochs(loader), stock)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("rows", [slice(None), slice(2, 7)])
def test_with_augment_the_order_is_kept_and_the_draws_are_ours(rows):
    centered = epochs(DataLoader(InMemory(CLOUDS, T.Center())[rows], 3, shuffle=True))
    fastbatch.pyg.register(augment=True)
    loader = DataLoader(InMemory(CLOUDS, TRANSFORM)[rows], 3, shuffle=True)
    ours, scales = epochs(loader), []
    assert isinstance(iter(loader), StoreIterator)
    assert_same(epochs(loader), ours)
    for batch, plain in zip(ours[0] + ours[1], centered[0] + centered[1], strict=True):
        scale = (batch.pos / plain.pos)[batch.ptr[:-1], 0]
        torch.testing.assert_close(batch.pos, plain.pos * scale[batch.batch, None])
        scales += scale.tolist()
    assert len(set(scales)) == 2 * len(loader.dataset)
    assert 1 <= min(scales) < max(scales) <= 2


def test_an_edit_of_the_transform_is_seen():
    fastbatch.pyg.register(augment=True)
    dataset = InMemory(CLOUDS, T.RandomScale((2, 2)))
    loader = DataLoader(dataset, 8)
    (before,) = loader
    dataset.transform.scales = (4, 4)
    (after,) = loader
    assert_same(after.pos, before.pos * 2)


class WithTransform(torch.utils.data.Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        return self.transform(self.samples[index].clone())


@pytest.mark.parametrize("augment", [False, True])
@pytest.mark.parametrize("mark", [fastbatch.deterministic, lambda dataset: dataset])
def test_a_dataset_of_ones_own_is_sent_to_the_loader_that_takes_it(augment, mark):
    dataset = mark(WithTransform(CLOUDS, TRANSFORM))
    loader = DataLoader(dataset, 3, shuffle=True)
    stock = epochs(loader)
    fastbatch.register(augment=augment)
    with pytest.warns(UserWarning, match="of its own and the random transform.*fastbatch.Loader"):
        assert_same(epochs(loader), stock)
    advised = fastbatch.Loader(dataset, 3, seed=1)
    assert_same(epochs(advised), epochs(fastbatch.Loader(CLOUDS, 3, seed=1, transform=TRANSFORM)))
