import json
import re

import pytest
import torch
from samples_of_every_kind import datasets
from torch_geometric.data import Data
from torch_geometric.transforms import RandomRotate

import fastbatch
from examples.data import random_clouds
from fastbatch.schema import nodes
from fastbatch.schema.builder import Options
from fastbatch.schema.recipe import Context, compile_node
from fastbatch.stages.padding.batches import Padding
from fastbatch.stages.padding.contents import Contents
from fastbatch.store.building import Target, build
from fastbatch.store.store import engine_of


def test_every_kind_of_node_survives_json():
    stores = [fastbatch.pack(data, **options) for data, options in datasets().values()]
    stores.append(fastbatch.pack(random_clouds(2), transform=RandomRotate(9), follow_batch=["y"]))
    stores.append(fastbatch.pack((stores[0].subset([0]), [1])))
    dicts = fastbatch.Graphs([{"z": [1], "i": [0], "j": [0]}], "z", ["i", "j"])
    stores += [fastbatch.pack(dicts), fastbatch.pack(dicts, dense=True)]
    stores.append(fastbatch.pack([Data(x=torch.eye(2).to_sparse())]))
    stores.append(fastbatch.Store(build([Data(y=1)], Options(stacks_graphs=True), Target())))
    stores.append(fastbatch.pack([{"ids": [[1], [2, 3]]}], pad_values={"ids": 0}))
    trees = [engine_of(store).source.recipe.tree for store in stores]
    trees.append(nodes.OriginalsNode(nodes.ColumnNode(0), nodes.ColumnNode(1), (3,), "PIL"))
    for tree in trees:
        assert nodes.from_json(json.loads(json.dumps(nodes.to_json(tree)))) == tree
    met = {type(node) for tree in trees for node in nodes.walk(tree)}
    assert met == set(nodes.Node.__subclasses__()) - {
        nodes.CallNode,
        nodes.RowsNode,
    }  # never stored


@pytest.mark.parametrize("kind", ["call", "tree"])
def test_a_file_cannot_name_another_kind(kind):
    with pytest.raises(ValueError, match=re.escape(f"unknown kind {kind!r}")):
        nodes.from_json({"kind": kind, "function": "print"})


@pytest.mark.parametrize(
    "match",
    [
        lambda node: compile_node(node, Context([], torch.device("cpu"))),
        lambda node: Contents([]).read(node, None),
        lambda node: Padding(None, None, [], []).node(node),
    ],
)
def test_no_match_passes_over_a_kind_that_it_does_not_know(match):
    with pytest.raises(TypeError, match="A Node has no meaning"):
        match(nodes.Node())
