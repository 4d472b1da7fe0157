"""A wrapper stands for all samples. Inside one, it is refused and never batched as an object."""

import collections
import dataclasses

import pytest
import torch
from torch_geometric.data import Data, HeteroData, InMemoryDataset, TemporalData
from torch_geometric.loader import DataLoader

import fastbatch

X = torch.arange(6, dtype=torch.uint8).view(3, 2)
WRAPPERS = {
    "Convert": lambda: fastbatch.Convert(X, torch.float32),
    "Ragged": lambda: fastbatch.Ragged([[1], [2, 3], []]),
    "Graphs": lambda: fastbatch.Graphs([{"z": [1]}] * 3, nodes="z"),
    "Store": lambda: fastbatch.pack(X),
}


Record = dataclasses.make_dataclass("Record", ["value"])


def in_memory(graphs):
    dataset = InMemoryDataset()
    dataset._data, dataset.slices = InMemoryDataset.collate(graphs)
    return dataset


def hetero(value):
    graph = HeteroData()
    graph["a"].pos, graph["a"].w = X, value
    return graph


def transformed(value):
    dataset = in_memory([Data(pos=X)] * 2)
    dataset.transform = lambda graph: Data(pos=graph.pos, w=value)
    return dataset


PLACES = {
    "Data": lambda w: [Data(pos=X, w=w)] * 2,
    "x": lambda w: [Data(x=w, num_nodes=3)] * 2,
    "a later graph": lambda w: [Data(pos=X, w="name"), Data(pos=X, w=w)],
    "a list in Data": lambda w: [Data(pos=X, w=[w])] * 2,
    "a dict in Data": lambda w: [Data(pos=X, w={"k": w})] * 2,
    "a mapping in a list": lambda w: [Data(pos=X, w=[collections.OrderedDict(k=w)])] * 2,
    "a graph in Data": lambda w: [Data(pos=X, w=Data(x=w, num_nodes=3))] * 2,
    "a dataclass in Data": lambda w: [Data(pos=X, w=Record(w))] * 2,
    "a Subset in Data": lambda w: [Data(pos=X, w=torch.utils.data.Subset(w, [0]))] * 2,
    "HeteroData": lambda w: [hetero(w)] * 2,
    "TemporalData": lambda w: [TemporalData(src=X[0].long(), dst=X[1].long(), t=X[0], w=w)] * 2,
    "InMemoryDataset": lambda w: in_memory([Data(pos=X, w=w)] * 2),
    "a transform": transformed,
    "Graphs": lambda w: fastbatch.Graphs([{"z": X, "w": w}] * 2, nodes="z"),
    "a tuple": lambda w: [(w, 1)] * 2,
    "a dict": lambda w: [{"w": w}] * 2,
    "a list": lambda w: [w, w],
}


@pytest.mark.filterwarnings("ignore:.*in Python")
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", WRAPPERS)
def test_a_wrapper_inside_a_sample_is_refused(kind, place):
    data = PLACES[place](WRAPPERS[kind]())
    with pytest.raises(TypeError, match=f"is a {kind}, which stands for all samples"):
        list(fastbatch.Loader(data, 2))


@pytest.mark.parametrize("kind", ["Convert", "Ragged"])
def test_wrappers_are_not_concatenated(kind):
    with pytest.raises(TypeError, match=f"a {kind}.*Join the data first"):
        fastbatch.pack(torch.utils.data.ConcatDataset([WRAPPERS[kind]()] * 2))


def test_register_says_why_it_leaves_them_to_the_stock_loader():
    fastbatch.register()
    with pytest.warns(UserWarning, match="is a Convert, which stands for all samples"):
        list(DataLoader(PLACES["Data"](WRAPPERS["Convert"]()), 2))


def test_the_ways_out_give_the_converted_values():
    graphs = [Data(x=X + i) for i in range(4)]
    wanted = next(iter(DataLoader([Data(x=(g.x.float() - 2) / 3) for g in graphs], 4)))

    def convert(batch):
        batch.x = (batch.x.float() - 2) / 3
        return batch

    (batch,) = fastbatch.Loader(graphs, 4, batch_transform=convert)
    assert torch.equal(batch.x, wanted.x)

    column = fastbatch.Convert(
        fastbatch.Ragged([g.x for g in graphs], flat=True), torch.float32, 2, 3
    )
    ((_, rows),) = fastbatch.Loader((graphs, column), 4)
    assert torch.equal(rows.values, wanted.x)
