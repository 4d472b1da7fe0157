import pytest
import torch
import torch_geometric.loader
from oracle import DEVICE, assert_same, pyg_batch

import fastbatch
from examples.data import random_graphs, random_rows


@pytest.mark.parametrize("drop_last", [False, True])
def test_unshuffled_it_is_the_stock_loader(target, drop_last):
    for dataset, stock in [
        (random_rows(10), torch.utils.data.DataLoader),
        (random_graphs(10, nodes=3), torch_geometric.loader.DataLoader),
    ]:
        loader = fastbatch.Loader(dataset, 4, drop_last=drop_last, **target)
        theirs = stock(dataset, 4, drop_last=drop_last)
        assert_same(list(loader), list(theirs))
        assert len(loader) == len(theirs)
        for name in ("dataset", "batch_size", "drop_last", "num_workers", "pin_memory", "timeout"):
            assert getattr(loader, name) is getattr(theirs, name)


def test_shuffled_it_follows_the_permutation(target):
    graphs = random_graphs(9, nodes=3)
    loader = fastbatch.Loader(graphs, 5, True, seed=4, follow_batch=["x"], **target)
    batches = iter(loader)
    loader.set_epoch(6)
    for epoch, each in ((6, batches), (7, loader)):
        slices = fastbatch.permutation(9, seed=4, epoch=epoch).split(5)
        assert_same(list(each), [pyg_batch(graphs, i, follow_batch=["x"]) for i in slices])


def test_a_store_is_used_as_it_is():
    store = fastbatch.pack(torch.arange(3))
    loader = fastbatch.Loader(store)
    assert loader.dataset is loader.store is store
    assert not isinstance(loader, torch.utils.data.DataLoader)


def test_worker_options_are_ignored_with_one_note(recwarn):
    fastbatch.Loader(torch.arange(3), num_workers=0, sampler=None, collate_fn=None)
    assert not recwarn
    loader = fastbatch.Loader(torch.arange(3), 3, num_workers=4, persistent_workers=True)
    assert next(iter(loader)).tolist() == [0, 1, 2]
    (note,) = recwarn
    assert "num_workers, persistent_workers" in str(note.message)
    assert note.filename == __file__


@pytest.mark.parametrize("name", ["collate_fn", "batchsize"])
def test_an_option_that_would_change_batches_is_never_ignored(name):
    with pytest.raises(TypeError, match=name):
        fastbatch.Loader(torch.arange(3), **{name: list})


def test_the_dataset_may_be_passed_under_dataloaders_name():
    rows = torch.arange(3)
    assert fastbatch.Loader(dataset=rows, batch_size=2).dataset is rows


def test_batch_transform_runs_on_each_batch_on_the_device(target):
    def transform(batch):
        return batch.add_(1), batch.device.type

    loader = fastbatch.Loader(torch.arange(3), 2, batch_transform=transform, **target)
    expected = [(torch.tensor([1, 2]), target["device"]), (torch.tensor([3]), target["device"])]
    assert_same([list(loader), list(loader)], [expected, expected])
    with pytest.raises(TypeError, match="must be callable"):
        fastbatch.Loader(torch.arange(3), batch_transform=[transform])


@pytest.mark.device
def test_pin_memory_pins_where_there_is_cuda():
    graphs = random_graphs(3)
    batch = next(iter(fastbatch.Loader(graphs, 3, pin_memory=True)))
    assert_same(batch, pyg_batch(graphs, range(3)))
    assert batch.x.is_pinned() == (DEVICE == "cuda")
    assert_same(next(iter(fastbatch.Loader(graphs, 3, pin_memory=True, device="auto"))), batch)


def test_pinning_reaches_every_tensor(monkeypatch):
    monkeypatch.setattr("fastbatch.kernels.cuda.available", lambda: True)
    monkeypatch.setattr("fastbatch.kernels.cuda.pin", torch.neg)
    loader = fastbatch.Loader((torch.ones(2), {"k": torch.ones(2)}), 2, pin_memory=True)
    assert_same(list(loader), [[-torch.ones(2), {"k": -torch.ones(2)}]])


@pytest.mark.filterwarnings("ignore")
def test_a_trace_cannot_bake_a_batch_in():
    batches = iter(fastbatch.Loader(torch.ones(9)))
    next(batches)
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(lambda x: x + next(batches), torch.ones(1))
