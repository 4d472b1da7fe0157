"""Each error names the field and the sample, and leaves everything as it was."""

import pickle

import numpy as np
import pytest
import torch
from oracle import assert_same, pyg_batch
from torch.utils.data import Dataset, Subset, TensorDataset
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

import fastbatch
from examples.data import InMemory

ONES = torch.ones(3, 2)


def changed(**fields):
    """Four graphs, of which sample 2 differs."""
    graphs = [Data(x=ONES, edge_index=torch.tensor([[0], [2]]), y=1) for _ in range(4)]
    graphs[2].update(fields)
    return graphs


def nested(depth):
    return ONES if depth == 0 else {"k": nested(depth - 1)}


def cycle(container):
    if isinstance(container, dict):
        container.update(a=container, b=container)
    else:
        container.extend([container, container])
    return container


class Shifting(Data):
    def __inc__(self, key, value, *args, **kwargs):
        return self.step if key == "v" else 0


class Augmented(TensorDataset):
    def __getitem__(self, i):
        return super().__getitem__(i)[0] + torch.rand(())


CASES = {
    "empty list": ([], ValueError, "empty"),
    "empty tensor": (ONES[:0], ValueError, "empty"),
    "no columns": ({}, ValueError, "empty"),
    "empty slice": (InMemory(changed())[:0], ValueError, "empty"),
    "scalar": (torch.tensor(1), ValueError, "no dimension"),
    "lengths": ({"a": ONES, "b": ONES[:2]}, ValueError, r"\['a'\] has 3 .*\['b'\] has 2"),
    "subset": (Subset(TensorDataset(ONES), [3]), IndexError, "Subset.*Index 3"),
    "subset of columns": (Subset((ONES, ONES), [0]), TypeError, "TensorDataset"),
    "grad": ((ONES, ONES.clone().requires_grad_()), ValueError, r"data\[1\] requires grad"),
    "graph grad": (changed(x=ONES.clone().requires_grad_()), ValueError, "x of sample 2 requires"),
    "sparse": (ONES.to_sparse(), TypeError, "sparse"),
    "dates": (np.zeros(2, "datetime64[s]"), TypeError, "datetime64"),
    "masked": (np.ma.masked_equal([1, 2], 2), TypeError, "masked"),
    "missing key": (changed(y=None), ValueError, "'y' in sample 0, but not in sample 2"),
    "extra key": (changed(z=1), ValueError, "'z' in sample 2, but not in sample 0"),
    "inner key": ([{"a": 1}, {"b": 1}], ValueError, "'a' in sample 0, but not in sample 1"),
    "width": (changed(x=torch.ones(3, 5)), ValueError, r"^x .*\[3, 2\].*\[3, 5\] in sample 2"),
    "no width": (changed(x=torch.ones(3, 0)), ValueError, r"^x .*\[3, 0\] in sample 2"),
    "rank": (changed(x=torch.ones(3)), ValueError, r"^x .*\[3\] in sample 2"),
    "dtype": (changed(x=ONES.double()), ValueError, "^x .*float64.* in sample 2"),
    "numbers": (changed(y=1.5), ValueError, "^y is int in sample 0, but float in sample 2"),
    "kinds": (changed(y="a"), ValueError, "^y is a number in sample 0, but an object in sample 2"),
    "huge": (changed(y=2**70), ValueError, "^y of sample 2"),
    "row shapes": ([ONES, ONES, ONES[:1]], ValueError, r"shape \[1, 2\] in sample 2"),
    "tuple lengths": ([(1, 2), (1,)], ValueError, "length 1 in sample 1"),
    "none": ([None], TypeError, "NoneType"),
    "classes": ([Data(y=1), Shifting(y=1)], ValueError, "Shifting in sample 1"),
    "negative nodes": (
        [Data(num_nodes=1), Data(num_nodes=-1)],
        ValueError,
        "num_nodes of sample 1",
    ),
    "no nodes": ([Data(a_index=1)], ValueError, "a_index of sample 0"),
    "float step": ([Shifting(v=ONES, step=0.5)], TypeError, "for v. It must give integers"),
    "step shape": ([Shifting(v=ONES, step=torch.ones(5).long())], ValueError, r"shape \[5\] for v"),
    "shifted mask": ([Data(a_index=ONES.bool(), x=ONES)], TypeError, "a_index is shifted"),
    "deep": (nested(33), ValueError, "more than 32"),
    "cyclic columns": (cycle({}), ValueError, "contains itself"),
    "cyclic samples": (cycle([]), ValueError, "contains itself"),
    "cyclic field": ([Data(a=cycle({}))], ValueError, "contains itself"),
    "cyclic object": ([Data(a=cycle([]))], ValueError, "^a of sample 0 .*contains itself"),
    "own getitem": (Augmented(ONES), ValueError, "random numbers"),
    "unknown": (Dataset(), TypeError, "cannot be packed"),
    "plain and EdgeIndex": (
        changed(edge_index=EdgeIndex([[0], [1]])),
        ValueError,
        "an EdgeIndex in sample 2",
    ),
    "one graph": (Data(x=ONES), TypeError, "list of graphs"),
}


@pytest.mark.filterwarnings("ignore:Unable to accurately infer")
@pytest.mark.parametrize("case", CASES)
def test_pack_refuses(case):
    data, error, message = CASES[case]
    with pytest.raises(error, match=message):
        fastbatch.pack(data)


def test_nesting_up_to_the_limit_works():
    assert_same(fastbatch.pack(nested(32)).collate([0, 1, 2]), nested(32))


@pytest.mark.parametrize("node", [3, -1, 0.5])
@pytest.mark.parametrize("kind", [list, InMemory])
def test_an_edge_must_stay_inside_its_graph(node, kind):
    with pytest.raises(ValueError, match=r"^edge_index .*sample 2"):
        fastbatch.pack(kind(changed(edge_index=torch.tensor([[0, 1], [node, 1]]))))


def test_graphs_with_no_nodes_cannot_have_edges():
    with pytest.raises(ValueError, match="edge_index of sample 0 points to node 0"):
        fastbatch.pack([Data(x=ONES[:0], edge_index=torch.zeros(2, 1).long())])


def test_a_shift_that_overflows_is_refused_and_one_that_fits_is_not(pack):
    def graph(nodes, last):
        return Data(edge_index=torch.tensor([[0], [last]], dtype=torch.uint8), num_nodes=nodes)

    graphs = [graph(200, 199), graph(100, 55), graph(100, 56), graph(1, 0)]
    store = pack(graphs)
    for indices in ([0, 1], [3] * 256):
        assert_same(store.collate(indices), pyg_batch(graphs, indices))
    with pytest.raises(ValueError, match=r"edge_index of sample 2 is shifted to 256.*uint8"):
        store.collate([0, 2])
    with pytest.raises(ValueError, match="shifted to 256"):
        list(fastbatch.Loader(store.subset([3] * 257), 257))


def test_a_negative_shift_can_overflow_too():
    graphs = [Shifting(v=torch.tensor([-100], dtype=torch.int8), step=-29)] * 2
    with pytest.raises(ValueError, match="shifted to -129"):
        fastbatch.pack(graphs).collate([0, 1])


def test_a_dataset_that_does_not_fit_says_by_how_much(target):
    huge = torch.full((1, 1), 0.1).expand(10**7, 10**6)
    with pytest.raises(
        torch.OutOfMemoryError, match=r"needs 40,000,000,000,000 bytes.*\d bytes free.*ShardLoader"
    ):
        fastbatch.pack(huge, **target)


def test_an_allocation_that_fails_all_the_same_is_explained(monkeypatch):
    def fail(*arguments):
        raise torch.OutOfMemoryError("fragmented")

    monkeypatch.setattr("fastbatch.base.memory.copy_to", fail)
    with pytest.raises(torch.OutOfMemoryError, match="needs 24 bytes"):
        fastbatch.pack(ONES, copy=True, compact=False)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"backend": "numpy"}, ValueError, "backend must be"),
        ({"backend": "cpu", "device": "meta"}, ValueError, "cannot serve"),
        ({"follow_batch": "x"}, TypeError, r"Pass \['x'\]"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        fastbatch.pack(ONES, **options)


USES = {
    "host indices": lambda store, path: store.collate([5]),
    "device indices": lambda store, path: store.collate(torch.tensor([5], device=store.device)),
    "loader": lambda store, path: list(fastbatch.Loader(store, 4)),
    "padded": lambda store, path: list(fastbatch.Loader(store, 4, pad=True)),
    "subset": lambda store, path: store.subset([5]).collate([0]),
    "copy": lambda store, path: fastbatch.pack(store, copy=True),
    "pickle": lambda store, path: pickle.dumps(store),
    "save": lambda store, path: store.save(path),
    "save_shards": lambda store, path: store.save_shards(path),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("first", "left"), [(0, 0), (2, 0), (2, 119)])
def test_a_freed_or_shrunk_storage_is_an_error_and_no_crash(target, use, first, left, tmp_path):
    x = torch.ones(10, 3, device=target["device"])
    store = fastbatch.pack({"x": x[first:]}, **target)
    x.untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match=r"storage was freed or shrunk.*\['x'\].*copy=True"):
        USES[use](store, tmp_path / "saved")


def test_with_copy_true_the_storage_may_be_freed_and_without_it_may_grow(target):
    x = torch.arange(10, device=target["device"])
    shared, copied = (fastbatch.pack(x[2:], copy=copy, **target) for copy in (False, True))
    x.untyped_storage().resize_(2**20)
    assert shared.collate([7, 0]).tolist() == [9, 2]
    x.untyped_storage().resize_(0)
    assert copied.collate([7, 0]).tolist() == [9, 2]


def test_so_is_one_that_is_packed_or_given_as_out(pack):
    store = pack(torch.ones(10, 3))
    freed = store.collate([1, 2])
    freed.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="data of out was freed or shrunk"):
        store.collate([3, 4], out=freed)
    indices = torch.tensor([3, 4], device=store.device)
    indices.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="indices was freed or shrunk"):
        store.collate(indices)
    with pytest.raises(ValueError, match="data was freed or shrunk"):
        pack(freed, copy=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_tracing_is_refused_since_a_replay_would_copy_nothing():
    store = fastbatch.pack(ONES)
    with pytest.raises(RuntimeError, match="cannot record"):
        torch.jit.trace(lambda indices: store.collate(indices), torch.tensor([0]))
