"""What the padding holds for geometric models, and what a field is padded as."""

import math

import pytest
import torch
from oracle import assert_same, pyg_batch
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import SchNet, global_add_pool
from torch_geometric.nn.models.dimenet import BesselBasisLayer, SphericalBasisLayer

from fastbatch import Loader, unpad


def ring(n):
    forth = torch.stack([torch.arange(n), torch.arange(n).roll(1)])
    return torch.cat([forth, forth.flip(0)], 1)


def molecules():
    sizes = 3, 4, 5, 9, 6
    return [
        Data(z=torch.arange(n) + 1, pos=torch.randn(n, 3), edge_index=ring(n), y=torch.randn(1))
        for n in sizes
    ]


def lengths(batch):
    return (batch.pos[batch.edge_index[0]] - batch.pos[batch.edge_index[1]]).norm(dim=1)


def schnet(neighbours):
    def graph(batch):
        if neighbours == "given":
            return batch.edge_index, lengths(batch)
        same = batch.batch[:, None] == batch.batch
        start, end = edges = same.fill_diagonal_(False).nonzero().T
        return edges, (batch.pos[start] - batch.pos[end]).norm(dim=1)

    def energies(batch):
        model.interaction_graph = lambda pos, _: graph(batch)
        return model(batch.z, batch.pos, batch.batch).view(-1)

    model = SchNet(8, 8, 2, 4, interaction_graph=graph)
    return model, energies


def dimenet_bases():
    pytest.importorskip("sympy")
    model = torch.nn.ModuleList([BesselBasisLayer(4), SphericalBasisLayer(2, 2)])

    def energies(batch):
        (start, end), distances = batch.edge_index, lengths(batch)
        # DimeNet's triplets: an edge k to j, and an edge j to i, where i is not k.
        first, second = ((end[:, None] == start) & (start[:, None] != end)).nonzero().T
        vectors = batch.pos[end] - batch.pos[start]
        a, b = vectors[first], vectors[second]
        angles = torch.atan2(a.cross(b, dim=1).norm(dim=1), (a * b).sum(1))
        angular = model[1](distances, angles, first).sum(1)
        each = model[0](distances).sum(1).index_add(0, second, angular)
        return global_add_pool(each, batch.batch[start], size=batch.num_graphs)

    return model, energies


MODELS = {
    "SchNet": lambda: schnet("given"),
    "SchNet on all pairs": lambda: schnet("all"),
    "DimeNet's bases": dimenet_bases,
}


@pytest.mark.parametrize("budget", [{}, {"max_nodes": 14, "max_edges": 30}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_energies_and_forces_train_as_without_padding(name, budget):
    graphs, (model, energies) = molecules(), MODELS[name]()
    model.double()
    for padded in Loader(graphs, 3, pad=True, **budget):
        results = []
        for batch in padded, unpad(padded).clone():
            slots, nodes = (batch.get(f"{unit}_mask", 1) for unit in ("graph", "node"))
            batch.pos = batch.pos.double().requires_grad_()
            energy = energies(batch)
            (forces,) = torch.autograd.grad(energy.sum(), batch.pos, create_graph=True)
            loss = ((energy - batch.y).square() * slots).sum()
            loss = loss + (forces.square().sum(1) * nodes).sum()
            results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
        torch.testing.assert_close(*results)


def test_no_padded_edge_has_length_zero_and_no_dummy_nodes_coincide(target):
    graphs = [
        g.update({"edge_attr": lengths(g), "edge_vec": g.pos[g.edge_index[0]]}) for g in molecules()
    ]
    loader = Loader(graphs, 2, pad=True, max_nodes=11, max_edges=40, **target)
    out = next(iter(loader))
    for rows in [3], [0], [1, 2], []:  # [3] and [1, 2] fill the budget
        batch = loader.store.collate(rows, out=out)
        dummies, edges = batch.pos[~batch.node_mask], ~batch.edge_mask
        assert len(dummies.unique(dim=0)) == len(dummies) >= 2
        assert lengths(batch)[edges].min() >= 1
        assert batch.edge_attr[edges].eq(1).all() and batch.edge_vec[edges].eq(1).all()
        assert not batch.node_mask[batch.edge_index[:, edges]].any()
        if rows:
            assert_same(unpad(batch), pyg_batch(graphs, rows))


@pytest.mark.parametrize("edges", ["edge_index", "bond_index"])
@pytest.mark.parametrize(
    ("key", "shape", "dtype"),
    [
        *((key, [3], torch.float32) for key in ("xyz", "R", "cart_coords", "pos_relaxed", "loc")),
        ("sites", [3], torch.float32),
        ("pos", [4, 3], torch.float64),
        ("position", [2], torch.int64),
    ],
)
def test_coordinates_and_edges_go_by_other_keys_too(edges, key, shape, dtype):
    graphs = [
        Data(
            x=torch.ones(n, 1), **{edges: ring(n), key: torch.randperm(999)[: n * 12].view(n, 4, 3)}
        )
        for n in (3, 4, 7)
    ]
    for graph in graphs:
        graph[key] = graph[key].flatten(1)[:, : math.prod(shape)].reshape(-1, *shape).to(dtype)
    for batch in Loader(graphs, 2, pad=True):
        start, end = batch[key].double()[batch[edges]]
        assert (start - end).norm(dim=-1).min() > 0


@pytest.mark.parametrize("nodes", [11, 12, 30])
def test_dummy_edges_join_all_pairs_of_dummy_nodes_and_make_no_triplets(target, nodes):
    (batch,) = Loader(molecules()[3:4], 2, pad=True, max_nodes=nodes, max_edges=99, **target)
    edges = batch.edge_index[:, ~batch.edge_mask].unique(dim=1)
    assert edges.T.tolist() == [[node, node + 1] for node in range(9, nodes - 1, 2)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float, torch.int32], ids=str)
@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("nodes", [512, 65_537])
def test_dummy_edges_are_as_long_as_a_bond_in_any_dtype(dtype, axes, nodes):
    graph = Data(pos=torch.arange(3 * axes).view(3, axes).to(dtype), edge_index=ring(3))
    most = {torch.bfloat16: 170, torch.half: 1_364}.get(dtype, nodes) ** axes
    if nodes > most:
        with pytest.raises(ValueError, match=f"keeps only {most:,} of them apart"):
            Loader([graph], 2, pad=True, max_nodes=nodes)
        nodes = most
    (batch,) = Loader([graph], 2, pad=True, max_nodes=nodes, max_edges=nodes)
    dummies = batch.pos[~batch.node_mask].double()
    numbers = (dummies * 2) @ (2.0 ** (20 * torch.arange(axes))).double()  # one for each point
    assert len(numbers.unique()) == nodes - 3
    start, end = batch.pos.double()[batch.edge_index[:, ~batch.edge_mask]]
    assert set((start - end).norm(dim=1).tolist()) <= ({1.5} if dtype.is_floating_point else {1, 2})


@pytest.mark.parametrize("nodes", [None, {"a": 20, "b": 20}, {"a": 20, "b": 21}], ids=str)
def test_edges_between_two_types_have_a_length_too(target, nodes):
    graph = HeteroData(a={"pos": torch.randn(3, 3)}, b={"pos": torch.randn(4, 3)})
    graph["a", "b"].edge_index = graph["b", "b"].edge_index = ring(3)
    most = {("a", "to", "b"): 99, ("b", "to", "b"): 99}
    (batch,) = Loader([graph], 2, pad=True, max_nodes=nodes, max_edges=most, **target)
    for (start, _, end), edges in batch.edge_items():
        rows, columns = edges.edge_index
        assert (batch[start].pos[rows] - batch[end].pos[columns]).norm(dim=1).min() > 0


def _rings(**fields):
    return [Data(x=torch.ones(4, 1), edge_index=ring(4)[:, :4], **fields)] * 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("y", torch.arange(4.0)),
        ("y", torch.arange(4)),
        ("weight", torch.ones(4)),
        ("atomization", torch.ones(4, 5)),
    ],
)
def test_a_field_that_fits_several_levels_is_refused_until_told(key, value):
    graphs, rows = _rings(**{key: value}), {"graphs": 12, "nodes": 15, "edges": 20}
    budget = {"max_nodes": 15, "max_edges": 20}
    with pytest.raises(ValueError, match=f"{key} may have rows for") as error:
        Loader(graphs, 2, pad=True, **budget)
    (batch,) = Loader(graphs, 2, pad=True)  # with no budget, all three have one length
    assert len(batch[key]) == 12
    for unit, count in rows.items():
        assert f"pad={ {key: unit} }" in str(error.value)
        (batch,) = Loader(graphs, 2, pad={key: unit}, **budget)
        assert len(batch[key]) == count
        assert_same(unpad(batch), pyg_batch(graphs, [0, 1]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_key_that_names_its_level_needs_no_guess():
    graphs = _rings(edge_weight=torch.ones(4), node_label=torch.ones(4))
    (batch,) = Loader(graphs, 2, pad=True, max_nodes=15, max_edges=20)
    assert (len(batch.edge_weight), len(batch.node_label)) == (20, 15)


def test_a_level_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="fit only 'graphs'"):
        Loader(_rings(y=torch.ones(1)), 2, pad={"y": "nodes"})
    with pytest.raises(ValueError, match="no field has that key"):
        Loader(_rings(), 2, pad={"y": "nodes"})
    with pytest.raises(ValueError, match="pad is True, False or a dict"):
        Loader(_rings(), 2, pad=["y"])


def test_a_types_field_has_rows_for_that_type_unless_told():
    graph = HeteroData(a={"x": torch.ones(3, 1), "y": torch.ones(3)}, b={"num_nodes": 1})
    graph["b"].h = torch.ones(1, 4)
    (batch,) = Loader([graph] * 2, 2, pad=True, max_nodes={"a": 20, "b": 7})
    assert (len(batch["a"].y), len(batch["b"].h)) == (20, 7)
    (batch,) = Loader([graph] * 2, 2, pad={"y": "graphs"}, max_nodes={"a": 20, "b": 7})
    assert len(batch["a"].y) == 9


def test_x_beside_atomic_numbers_is_coordinates():
    graphs = [Data(z=g.z, x=g.pos, edge_index=g.edge_index) for g in molecules()]
    for batch in Loader(graphs, 2, pad=True):
        start, end = batch.x[batch.edge_index]
        assert (start - end).norm(dim=1).min() > 0


def test_a_budget_with_room_for_one_dummy_node_is_refused_with_one_that_works():
    with pytest.raises(ValueError, match=r"padding takes 2, but max_nodes=10\. Raise it to 11"):
        Loader(molecules(), 2, pad=True, max_nodes=10)
    assert {len(batch.pos) for batch in Loader(molecules(), 2, pad=True, max_nodes=11)} == {11}
