"""`fastbatch.register()` changes nothing that a script can see, except the time."""

import collections
import gc
import itertools
import re
import weakref

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.loader
from oracle import DEVICE, assert_same, tensors_of
from registered import compare_torch as compare
from registered import run
from torch import nn
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    random_split,
)

import fastbatch
from examples.data import random_graphs
from fastbatch import deterministic, register, status, unregister

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:This process"),
    pytest.mark.usefixtures("tiny_passes_are_served"),
]
Pair = collections.namedtuple("Pair", "x y")


def table(count=10):
    return TensorDataset(torch.arange(3.0 * count).view(count, 3), torch.arange(count))


def epochs(loader, count=2):
    """Batches, with a draw of the model's after each."""
    return [(batch, torch.rand(1)) for _ in range(count) for batch in loader]


class Rows(Dataset):
    """A few lines over arrays, as people write them."""

    def __init__(self, transform=None):
        self.x, self.transform = np.arange(30.0).reshape(10, 3), transform
        self.frame, self.scale = pd.DataFrame({"y": range(10), "name": [*"abcdefghij"]}), 1

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = torch.tensor(self.x[index], dtype=torch.float32) * self.scale
        row = self.frame.iloc[index]
        return x if self.transform is None else self.transform(x), row["y"], row["name"]


SERVED = {
    "TensorDataset": table,
    "transposed": lambda: TensorDataset(torch.rand(3, 10).T, torch.arange(10)),
    "tensor": lambda: torch.rand(10, 2),
    "array": lambda: np.arange(20).reshape(10, 2),
    "list of pairs": lambda: [(torch.rand(2), i / 2, str(i)) for i in range(10)],
    "tuple of dicts": lambda: tuple({"x": np.ones(2) * i, "p": Pair(i, True)} for i in range(10)),
    "Subset": lambda: Subset(table(), [9, 0, -2, 4, 4]),
    "random_split": lambda: random_split(table(), [0.7, 0.3])[0],
    "ConcatDataset": lambda: ConcatDataset([table(30), Subset(table(4), [3, 1]), list(table(2))]),
    "marked": lambda: random_split(deterministic(Rows(torch.neg)), [8, 2])[0],
    "a marked split": lambda: deterministic(Subset(Rows(), [1, 2, 3])),
}


@pytest.mark.parametrize("kind", SERVED)
def test_batches_and_random_numbers_are_the_stock_ones(kind):
    def script():
        loader = DataLoader(SERVED[kind](), 4, shuffle=True)
        served.append(status(loader).served)
        return epochs(loader)

    served = []
    assert compare(script) == []
    assert served == [False, True]


@pytest.mark.parametrize(
    "options",
    [
        lambda: {
            "batch_size": 3,
            "drop_last": True,
            "shuffle": True,
            "generator": torch.Generator(),
        },
        lambda: {"batch_size": 4, "sampler": WeightedRandomSampler(range(1, 11), 7)},
        lambda: {"batch_sampler": [[1, 2], np.array([3]), torch.tensor([-1, 0])]},
        lambda: {"batch_sampler": [[(1, 2), (0, 0)]]},
        lambda: {"batch_size": 4, "shuffle": True, "num_workers": 1},
    ],
)
def test_the_loaders_options_are_followed(options):
    assert compare(lambda: epochs(DataLoader(table().tensors[0], **options()))) == []


def test_no_sample_is_read_once_a_loader_is_served(monkeypatch):
    register()
    loader = DataLoader(table(), 4)
    expected = list(loader)
    monkeypatch.setattr(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", None)
    assert_same(list(loader), expected)


def _replace_sample(data):
    data[3] = (torch.zeros(2), 0.0, "new")


EDITS = {
    "in place": ("TensorDataset", lambda data: data.tensors[0].mul_(2)),
    "through NumPy": ("transposed", lambda data: data.tensors[0].numpy().fill(1)),
    "other tensors": ("TensorDataset", lambda data: setattr(data, "tensors", table(7).tensors)),
    "other data": ("tensor", lambda data: setattr(data, "data", torch.ones(10, 2))),
    "shared memory": ("tensor", lambda data: data.share_memory_().neg_()),
    "an array": ("array", lambda data: data.__setitem__(7, -1)),
    "a sample": ("list of pairs", _replace_sample),
    "inside a sample": ("list of pairs", lambda data: data[7][0].data.zero_()),
    "an array inside": ("tuple of dicts", lambda data: data[7]["x"].fill(-1)),
    "the indices": ("Subset", lambda data: data.indices.reverse()),
    "a part": ("ConcatDataset", lambda data: data.datasets[0].tensors[1].numpy().fill(5)),
    "an attribute": ("marked", lambda data: setattr(data.dataset, "scale", 3)),
    "its array": ("marked", lambda data: data.dataset.x.fill(2)),
    "its frame": ("marked", lambda data: data.dataset.frame.__setitem__("y", 4)),
    "its order": (
        "marked",
        lambda data: data.dataset.frame.sort_index(ascending=False, inplace=True),
    ),
    "its transform": ("marked", lambda data: setattr(data.dataset, "transform", torch.sin)),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_between_epochs_is_seen(name):
    def script():
        kind, edit = EDITS[name]
        loader = DataLoader(SERVED[kind](), 4)
        before = epochs(loader)
        store = status(loader).store
        assert status(loader).store is store
        edit(loader.dataset)
        return before, epochs(loader)

    assert compare(script) == []


@pytest.mark.parametrize("kind", ["TensorDataset", "transposed"])
@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_an_edit_during_an_epoch_shows_when_it_would(kind, workers):
    def script():
        loader, batches = DataLoader(SERVED[kind](), 4, **workers), []
        for batch in loader:
            batches.append(batch)
            loader.dataset.tensors[0].add_(1)
        return batches, list(loader)

    compare(script)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(5))


class Own(DataLoader):
    def _get_iterator(self):
        return super()._get_iterator()


def _noisy(x):
    return x + torch.rand(1)


STOCK = {
    "own dataset": (
        lambda: DataLoader(Rows(), 4),
        r"Rows reads.*fastbatch.deterministic\(dataset\)",
    ),
    "random": (lambda: DataLoader(deterministic(Rows(_noisy)), 4), "Rows is marked.*random"),
    "stream": (lambda: DataLoader(Stream(), 2), "not a map-style"),
    "collate_fn": (lambda: DataLoader(table(), 4, collate_fn=list), "collate_fn of its own"),
    "no batches": (lambda: DataLoader(table(), None), "batch_size=None"),
    "grad": (lambda: DataLoader(torch.ones(3, requires_grad=True), 2), "requires grad"),
    "mixed": (lambda: DataLoader([1, 2.5, 3], 2), "int in sample 0"),
    "labels": (lambda: DataLoader(Subset(table(), pd.Series([3, 5], [1, 0]))), "by label"),
    "subclass": (lambda: Own(table(), 4), "its own iterators"),
}


@pytest.mark.parametrize("kind", STOCK)
def test_what_is_not_served_takes_the_stock_path_with_one_warning(kind):
    make, reason = STOCK[kind]
    (message,) = compare(lambda: [epochs(make()) for _ in range(2)])
    register()
    verdict = status(make())
    assert not verdict
    assert verdict.reason in message
    assert re.search(reason, message)


def test_a_rule_of_the_users_for_default_collate_is_followed(monkeypatch):
    def script():
        loader = DataLoader([1.5, 2.5], 2)
        before = list(loader)
        with monkeypatch.context() as patch:
            rules = torch.utils.data._utils.collate.default_collate_fn_map
            patch.setitem(rules, float, lambda batch, **_: torch.tensor(batch).half())
            return before, list(loader)

    (message,) = compare(script)
    assert "default_collate_fn_map" in message


def test_pygs_loader_is_served_too_and_the_two_calls_are_independent():
    graphs = random_graphs(6, nodes=3, features=2)
    ours, theirs = torch_geometric.loader.DataLoader(graphs, 4), DataLoader(table(), 4)
    stock = DataLoader._get_iterator
    assert compare(lambda: epochs(ours)) == []
    with register():
        assert status(ours)
        assert fastbatch.pyg.status(ours)
        with fastbatch.pyg.register(freeze=True):
            pairs = [(graph, 1) for graph in graphs]
            assert status(torch_geometric.loader.DataLoader(pairs, 4))
            assert not status(DataLoader(Rows()))
        with fastbatch.pyg.register():
            refused = torch_geometric.loader.DataLoader(pairs, 4)
            assert len(run(lambda: list(refused))[1]) == 1
        assert status(ours)
    assert DataLoader._get_iterator is stock
    with fastbatch.pyg.register():
        unregister()
        assert (status(ours).served, status(theirs).served) == (True, False)
    assert "not a DataLoader" in status(fastbatch.Loader([1])).reason


def test_a_stores_own_dataloader_is_left_alone():
    assert compare(lambda: epochs(fastbatch.pack(table()).dataloader(4, shuffle=True))) == []


@pytest.mark.device
@pytest.mark.filterwarnings("ignore:fastbatch")
@pytest.mark.parametrize("make", [table, Rows, SERVED["marked"], SERVED["tuple of dicts"]])
def test_device_is_where_all_batches_are(make):
    loader = DataLoader(make(), 4)
    expected = list(loader)
    register(device=DEVICE)
    assert_same(batches := list(loader), expected)
    assert {tensor.device.type for tensor in tensors_of(batches)} == {DEVICE}


@pytest.mark.parametrize("kind", ["TensorDataset", "transposed", "tensor", "marked"])
def test_a_dataset_and_its_store_are_freed_together(kind):
    register()
    loader = DataLoader(SERVED[kind](), 4)
    references = weakref.ref(loader.dataset), weakref.ref(status(loader).store)
    del loader
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_splits_and_later_loaders_share_one_store():
    register()
    data = deterministic(Rows(lambda x: calls.append(x) or x))
    calls = []
    for part in (*random_split(data, [5, 5]), data, data):
        list(DataLoader(part, 4))
    assert 10 <= len(calls) < 20


def trained(model, loaders):
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    for _ in range(2):
        for loader, training in zip(loaders, (True, False), strict=True):
            for x, y in loader:
                losses.append(nn.functional.cross_entropy(model.train(training)(x), y))
                if training:
                    optimizer.zero_grad()
                    losses[-1].backward()
                    optimizer.step()
    return dict(model.state_dict()), torch.stack(losses).detach()


def assert_served_with_the_same_weights(model, dataset, batch_size):
    def script():
        train, held_out = random_split(dataset, [0.8, 0.2])
        loaders = DataLoader(train, batch_size, shuffle=True), DataLoader(held_out, batch_size)
        result = trained(model(), loaders)
        served.append([status(loader).served for loader in loaders])
        return result

    served = []
    assert compare(script) == []
    assert served == [[False, False], [True, True]]


def test_an_mlp_on_the_letter_data_ends_with_the_same_weights(real):
    def model():
        return nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 26))

    assert_served_with_the_same_weights(model, real("letter"), 128)


@pytest.mark.torchvision
@pytest.mark.parametrize(("name", "channels"), [("MNIST", 1), ("CIFAR10", 3), ("SVHN", 3)])
def test_a_cnn_on_a_torchvision_dataset_ends_with_the_same_weights(name, channels):
    from vision import MEAN, STD, dataset, v1

    def model():
        layers = nn.Conv2d(channels, 4, 3, 2), nn.BatchNorm2d(4), nn.Dropout(0.1), nn.Flatten()
        return nn.Sequential(*layers, nn.LazyLinear(10))

    transform = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN[:channels], STD[:channels])])
    assert_served_with_the_same_weights(model, dataset(name, 100, transform), 16)


@pytest.mark.torchvision
def test_torchvisions_transforms_and_edits():
    from vision import cifar_transform, dataset, v1

    def script(transform):
        loader = DataLoader(dataset("CIFAR10", 12, transform), 4, shuffle=True)
        before = epochs(loader)
        loader.dataset.targets[3], loader.dataset.data[5] = 9, 0
        edited = epochs(loader)
        loader.dataset.transform.transforms.append(v1.Normalize([1] * 3, [2] * 3))
        return before, edited, epochs(loader)

    def flat(mark):
        return v1.Compose([v1.Resize(8), v1.ToTensor(), mark(v1.Lambda(lambda x: x.mul_(2)))])

    (message,) = compare(lambda: script(flat(lambda t: t)))
    assert re.search(r"Lambda.*fastbatch.deterministic\(transform\)", message)
    assert compare(lambda: script(flat(deterministic))) == []
    assert compare(lambda: script(flat(lambda t: v1.Lambda(deterministic(t.lambd))))) == []
    (message,) = compare(lambda: script(cifar_transform()))
    assert "augment=True" in message
    register(augment=True)
    loader = DataLoader(dataset("CIFAR10", 12, cifar_transform()), 12)
    assert status(loader)
    assert not torch.equal(next(iter(loader))[0], next(iter(loader))[0])
    with pytest.raises(ValueError, match="RandomCrop is random"):
        deterministic(cifar_transform())
    assert "RandomCrop" in status(DataLoader(deterministic(Rows(cifar_transform())))).reason


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("data", [table, lambda: list(table()), lambda: fastbatch.pack(table())])
def test_a_marked_transform_runs_once_and_leaves_the_data_alone(data):
    calls, given = [], data()

    @deterministic
    def doubled(x):
        calls.append(x)
        return x.mul_(2)

    x, y = table().tensors
    loader = fastbatch.Loader(given, 10, transform=doubled)
    assert_same([*loader, *loader], [[2 * x, y]] * 2)
    assert len(calls) == 10
    assert_same(fastbatch.pack(given).collate(range(10)), [x, y])
    with pytest.raises(ValueError, match="<lambda> is marked as deterministic, but random"):
        fastbatch.pack(given, transform=deterministic(lambda x: _noisy(x)))


def test_what_can_be_marked():
    @deterministic
    class Marked(Rows):
        pass

    class Derived(Marked):
        pass

    register()
    assert [status(DataLoader(cls())).served for cls in (Marked, Derived)] == [True, False]
    data, rows = Rows(), [1, 2]
    assert deterministic(data) is data
    assert deterministic(rows) is rows
    with pytest.warns(UserWarning, match=r"neg is no transform.*fastbatch.deterministic\(t\)"):
        slow = fastbatch.pack(Rows(torch.neg))
    assert_same(fastbatch.pack(Rows(deterministic(torch.neg))).collate([3]), slow.collate([3]))
    assert_same(slow.collate([3]), default_collate([Rows(torch.neg)[3]]))
    with pytest.raises(TypeError, match="not a int"):
        deterministic(3)


def test_what_a_marked_dataset_holds_in_other_places_is_watched():
    import datasets

    def script():
        @deterministic
        class Scaled:
            __slots__ = ("inner", "shift")
            scale = 1

            def __len__(self):
                return 9

            def __getitem__(self, index):
                return self.inner[index]["x"] * self.scale + self.shift

        data, seen = Scaled(), []
        data.inner, data.shift = datasets.Dataset.from_dict({"x": range(9)}), 0
        loader = DataLoader(data, 9)
        for owner, name, value in (data, "shift", 0), (Scaled, "scale", 10), (data, "shift", 1):
            setattr(owner, name, value)
            seen += loader
        data.inner.set_transform(lambda rows: {"x": [-x for x in rows["x"]]})
        served.append(status(loader).served)
        return [*seen, *loader]

    served = []
    assert compare(script) == []
    assert served == [False, True]


def test_a_marked_dataset_that_varies_is_told_so():
    register()
    counter = itertools.count()
    verdict = status(DataLoader(deterministic(Rows(lambda x: x + next(counter)))))
    assert "again gives other values" in verdict.reason


def test_status_looks_inside_the_loaders_of_accelerate_and_fabric():
    from accelerate.data_loader import prepare_data_loader
    from lightning import Fabric

    register()
    assert status(prepare_data_loader(DataLoader(table(), 4), num_processes=1, process_index=0))
    assert status(Fabric(accelerator="cpu").setup_dataloaders(DataLoader(table(), 4)))
