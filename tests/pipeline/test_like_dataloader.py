"""What scripts ask of a `DataLoader` beside its batches."""

import gc
import io
import pickle
import weakref

import pandas as pd
import pytest
import torch
from oracle import assert_same
from torch.utils.data import DataLoader, Dataset, DistributedSampler, Subset, TensorDataset

import fastbatch
from examples.data import InMemory, random_graphs
from fastbatch import Loader, ShardLoader

X, Y = torch.rand(10, 2), torch.arange(10)


class ByKey(Dataset):
    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, key):
        return self.samples[key]


def test_the_dataset_of_columns_counts_samples_and_still_gives_its_columns():
    pair, named = Loader((X, Y), 4).dataset, Loader({"x": X, "y": Y}, 4).dataset
    x, y = pair
    assert (len(pair), len(named), list(named)) == (10, 10, ["x", "y"])
    assert x is pair[0] is named["x"] is dict(named)["x"] is X and y is Y
    assert isinstance(pair, tuple) and isinstance(named, dict) and "y" in named
    assert len(pickle.loads(pickle.dumps(pair))) == len(fastbatch.pack(named)) == 10
    assert_same(list(Loader(pair, 4)), list(Loader((X, Y), 4)))


def test_columns_still_work_as_the_tuple_or_dict_that_they_are():
    pair, named = Loader((Y, Y + 1), 4).dataset, Loader({"x": X}, 4).dataset
    assert_same(torch.stack(pair), torch.stack([Y, Y + 1]))
    assert_same([pair + (X,), pair[::-1], (*reversed(pair),)], [(Y, Y + 1, X), *[(Y + 1, Y)] * 2])  # noqa: RUF005
    assert_same([named | {"y": Y}, {"y": Y} | named], [{"x": X, "y": Y}, {"y": Y, "x": X}])


@pytest.mark.parametrize("drop_last", [False, True])
def test_the_length_of_the_sampler_counts_samples_as_torchs_does(drop_last):
    def loaders(**options):
        shards = {"load": Y.split(5).__getitem__, "lengths": 5, "drop_last": drop_last}
        return Loader(Y, 4, drop_last=drop_last, **options), ShardLoader(
            [0, 1], 4, **shards, **options
        )

    for sampler, options in (None, {}), (DistributedSampler(Y, 3, 2), {"rank": 2, "world_size": 3}):
        stock = DataLoader(Y, 4, sampler=sampler, drop_last=drop_last)
        for loader in loaders(**options):
            assert (len(loader.sampler), len(loader)) == (len(stock.sampler), len(stock))
    assert len(Loader(Y, 4, weights=Y, num_samples=7).sampler) == 7
    assert len(Loader(Y, batch_sampler=[[0]]).sampler) == len(
        DataLoader(Y, batch_sampler=[[0]]).sampler
    )
    assert len(fastbatch.Sampler(10, 4)) == len(Loader(Y, 4).batch_sampler) == 3
    assert len(Loader(Y, batch_sampler=Loader(Y, 4).sampler)) == 3


def test_a_ranks_samples_have_no_count_under_a_budget():
    graphs = random_graphs(9, nodes=3)
    assert len(Loader(graphs, max_nodes=20).sampler) == 9
    with pytest.raises(TypeError, match=r"len\(loader.dataset\)"):
        len(Loader(graphs, max_nodes=20, rank=0, world_size=2).sampler)


@pytest.mark.parametrize("options", [{}, {"sampler": [0, 1]}], ids=str)
@pytest.mark.parametrize(
    ("name", "value"),
    [("collate_fn", len), ("dataset", Y + 1), ("batch_sampler", [[3]]), ("sampler", [3, 2])],
)
def test_what_would_be_ignored_cannot_be_set(options, name, value):
    for loader in Loader(Y, 2, **options), ShardLoader([0], 2, load=lambda key: Y):
        before = list(loader)
        with pytest.raises(ValueError, match=name):
            setattr(loader, name, value)
        assert_same(list(loader), before)


def test_nor_can_the_parts_of_what_it_hands_out():
    loader = Loader(Y, 2)
    with pytest.raises(ValueError, match="store cannot be set"):
        loader.store = fastbatch.pack(Y + 1)
    with pytest.raises(AttributeError, match="batch_size cannot be set"):
        loader.batch_sampler.batch_size = 4
    with pytest.raises(ValueError, match="collate_fn"):
        loader.collate_fn = Loader(Y + 1, 2).collate_fn


def test_another_sampler_of_ours_can_be_set():
    loader = Loader(Y, 2)
    loader.sampler = fastbatch.Sampler(10, 5)
    assert len(loader.sampler) == 10
    assert_same(list(loader), list(Y.split(5)))


@pytest.mark.parametrize("keys", [["b", "a"], [(0, 1), (1, 0)], [70, 3]], ids=str)
def test_a_dataset_that_goes_by_keys_is_refused_with_a_way_out_that_works(keys):
    dataset = ByKey(dict(zip(keys, X, strict=False)))
    with pytest.raises(KeyError, match=r"Subset\(dataset, keys\)"):
        Loader(dataset, 2, sampler=keys)
    assert_same(list(Loader(Subset(dataset, keys), 2)), list(DataLoader(dataset, 2, sampler=keys)))


@pytest.mark.parametrize("keys", [["b", "a"], [(0, 1), (1, 0)], [70, 3]], ids=str)
def test_a_sampler_must_yield_positions(keys):
    with pytest.raises((TypeError, IndexError), match="sampler must yield positions"):
        list(Loader(ByKey(X), 2, sampler=keys))


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": True}, {"pad": True}, {"sampler": []}], ids=str
)
@pytest.mark.parametrize(
    "empty",
    [[], X[:0], (X[:0], Y[:0]), {"x": X[:0].numpy()}, Subset(TensorDataset(X), []), ByKey([])],
    ids=lambda empty: type(empty).__name__,
)
def test_an_empty_split_has_no_batches(empty, options):
    loader = Loader(empty, 2, **options)
    loader.load_state_dict(loader.state_dict())
    assert (list(loader), len(loader), len(loader.dataset)) == ([], 0, 0)


def test_an_empty_slice_of_graphs_has_none_either():
    assert list(Loader(InMemory(random_graphs(3))[:0], 2, max_nodes=99, follow_batch=["x"])) == []


@pytest.mark.parametrize("options", [{}, {"shuffle": True, "seed": 1}, {"pad": True}], ids=str)
@pytest.mark.parametrize(
    "data",
    [
        (X, Y),
        (Y[:2], Y[2:4]),
        TensorDataset(X, Y),
        fastbatch.pack(Y),
        pd.Series(range(10))[::-1],
        random_graphs(10, nodes=3),
    ],
    ids=lambda data: type(data).__name__,
)
def test_accelerate_skips_first_batches(data, options):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    whole, loader = (Loader(data, 1, batch_transform=lambda b: [b], **options) for _ in "ab")
    assert_same(list(accelerate.skip_first_batches(loader, 1)), list(whole)[1:])
    with pytest.raises(TypeError, match="load_state_dict"):
        accelerate.skip_first_batches(ShardLoader([0], 2, load=lambda key: Y), 1)


@pytest.mark.parametrize(
    "order", [lambda: {"shuffle": True}, lambda: {"sampler": DistributedSampler(Y, 1, 0)}]
)
def test_what_accelerate_leaves_is_the_rest_of_the_loaders_own_pass(order):
    accelerate = pytest.importorskip("accelerate")
    accelerate.Accelerator(cpu=True)
    noise = {"seed": 1, "transform": lambda x: x + torch.rand(())}
    whole, loader = (Loader(X, 2, **noise, **order()) for _ in "ab")
    whole.set_epoch(3)
    rest, before = accelerate.skip_first_batches(loader, 2), torch.get_rng_state()
    rest.batch_sampler.batch_sampler.set_epoch(3)  # as Hugging Face's Trainer does
    assert_same(list(rest), list(whole)[2:])
    assert (len(rest), loader.state_dict()) == (3, whole.state_dict())
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(torch.__version__ < "2.6", reason="transformers refuses to resume there")
def test_hugging_faces_trainer_resumes_a_later_epoch_in_that_epochs_order(tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.append(x.tolist())
            return {"loss": (self.weight * x).sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return Loader(self.train_dataset, 4, shuffle=True)

    quiet, seen = {"report_to": [], "disable_tqdm": True, "use_cpu": True}, []
    arguments = transformers.TrainingArguments(str(tmp_path), max_steps=10, save_steps=5, **quiet)
    for checkpoint in None, str(tmp_path / "checkpoint-5"):
        Trainer(Model(1, 1), arguments, train_dataset=[{"x": i} for i in range(16)]).train(
            checkpoint
        )
    assert seen[10:] == seen[5:10] and seen[1:4] != seen[5:8]


@pytest.mark.parametrize("data", [(X, Y), TensorDataset(X, Y), random_graphs(10, nodes=3)])
def test_a_dataloader_can_be_made_of_a_loaders_parts(data):
    loader = Loader(data, 3)
    parts = {"batch_sampler": loader.batch_sampler, "collate_fn": loader.collate_fn}
    assert_same(list(DataLoader(loader.dataset, **parts)), list(loader))


@pytest.mark.parametrize("data", [TensorDataset(X, Y), {"x": X.bfloat16()}, random_graphs(10)])
def test_torch_saves_a_loader_and_a_store_beside_its_data(data):
    loader, file = Loader(data, 4, True), io.BytesIO()
    torch.save({"data": data, "loader": loader, "store": loader.store}, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_same(list(loaded["loader"]), list(loader))
    assert_same(loaded["store"].collate([1]), loader.store.collate([1]))


@pytest.mark.parametrize("options", [{}, {"pad": True}, {"sampler": [0]}], ids=str)
@pytest.mark.parametrize("data", [(X, [*"abcdefghij"]), random_graphs(4)], ids=["rows", "graphs"])
def test_del_frees_the_data_without_the_collector(data, options):
    list(Loader(data, 2, **options))  # what is imported on first use may hold its caller's frame
    gc.disable()
    try:
        loader = Loader(data, 2, copy=True, **options)
        list(loader)
        column = weakref.ref(loader.store._engine.table.columns[0].data)
        del loader
        assert column() is None
    finally:
        gc.enable()
