"""Given our draws, the kernels give PyG's graphs."""

import drawn
import pytest
import torch
import torch_geometric.transforms as T
from oracle import assert_owned, assert_same, pyg_batch
from torch_geometric.data import Batch, Data

import fastbatch
from examples.data import InMemory, random_clouds, random_meshes

pytestmark = pytest.mark.filterwarnings("error:.*in Python")


def check(data, transform, target, own=False, **options):
    given = {} if own else {"transform": transform}
    source = InMemory(data, transform) if own else data
    (ours,) = fastbatch.Loader(source, len(data), seed=4, **given, **target, **options)
    each = [drawn.graph(transform, g, drawn.Key.at(4, 0, i)) for i, g in enumerate(data)]
    theirs = pyg_batch(each, range(len(each)), **options)
    assert_owned(ours, target["device"])
    torch.testing.assert_close(ours.pos.cpu(), theirs.pos, rtol=0, atol=2e-6)
    ours.pos = theirs.pos
    assert_same(ours, theirs)


STEPS = {
    "rotate_0": T.RandomRotate(170, 0),
    "rotate_1": T.RandomRotate((10, 30), 1),
    "rotate_2": T.RandomRotate(45, 2),
    "scale": T.RandomScale((0.5, 2)),
    "shear": T.RandomShear(0.4),
    "flip": T.RandomFlip(1),
    "jitter": T.RandomJitter(0.1),
    "fixed": T.FixedPoints(9),
}


@pytest.mark.parametrize("dims", [2, 3])
@pytest.mark.parametrize("name", STEPS)
def test_each_transform(name, dims, target):
    check(random_clouds(5, 6, dims), STEPS[name], target)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("picks", ["first", "last"])
def test_all_together(own, picks, target):
    steps = [*STEPS.values()]
    steps = steps if picks == "last" else steps[::-1]
    clouds = random_clouds(6, 30)
    for cloud in clouds:
        cloud.x = torch.rand(len(cloud.pos), 5)
    check(clouds, T.Compose([T.NormalizeScale(), *steps]), target, own, follow_batch=["x"])


def test_doubles_edges_and_graphs_with_no_nodes(target):
    graphs = [
        Data(pos=torch.rand(n, 3).double(), edge_index=torch.zeros(2, n).long(), name=str(n))
        for n in (3, 0, 1, 200, 0)
    ]
    check(graphs, T.Compose([T.RandomJitter((0.1, 0, 3)), T.RandomRotate(9)]), target)


def test_fixed_points_shifts_edges_by_the_new_counts(target):
    graphs = [Data(pos=torch.rand(n, 2), edge_index=torch.ones(2, 9).long()) for n in (3, 5, 4)]
    for graph in graphs:
        graph.num_nodes = len(graph.pos)
    check(graphs, T.FixedPoints(2), target)


@pytest.mark.parametrize("duplicates", [False, True])
def test_fixed_points_without_replacement(duplicates, target):
    clouds = [Data(pos=torch.arange(n * 2.0).view(n, 2), x=torch.arange(n)) for n in (3, 40, 300)]
    transform = T.FixedPoints(40, replace=False, allow_duplicates=duplicates)
    (batch,) = fastbatch.Loader(clouds, 3, seed=0, transform=transform, **target)
    (on_cpu,) = fastbatch.Loader(clouds, 3, seed=0, transform=transform)
    assert_same(batch, on_cpu)
    for ours, given in zip(on_cpu.to_data_list(), clouds, strict=True):
        assert ours.num_nodes == transform(given).num_nodes
        assert torch.equal(ours.pos, given.pos[ours.x])
        assert ours.x.tolist() != sorted(ours.x.tolist()) or given.num_nodes == 3
        for lap in ours.x.split(given.num_nodes):
            assert len(lap.unique()) == len(lap)


@pytest.mark.parametrize("remove_faces", [True, False])
def test_sampled_points_lie_on_the_faces_whose_normals_they_have(remove_faces, target):
    meshes, turn = random_meshes(4, 7), T.RandomRotate((40, 40), 1)
    transform = T.Compose([turn, T.SamplePoints(50, remove_faces, include_normals=True)])
    (batch,) = fastbatch.Loader(meshes, 4, seed=0, transform=transform, **target)
    (on_cpu,) = fastbatch.Loader(meshes, 4, seed=0, transform=transform)
    assert_same(batch, on_cpu)
    for ours, mesh in zip(on_cpu.to_data_list(), meshes, strict=True):
        a, b, c = turn(mesh).pos[mesh.face]
        normals = torch.nn.functional.normalize(torch.linalg.cross(b - a, c - a))
        error, face = (ours.normal[:, None] - normals).norm(dim=2).min(1)
        sides = torch.stack([b - a, c - a, normals], 2)[face]
        u, v, height = torch.linalg.solve(sides, ours.pos - a[face]).T
        assert max(error.max(), height.abs().max(), -u.min(), -v.min(), (u + v).max() - 1) < 1e-4
    stock = Batch.from_data_list([transform(mesh) for mesh in meshes])
    batch.pos, batch.normal = stock.pos, stock.normal
    assert_same(batch, stock)


def test_budgets_count_the_nodes_that_are_left_and_padding_is_left_alone(target):
    transform = T.Compose([T.FixedPoints(4), T.RandomJitter(0.1)])
    clouds, options = random_clouds(7, 30), {"seed": 1, "transform": transform, **target}
    (whole,) = fastbatch.Loader(clouds, 7, **options)
    padded = list(fastbatch.Loader(clouds, 7, max_nodes=14, pad=True, **options))
    assert [int(batch.node_mask.sum()) for batch in padded] == [12, 12, 4]
    assert_same(torch.cat([batch.pos[batch.node_mask] for batch in padded]), whole.pos)
    fixed = [Data(pos=cloud.pos[:4], y=cloud.y) for cloud in clouds]
    plain = fastbatch.Loader(fixed, 7, max_nodes=14, pad=True, **target)
    for ours, theirs in zip(padded, plain, strict=True):
        ours.pos[ours.node_mask] = theirs.pos[theirs.node_mask]
        assert_same(ours, theirs)


@pytest.mark.parametrize(
    ("graph", "transform", "message"),
    [
        (Data(x=torch.ones(2, 3)), T.RandomRotate(5), "RandomRotate .* no pos, only x"),
        (Data(pos=torch.ones(2, 2)), T.RandomFlip(2), "axis is 2, but pos has 2"),
        (Data(pos=torch.ones(2, 2)), T.RandomJitter((1, 1, 1)), "3 distances"),
        (Data(pos=torch.ones(0, 2)), T.FixedPoints(3), "no nodes to pick"),
        (Data(pos=torch.ones(3, 3)), T.SamplePoints(3), "takes meshes"),
        (Data(pos=torch.ones(3, 3), face=torch.arange(3)[:, None]), T.SamplePoints(3), "no finite"),
        (Data(pos=torch.eye(3), face=torch.arange(1, 4)[:, None]), T.SamplePoints(3), "it lacks"),
    ],
)
def test_what_does_not_fit_is_refused_when_the_loader_is_made(graph, transform, message):
    with pytest.raises(ValueError, match=message):
        fastbatch.Loader([graph], transform=transform)
