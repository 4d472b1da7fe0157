"""`register` steps aside where a store cannot win. The work is counted, not timed."""

import collections
import itertools
import random

import pytest
import torch
from registered import compare
from torch.utils.data import ConcatDataset, Subset
from torch_geometric.loader import DataLoader
from torch_geometric.loader.dataloader import Collater

from examples.data import InMemory, random_graphs
from fastbatch.integrations.pyg import sources
from fastbatch.integrations.serving import server
from fastbatch.pyg import register, status
from fastbatch.sources.watching import watch

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
GRAPHS = random_graphs(2_000, nodes=3, features=2)


@pytest.fixture
def work(monkeypatch):
    """Counts the stores that are built, the records made and checked, and PyG's own batches."""
    counts = collections.Counter()

    def count(owner, name, label):
        original = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *a, **k: (counts.update([label]), original(*a, **k))[1]
        )

    count(server, "build", "packs")
    count(watch.Watch, "__init__", "records")
    count(watch.Watch, "unchanged", "looks")
    count(Collater, "__call__", "stock")
    return counts


def cached():
    list(dataset := InMemory(GRAPHS))
    return dataset


def replay(**options):
    loader = DataLoader(buffer := list(GRAPHS), 8, shuffle=True, **options)
    return lambda i: (buffer.append(buffer[i].clone()), next(iter(loader)))


def peek(dataset):
    loader = DataLoader(dataset, 8, shuffle=True)
    return lambda i: next(iter(loader))


def slices(dataset, cut):
    return lambda i: list(DataLoader(cut(dataset, range(8 * i, 8 * i + 8)), 8))


SHORT = {
    "replay": replay,
    "peek": lambda: peek(GRAPHS),
    "peek at a cached dataset": lambda: peek(cached()),
    "peek at a concatenation": lambda: peek(ConcatDataset([GRAPHS[i::40] for i in range(40)])),
    "peek with new loaders": lambda: lambda i: peek(GRAPHS)(i),
    "slices": lambda: slices(cached(), InMemory.index_select),
    "subsets": lambda: slices(GRAPHS, Subset),
}


@pytest.mark.parametrize("pattern", SHORT)
def test_short_passes_over_many_graphs_never_read_them_all(work, pattern):
    assert compare(lambda: list(map(SHORT[pattern](), range(12)))) == []
    assert (work["packs"], work["records"], work["looks"]) == (0, 0, 0)


@pytest.mark.parametrize("make", [list, InMemory, lambda _: cached()])
def test_whole_epochs_are_served_also_after_peeks(work, make):
    def script():
        loader = DataLoader(make(GRAPHS), 50, shuffle=True)
        return [next(iter(loader)) for _ in range(3)], list(loader), work.clear(), list(loader)

    assert compare(script) == []
    assert (work["packs"], work["stock"]) == (0, 0)


def test_a_first_epoch_is_served_from_its_second_batch(work):
    register()
    assert len(list(DataLoader(GRAPHS, 50))) == 40
    assert (work["packs"], work["stock"]) == (1, 2)  # the other is the trial batch


def test_new_loaders_for_training_and_validation_both_end_up_served(work):
    register()
    splits = GRAPHS[:1_500], GRAPHS[1_500:]
    for _ in range(4):
        work.clear()
        for split in splits:
            list(DataLoader(split, 50))
    assert (work["packs"], work["stock"]) == (0, 0)


def test_one_pass_over_other_graphs_holds_training_back_for_one_epoch_at_most(work):
    register()
    list(DataLoader(GRAPHS, 50))
    list(loader := DataLoader(GRAPHS[:1_600], 50))
    work.clear()
    list(loader)
    assert (work["packs"], work["stock"]) == (1, 1)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_list_that_changes_every_epoch_is_seldom_packed(work, workers):
    def script():
        graphs, order = GRAPHS[: 1_500 if workers else 500], random.Random(0)
        loader, epochs = DataLoader(graphs, 250, num_workers=workers), 12 if workers else 24
        return [(order.shuffle(graphs), [batch.y for batch in loader]) for _ in range(epochs)]

    assert compare(script) == []
    assert 1 < work["packs"] <= 4


def test_ever_new_small_lists_are_seldom_packed(work):
    assert compare(lambda: [list(DataLoader(GRAPHS[i : i + 8], 8)) for i in range(60)]) == []
    assert work["packs"] <= 7


def test_an_edit_after_many_epochs_is_packed_at_once(work):
    register()
    loader = DataLoader(graphs := list(GRAPHS), 100)
    for _ in range(3):
        list(loader)
    graphs.pop()
    work.clear()
    list(loader)
    assert (work["packs"], work["stock"]) == (1, 1)


def test_persistent_workers_are_spared_the_look_too(work):
    register()
    step = replay(num_workers=1, persistent_workers=True)
    step(0), work.clear(), list(map(step, range(5)))
    assert not work


def test_an_edit_before_a_late_look_is_served():
    def script():
        graphs = [graph.clone() for graph in GRAPHS]
        loader = DataLoader(graphs, 8)
        first = list(itertools.islice(loader, 3)), next(iter(loader))
        graphs[-1].y.fill_(7)
        return first, list(loader)

    assert compare(script) == []


def test_a_dataset_that_cannot_be_packed_is_found_out_late_with_one_warning():
    odd = [*GRAPHS, GRAPHS[0].clone().update({"y": torch.ones(1)})]
    (message,) = compare(lambda: [list(DataLoader(odd, 500)) for _ in range(2)])
    assert "float32" in message


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_of_pygs_path_go_to_the_device_too(workers):
    register(device="meta")
    batch = next(iter(DataLoader(Subset(GRAPHS * 10, [0, 1]), 2, num_workers=workers)))
    assert batch.x.is_meta


def test_status_says_that_a_pass_is_too_short():
    register()
    loader = DataLoader(GRAPHS, 8)
    assert status(loader)
    next(iter(loader))
    assert "few batches" in status(loader).reason
    list(loader)
    assert status(loader)


def test_a_second_epoch_notes_nothing_though_pyg_made_the_first_batch(work, monkeypatch):
    loader = DataLoader(InMemory(GRAPHS * 5), 128, shuffle=True)
    with register():
        list(loader)
        assert work["stock"] > work["packs"] == 1  # packing compares one batch with PyG's
        monkeypatch.setattr(sources, "_note_served", lambda *_: work.update(["notes"]))
        list(loader)
    assert work["notes"] == 0
