"""The loaders as parts of the pipeline, and what they make of their arguments."""

import copy
import gc
import inspect
import io
import pickle
import weakref
import zlib

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import DEVICE, assert_same
from recording import QUIET
from sampled import AA, AB, BA, assert_contract, graph, hetero_graph
from torch_geometric import loader as stock
from torch_geometric.data import Data
from torch_geometric.sampler import NegativeSampling
from torch_geometric.sampler.base import NumNeighbors, SubgraphType
from torch_geometric.transforms import ToSparseTensor

import fastbatch
from fastbatch.pyg import LinkNeighborLoader, NeighborLoader

LOADERS = {
    "nodes": lambda **o: NeighborLoader(graph(), [3, 2], **{"batch_size": 8} | o),
    "hetero": lambda **o: NeighborLoader(hetero_graph(), [2, 2], "a", **{"batch_size": 4} | o),
    "links": lambda **o: LinkNeighborLoader(
        graph(), [3], neg_sampling="binary", **{"batch_size": 32} | o
    ),
    "padded": lambda **o: NeighborLoader(graph(), [3, 2], pad=True, **{"batch_size": 8} | o),
}
each_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)


def epoch(data, *arguments, cls=NeighborLoader, fanouts=(2, 2), **options):
    return list(cls(data, fanouts, *arguments, batch_size=16, seed=0, **options))


@pytest.mark.parametrize("ours", [NeighborLoader, LinkNeighborLoader])
def test_pygs_arguments_have_their_places_and_defaults(ours):
    def arguments(cls):
        each = inspect.signature(cls).parameters.values()
        return [(p.name, p.default) for p in each if p.kind == p.POSITIONAL_OR_KEYWORD]

    assert arguments(ours) == arguments(getattr(stock, ours.__name__))


@each_loader
@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {}, {"sampler": [*range(19, 0, -1)] * 4}], ids=str
)
def test_a_resumed_pass_has_the_same_batches(make, options):
    whole = make(**options)
    list(whole)
    batches = iter(whole)
    next(batches), next(batches)
    resumed = make(**options)
    resumed.load_state_dict(whole.state_dict())
    assert_same([list(resumed), list(resumed)], [list(batches), list(whole)])


@each_loader
def test_a_pickled_loader_goes_on_as_the_original(target, make):
    loader = make(shuffle=True, **target)
    next(iter(loader))
    torch.save(loader, file := io.BytesIO())
    copies = [torch.load(io.BytesIO(file.getvalue()), weights_only=False), copy.deepcopy(loader)]
    assert b"fastbatch.integrations" not in pickle.dumps(loader)
    assert_same([next(iter(each)) for each in copies], [next(iter(loader))] * 2)


def test_torchs_seed_decides_the_draws_unless_one_is_given():
    def first(torchs, **options):
        torch.manual_seed(torchs)
        return next(iter(LOADERS["nodes"](**options))).e_id.tolist()

    assert first(0) == first(0) != first(1)
    assert first(0, seed=5) == first(1, seed=5)
    assert first(0, rank=0, world_size=2) != first(1, rank=0, world_size=2)


def test_ranks_share_the_seeds_out():
    options = {"shuffle": True, "seed": 0, "world_size": 3, "uneven": "keep"}
    ranks = [list(LOADERS["nodes"](rank=rank, **options)) for rank in range(3)]
    assert sorted(i for own in ranks for b in own for i in b.input_id.tolist()) == list(range(40))


def test_an_imbalanced_sampler_and_weights_choose_the_seeds():
    data = graph()
    data.y = (torch.arange(40) == 3).long()
    sampler = stock.ImbalancedSampler(data, data.train_mask, num_samples=64)
    weights = {"weights": data.y[data.train_mask] * 12 + 1, "num_samples": 64}
    for options in {"sampler": sampler}, weights:
        batches = epoch(data, data.train_mask, **options)
        assert 20 < sum(int(batch.y[:16].sum()) for batch in batches) < 44
        for batch in batches:
            assert_contract(batch, data, [2, 2], {None: batch.input_id.tolist()})


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_in_the_middle_of_an_epoch(tmp_path):
    lightning = pytest.importorskip("lightning.pytorch")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(3, 1), []

        def training_step(self, batch):
            self.seen.append(batch.e_id.tolist())
            if len(self.seen) == 8:
                self.trainer.should_stop = self.stops
            return self.layer(batch.x[: batch.batch_size]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(stops, path=None, seed=3):
        model, trainer = Model(), lightning.Trainer(**QUIET | {"max_epochs": 3})
        model.stops = stops
        trainer.fit(model, LOADERS["nodes"](shuffle=True, seed=seed), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.seen

    whole, first = fit(False), fit(True)
    assert (len(whole), len(first)) == (15, 8)
    assert first + fit(False, tmp_path / "last.ckpt", seed=None) == whole


def test_it_looks_like_pygs_loader():
    data = graph()
    with pytest.warns(UserWarning, match="ignores num_workers, persistent_workers"):
        workers = {"num_workers": 6, "persistent_workers": True, "filter_per_worker": True}
        loader = NeighborLoader(
            data, [-1], data.train_mask, batch_size=4, is_sorted=True, **workers
        )
    assert (len(loader), len(loader.dataset), loader.batch_size) == (4, 14, 4)
    assert (repr(loader), loader.data, loader.device.type) == ("NeighborLoader()", data, "cpu")
    assert_contract(loader([3, 1]), data, [-1], {None: [9, 3]})
    loader.transform = lambda batch: batch.batch_size
    assert list(loader) == [4, 4, 4, 2]


def test_a_copied_loader_knows_its_fields_and_collates_at_once():
    loader = NeighborLoader(data := graph(), [-1], batch_size=8)
    data.edge_index = data.edge_index[:, :50]
    made = pickle.loads(pickle.dumps(loader))
    stock = torch.utils.data.DataLoader(made.dataset, 8, collate_fn=made.collate_fn)
    assert_same(list(stock), list(loader))


def test_a_label_with_a_gradient_is_refused_by_name():
    with pytest.raises(ValueError, match="edge_label requires grad"):
        LinkNeighborLoader(graph(), [1], edge_label=torch.ones(160, requires_grad=True))


def test_a_datamodule_says_where_a_loader_goes():
    pytest.importorskip("lightning")
    with pytest.raises(TypeError, match="Pass a loader to the Trainer itself"):
        fastbatch.lightning.DataModule(LOADERS["hetero"](), batch_size=4)


@pytest.mark.parametrize("cls", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("method", ["filter_fn", "collate_fn"])
def test_a_subclass_whose_method_would_never_run_is_refused(cls, method):
    with pytest.raises(NotImplementedError, match=f"{method} .*Mine. Do its work in transform="):
        type("Mine", (cls,), {method: lambda self, given: given})
    assert len(list(type("Mine", (cls,), {})(graph(), [1], batch_size=999))) == 1


class WithMembers(NeighborLoader):
    data = None

    def __init__(self, data):
        self.data = data
        super().__init__(self.data, [0], batch_size=40, transform=self.transform)

    def transform(self, batch):
        return batch.x + 1


def test_a_subclass_may_have_its_own_data_and_transform():
    loader = WithMembers(data := graph())
    for each in loader, pickle.loads(pickle.dumps(loader)):
        assert_same(list(each), [data.x + 1])
        each.transform = lambda batch: batch.x
        assert_same(list(each), [data.x])


def test_a_filter_fn_cannot_be_set():
    with pytest.raises(NotImplementedError, match="never call the filter_fn"):
        NeighborLoader(graph(), [1]).filter_fn = print


def test_ranks_compare_their_seeds_by_a_checksum_that_no_process_salts():
    loader = NeighborLoader(graph(), [1], torch.arange(9)[::2], distributed=True)
    (checksums,) = loader._settings.values()
    assert zlib.crc32(np.arange(0, 9, 2, dtype="int64")) in checksums


def test_new_weights_get_room_for_repeated_seeds():
    loader = LOADERS["padded"]()
    loader.refresh(weights=torch.eye(40)[3])
    assert all(batch.n_id[:8].tolist() == [3] * 8 for batch in loader)


def test_a_batch_shares_nothing_that_later_ones_need(target):
    loader = LOADERS["hetero"](seed=0, batch_size=20, **target)
    (batch,) = loader
    expected = batch.clone()
    for store in *batch.node_stores, *batch.edge_stores:
        for value in store.values():
            value.zero_() if torch.is_tensor(value) else getattr(value, "clear", int)()
    loader.set_epoch(0)
    assert_same(list(loader), [expected])


def test_a_dropped_loader_frees_the_graph():
    data = graph()
    x, loader = weakref.ref(data.x.untyped_storage()), NeighborLoader(data, [2])
    next(iter(loader))
    del data, loader
    gc.collect()
    assert x() is None


@pytest.mark.device
def test_features_with_a_gradient_get_it():
    data = graph()
    data.x = torch.nn.Parameter(data.x)
    batch = epoch(data, device=DEVICE)[0]
    batch.x.sum().backward()
    assert data.x.grad[:, 0].nonzero().view(-1).tolist() == sorted(batch.n_id.tolist())


@pytest.mark.parametrize(
    "given",
    [
        lambda mask: mask.numpy(),
        lambda mask: mask.tolist(),
        lambda mask: pd.Series(mask.numpy(), index=np.arange(40)[::-1]),
    ],
)
def test_a_mask_of_any_kind_is_a_mask(given):
    data = graph()
    assert_same(epoch(data, given(data.train_mask)), epoch(data, data.train_mask))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16])
def test_indices_of_any_kind_give_the_same_batches(dtype):
    data, seeds = graph(), torch.tensor([7, 3, 30])
    expected = epoch(data, seeds)
    data.edge_index = data.edge_index.to(dtype).t().contiguous().t()
    for given in seeds.to(dtype), seeds.numpy().astype("u2"), (7, 3, 30), pd.Series([7, 3, 30]):
        assert_same(epoch(data, given, fanouts=np.array([2, 2])), expected)


def test_fan_outs_by_type_may_have_a_default():
    data = hetero_graph()
    expected = epoch(data, "a", fanouts={k: [1, 3] if k == BA else [2, 2] for k in data.edge_types})
    assert_same(epoch(data, "a", fanouts=NumNeighbors({("b", "a"): [1, 3]}, [2, 2])), expected)


@pytest.mark.parametrize("pad", [False, True])
def test_an_empty_split_has_no_batch(target, pad):
    data, options = graph(), {"pad": pad, "shuffle": True, **target}
    for none in [], torch.zeros(40, dtype=torch.bool), torch.tensor([]):
        assert epoch(data, none, **options) == []
    given = torch.empty(2, 0), torch.empty(0)
    assert epoch(data, *given, cls=LinkNeighborLoader, neg_sampling="binary", **options) == []


def test_labels_make_room_for_the_negatives_zero():
    def labels(given):
        loader = LinkNeighborLoader(graph(), [1], [[0, 1], [2, 3]], given, neg_sampling_ratio=1.0)
        return [batch.edge_label.tolist() for batch in loader]

    assert labels([0, 2]) == labels([1, 3]) == [[1, 0], [3, 0]]


@pytest.mark.parametrize("cls", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("time_attr", "time"),
        ("disjoint", True),
        ("weight_attr", "edge_weight"),
        ("subgraph_type", "induced"),
        ("subgraph_type", SubgraphType.bidirectional),
        ("directed", False),
        ("temporal_strategy", "last"),
        ("transform_sampler_output", print),
        ("neighbor_sampler", object()),
        ("custom_cls", Data),
        ("input_time", torch.zeros(40)),
        ("edge_label_time", torch.zeros(160)),
    ],
)
def test_an_argument_that_is_not_served_raises_by_name(cls, name, value):
    with pytest.raises(NotImplementedError, match=f"{cls.__name__} does not serve {name}="):
        cls(graph(), [2], **{name: value})
    assert len(cls(graph(), [2], subgraph_type=SubgraphType.directional, batch_size=200)) == 1


def edited(data=None, **fields):
    return (data or graph()).update(fields)


def hetero_with(kind, edge_index):
    data = hetero_graph()
    data[kind].edge_index = torch.tensor(edge_index)
    return data


FANOUTS = {kind: [2, 2] for kind in hetero_graph().edge_types}
BAD_NODES = [
    ({"data": edited(edge_index=torch.tensor([[0], [40]]))}, r"edge_index\[1\] has the node 40"),
    ({"data": edited(edge_index=torch.tensor([[-1], [4]]))}, r"edge_index\[0\] has the node -1"),
    ({"data": edited(edge_index=torch.ones(2, 3))}, "must hold integers, not float32"),
    ({"data": edited(edge_index=torch.ones(3, 2).long())}, r"\[2, edges\], not \[3, 2\]"),
    ({"data": edited(names=["a"] * 40)}, "data.names is a list.*n_id"),
    ({"data": edited(names=np.array(["a"] * 40))}, "data.names has the NumPy dtype"),
    ({"data": edited(num_nodes=2**31)}, "num_nodes must be from 0 to"),
    ({"data": edited(node_mask=torch.ones(40)), "pad": True}, "rename data.node_mask"),
    ({"data": edited(x=torch.eye(40).to_sparse()), "pad": True}, "pad=True needs dense"),
    ({"data": ToSparseTensor()(edited(edge_attr=None))}, "adj_t is not served"),
    ({"data": [graph()]}, r"one Data or HeteroData, not a list. Pass dataset\[0\]"),
    ({"data": (object(), object())}, "FeatureStore"),
    ({"input_nodes": [3, 40]}, "input_nodes has the node 40, but there are 40"),
    ({"input_nodes": [-1]}, "input_nodes has the node -1"),
    ({"input_nodes": [0.5]}, "must hold integers"),
    ({"input_nodes": [[1, 2]]}, "one dimension"),
    ({"input_nodes": "a"}, "input_nodes must be a tensor"),
    ({"input_nodes": torch.ones(39, dtype=torch.bool)}, r"mask of shape \[39\].* 40 nodes"),
    ({"input_nodes": torch.ones(40, 10, dtype=torch.bool)}, "one column"),
    ({"input_nodes": [1], "input_id": [1, 2]}, "input_id has shape"),
    ({"num_neighbors": 5}, "a list with a number for each hop"),
    ({"num_neighbors": [2.5]}, "must be an integer"),
    ({"num_neighbors": [-2]}, "from -1 to"),
    ({"num_neighbors": FANOUTS}, "needs a HeteroData"),
    ({"transform": 3}, "callable"),
    ({"max_nodes": 3}, "unexpected arguments: max_nodes"),
    ({"resident": "disk"}, "resident must be"),
    ({"batch_sampler": [[0]], "pad": True}, "has a batch_size"),
]
BAD_TYPES = [
    ({"input_nodes": None}, "one of the node types"),
    ({"input_nodes": "d"}, "the type 'd'"),
    ({"input_nodes": ("b", [13])}, "the node 13, but there are 13"),
    ({"data": hetero_with(AB, [[0], [13]])}, r"'b'\)\].edge_index\[1\] has the node 13"),
    ({"data": hetero_with(("a", "to", "d"), [[0], [0]])}, r"Set data\['d'\].num_nodes"),
    ({"num_neighbors": FANOUTS | {AA: [2]}}, "2 hops for .* but 1 for"),
    ({"num_neighbors": {AA: [2]}}, "lacks the edge type"),
    ({"num_neighbors": FANOUTS | {("b", "x", "b"): [2, 2]}}, r"has the edge type \('b', 'x'"),
]
BAD_LINKS = [
    ({"edge_label_index": [[0], [40]]}, r"edge_label_index\[1\] has the node 40"),
    ({"edge_label_index": torch.ones(5, 2).long()}, r"\[2, edges\]"),
    ({"edge_label": torch.ones(3)}, r"edge_label has shape \[3\], but .* 160 edges"),
    ({"edge_label": torch.ones(160), "neg_sampling": "triplet"}, "no labels"),
    ({"neg_sampling": NegativeSampling("binary", src_weight=torch.ones(3))}, "src_weight"),
    ({"neg_sampling_ratio": float("inf")}, "finite"),
    ({"data": Data(num_nodes=3)}, "Pass edge_label_index"),
    ({"data": hetero_graph()}, "one of the edge types"),
    ({"data": hetero_graph(), "edge_label_index": ("b", "x", "b")}, "has the type"),
    ({"data": hetero_graph(), "edge_label_index": (AB, [[0], [13]])}, "the node 13"),
]


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        *((NeighborLoader, *each) for each in BAD_NODES),
        *(
            (NeighborLoader, {"data": hetero_graph(), "input_nodes": "a"} | o, m)
            for o, m in BAD_TYPES
        ),
        *((LinkNeighborLoader, *each) for each in BAD_LINKS),
    ],
)
def test_bad_input_is_refused_when_the_loader_is_made(cls, options, message):
    options = {"data": graph(), "num_neighbors": [2, 2]} | options
    before = repr(options["data"])
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        cls(**options)
    assert repr(options["data"]) == before


def test_the_advice_for_a_sparse_adjacency_trains_the_same():
    from torch_geometric.nn import SAGEConv

    data, conv = edited(edge_attr=None).coalesce(), SAGEConv(3, 2)
    plain, sparse = epoch(data)[0], epoch(data, transform=ToSparseTensor())[0]
    torch.testing.assert_close(conv(sparse.x, sparse.adj_t), conv(plain.x, plain.edge_index))
