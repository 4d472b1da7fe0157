"""Padding never shows, whatever it holds. These run on the CPU, with no capture."""

import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric import utils

from fastbatch.capturing.axes import Axes
from fastbatch.capturing.functions import Padded, WithoutWaits
from fastbatch.capturing.recorder import Recorder, require_same_calls
from fastbatch.capturing.refusal import Refusal
from fastbatch.capturing.torch_internals import IS_RECENT
from fastbatch.kernels.cpu import HOST

pytestmark = pytest.mark.skipif(not IS_RECENT, reason="an older torch captures nothing")

NODES, EDGES, GRAPHS, WIDTH = 14, 30, 3, 4


class Graphs:
    def __init__(self, nodes=NODES, edges=EDGES):
        """Past the real rows, floats are NaN, and indices are out of range."""
        generator = torch.Generator().manual_seed(0)

        def padded(real, size, dim=0):
            shape = [size - each if at == dim else each for at, each in enumerate(real.shape)]
            junk = real.new_full(shape, torch.nan if real.is_floating_point() else 10**6)
            return torch.cat([real, junk], dim)

        def floats(*shape):
            return torch.randn(shape, generator=generator, dtype=torch.float64)

        self.x = padded(floats(NODES, WIDTH), nodes).requires_grad_()
        self.edge_attr = padded(floats(EDGES, WIDTH), edges).requires_grad_()
        self.weight = padded(floats(EDGES).abs(), edges)
        ends = torch.randint(NODES, (2, EDGES), generator=generator)
        ends[:, :2] = torch.tensor([3, 5])  # self-loops
        self.edge_index = padded(ends, edges, 1)
        self.batch = padded(torch.arange(NODES) * GRAPHS // NODES, nodes)
        self.y = padded(torch.randint(WIDTH, (NODES,), generator=generator), nodes)


def outcome(make, padding=None, like=None):
    """The result, all gradients and all buffers; and what the recorder has seen."""
    torch.manual_seed(0)
    module, function = make if isinstance(make, tuple) else (nn.Identity, lambda _, g: make(g))
    module, axes, sizes = module().double(), None, [NODES, EDGES]
    if padding:
        axes = Axes(HOST, like.sizes)
        for at, rows in enumerate([NODES, EDGES]):
            sizes[at] = axes.free_size(rows + padding)
            axes.add(sizes[at], torch.tensor(rows), 2)
    graphs, recorder = Graphs(*sizes), Recorder(HOST, axes, real=not padding)
    mode = Padded(recorder, axes) if padding else torch.enable_grad()
    with mode, WithoutWaits(recorder, [(graphs.batch, GRAPHS - 1)]), recorder:
        result = function(module, graphs)
        if result.requires_grad:
            result.sin().sum().backward()
    found = [result, graphs.x.grad, graphs.edge_attr.grad, *module.buffers()]
    found = [each for each in (*found, *(p.grad for p in module.parameters())) if each is not None]
    for at, tensor in enumerate(found if padding else ()):
        for dim in axes.dims(tensor):
            found[at] = found[at].narrow(dim, 0, int(axes.rows(tensor.shape[dim])))
    return found, recorder


def both_paddings(make):
    plain, recorder = outcome(make)
    (first, one), (second, other) = (outcome(make, padding, recorder) for padding in (1, 40))
    require_same_calls(one.calls, other.calls)
    return plain, first, second


def conv(make, *fields):
    return make, lambda m, g: m(g.x, g.edge_index, *(getattr(g, name) for name in fields))


def norm(make, batch=True):
    return make, lambda m, g: m(g.x, g.batch) if batch else m(g.x)


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.GELU(), nn.Linear(6, 4))


def overwritten(g):
    x = g.x.clone()
    x[x < 0] = 0.5
    x[mask] = x[mask := g.y > 1] * 2
    return x


RIGHT = {
    "GCN": conv(lambda: gnn.GCNConv(4, 6)),
    "GCN with weights": conv(lambda: gnn.GCNConv(4, 6, improved=True), "weight"),
    "GIN": conv(lambda: gnn.GINConv(mlp(), train_eps=True)),
    "GINE": conv(lambda: gnn.GINEConv(mlp()), "edge_attr"),
    "SAGE": conv(lambda: gnn.SAGEConv(4, 6, normalize=True)),
    "SAGE by max": conv(lambda: gnn.SAGEConv(4, 6, aggr="max")),
    "GAT": conv(lambda: gnn.GATConv(4, 3, heads=2)),
    "GAT with edges": conv(lambda: gnn.GATConv(4, 3, heads=2, edge_dim=4), "edge_attr"),
    "GATv2": conv(lambda: gnn.GATv2Conv(4, 3, heads=2, concat=False)),
    "GraphConv": conv(lambda: gnn.GraphConv(4, 6), "weight"),
    "Transformer": conv(lambda: gnn.TransformerConv(4, 3, heads=2, beta=True)),
    "NNConv": conv(lambda: gnn.NNConv(4, 2, nn.Linear(4, 8), aggr="mean"), "edge_attr"),
    "EdgeConv": conv(lambda: gnn.EdgeConv(nn.Linear(8, 3))),
    "PNA": conv(
        lambda: gnn.PNAConv(
            4, 4, ["mean", "min", "std"], ["amplification"], torch.ones(3), edge_dim=4, towers=2
        ),
        "edge_attr",
    ),
    "BatchNorm": norm(lambda: gnn.BatchNorm(4, allow_single_element=True), batch=False),
    "BatchNorm to evaluate": norm(lambda: nn.BatchNorm1d(4).eval(), batch=False),
    "BatchNorm with no state": norm(
        lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False), batch=False
    ),
    "torch's LayerNorm": norm(lambda: nn.LayerNorm(4), batch=False),
    "GroupNorm": norm(lambda: nn.GroupNorm(2, 4), batch=False),
    "PReLU": norm(nn.PReLU, batch=False),
    "LayerNorm": norm(lambda: gnn.LayerNorm(4)),
    "LayerNorm of all": norm(lambda: gnn.LayerNorm(4), batch=False),
    "GraphNorm": norm(lambda: gnn.GraphNorm(4)),
    "InstanceNorm": norm(lambda: gnn.InstanceNorm(4, affine=True)),
    "PairNorm": norm(gnn.PairNorm),
    "GraphSizeNorm": norm(gnn.GraphSizeNorm),
    "attention pooling": norm(lambda: gnn.AttentionalAggregation(nn.Linear(4, 1))),
    "Set2Set": norm(lambda: gnn.Set2Set(4, 2)),
    "Embedding": (lambda: nn.Embedding(4, 3), lambda m, g: m(g.y)),
    "Conv1d": (lambda: nn.Conv1d(1, 2, 3), lambda m, g: m(g.x[:, None])),
    "add pooling": lambda g: gnn.global_add_pool(g.x, g.batch),
    "mean pooling": lambda g: gnn.global_mean_pool(g.x, g.batch),
    "max pooling": lambda g: gnn.global_max_pool(g.x - 9, g.batch),
    "pooling of all": lambda g: gnn.global_max_pool(g.x - 9, None),
    "product": lambda g: utils.scatter(g.x, g.batch, reduce="mul"),
    "degree": lambda g: utils.degree(g.edge_index[0], g.x.size(0)),
    "mean": lambda g: g.x.mean(0) + torch.mean(g.x) + g.x.mean(1).sum(),
    "std": lambda g: g.x.std(0) + g.x.var(unbiased=False) + torch.var(g.x, dim=0, correction=2),
    "std of a constant": lambda g: g.x / ((g.x * 0).std(0) + 0.1),
    "var of no rows": lambda g: g.x.detach()[g.y > 9].var(0).isnan(),
    "extremes": lambda g: g.x.amax(0) + (g.x + 9).min() + g.x.max(0).values + g.y.max(),
    "argmin": lambda g: (g.x + 9).argmin(0),
    "norm": lambda g: g.x.norm() + g.x.norm(dim=1).sum() + g.x.logsumexp(0),
    "any": lambda g: torch.stack([(g.y > 9).any(), (g.y < 9).all()]),
    "covariance": lambda g: g.x.T @ g.x + g.x[:, 0] @ g.x[:, 1] + g.x[:, 0] @ g.x,
    "all pairs": lambda g: (g.x @ g.x.T).tanh() @ g.x,
    "cross_entropy": lambda g: F.cross_entropy(g.x, g.y, torch.arange(4.0).double()),
    "label smoothing": lambda g: F.cross_entropy(g.x, g.y, label_smoothing=0.1, ignore_index=1),
    "soft labels": lambda g: F.cross_entropy(g.x, g.x.detach().flip(1).softmax(1)),
    "mse_loss": lambda g: nn.MSELoss()(g.x, g.x.flip(1)) + F.l1_loss(g.x, g.x * 2, reduction="sum"),
    "huber_loss": lambda g: F.huber_loss(g.x, g.x.flip(1)) + F.smooth_l1_loss(g.x, g.x * 3),
    "binary": lambda g: F.binary_cross_entropy(g.x.sigmoid(), (g.x > 0).double()),
    "logits": lambda g: F.binary_cross_entropy_with_logits(g.x, (g.x > 1).double()),
    "kl_div": lambda g: F.kl_div(g.x.log_softmax(1), g.x.exp().detach(), reduction="batchmean"),
    "a mask of rows": lambda g: F.cross_entropy(g.x[mask := g.y != 0], g.y[mask]),
    "a mask of values": lambda g: g.x[g.x > 0].mean() + g.x.masked_select(g.x < 0).sum(),
    "a mask of graphs": lambda g: (x := gnn.global_add_pool(g.x, g.batch))[x[:, 0] > 0].sum(),
    "an empty selection": lambda g: g.x[g.y > 9].sum(0),
    "assignment": overwritten,
    "cat": lambda g: torch.cat([g.x, torch.ones(2, 4), g.edge_attr, g.x]),
    "flatten": lambda g: g.x.reshape(-1).mean() + g.x.view(g.x.size(0) * 2, 2).sum(),
    "indices from the end": lambda g: g.x[-g.y],
    "gather": lambda g: g.x.gather(1, g.y[:, None]),
    "index_add": lambda g: g.x.index_add(0, g.edge_index[1], g.edge_attr),
    "arange": lambda g: g.x[torch.arange(g.x.shape[0]), g.y],
}


@pytest.mark.parametrize("name", RIGHT)
def test_results_gradients_and_statistics_leave_the_padding_out(name):
    plain, *padded = both_paddings(RIGHT[name])
    for each in padded:
        torch.testing.assert_close(each, plain, rtol=1e-9, atol=1e-9)


MIXES, NUMBER = "rows whose number varies", "as a number"
REFUSED = {
    "softmax": (lambda g: g.x.softmax(0), MIXES),
    "flip": (lambda g: g.x.flip(0), MIXES),
    "roll": (lambda g: g.x.roll(1), MIXES),
    "sort": (lambda g: g.x.sort(0).values, MIXES),
    "median": (lambda g: g.x.median(), MIXES),
    "the last row": (lambda g: g.x[-1], MIXES),
    "a slice": (lambda g: g.x[1:], MIXES),
    "flat edges": (lambda g: g.edge_index.reshape(-1), MIXES),
    "repeat": (lambda g: g.x.repeat(2, 1), MIXES),
    "a convolution along the nodes": (
        lambda g: F.conv1d(g.x.T[None], g.x.new_ones(1, 4, 1)),
        MIXES,
    ),
    "linspace": (lambda g: torch.linspace(0, 1, g.x.size(0)), NUMBER),
    "dropout": (lambda g: F.dropout(g.x), "draws random numbers"),
    "noise": (lambda g: torch.randn(g.x.shape), "draws random numbers"),
    "unique": (lambda g: g.y.unique(), "waits"),
    "item": (lambda g: g.x * g.y.max().item(), "waits"),
    "an edited batch vector": (lambda g: gnn.global_add_pool(g.x, g.batch.mul_(2)), "waits"),
    "a divisor": (lambda g: g.x.sum() / g.x.size(0), NUMBER),
    "numel": (lambda g: g.x.sum() / g.x.numel(), NUMBER),
    "len": (lambda g: g.x.sum() / len(g.x), NUMBER),
    "a tiny factor": (lambda g: g.x.sum() + 1e-12 * g.x.shape[0], NUMBER),
    "a root": (lambda g: g.x * g.x.shape[0] ** -0.5, NUMBER),
    "the size of a shape": (lambda g: g.x.sum() / g.x.shape.numel(), NUMBER),
    "a branch": (lambda g: g.x if g.x.size(0) > 5 else -g.x, NUMBER),
    "a comparison of sizes": (lambda g: g.x * (g.x.size(0) < g.weight.size(0)), NUMBER),
    "a loop": (lambda g: sum(g.x for _ in range(g.x.size(0))), NUMBER),
    "a fill value": (lambda g: torch.full((2,), g.x.size(0)), NUMBER),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_show_the_padding_is_refused_by_its_line(name):
    function, cause = REFUSED[name]
    with pytest.raises(Refusal, match=cause) as caught:
        both_paddings(function)
    assert f"test_padded_operators.py, line {function.__code__.co_firstlineno}:" in str(
        caught.value
    )


def at(index):
    """One index, and one for each node."""
    return [lambda g: g.y.new_full((2,), index), lambda g: torch.full_like(g.y, index)]


INDEXING = {
    "index": lambda x, i: x[i],
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x[:, 0].gather(0, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "index_add": lambda x, i: x[:, 0].index_add(0, i, i.double()),
    "index_fill": lambda x, i: x.index_fill(0, i, 1),
    "index_put": lambda x, i: x[:, 0].index_put((i,), i.double(), accumulate=True),
    "scatter_add": lambda x, i: x[:, 0].scatter_add(0, i, i.double()),
    "into graphs": lambda x, i: x.new_zeros(NODES).index_add(0, i, i.double()),
}


@pytest.mark.parametrize("name", INDEXING)
@pytest.mark.parametrize("index", [*at(NODES), *at(-NODES - 1)])
def test_an_index_past_the_real_rows_raises_as_without_padding(name, index):
    def function(index):
        return lambda g: INDEXING[name](g.x.detach(), index(g))

    _, recorder = outcome(function(lambda g: index(g) * 0))
    for padding in None, 40:
        with pytest.raises((IndexError, RuntimeError), match=r"out of (DATA )?(range|bounds)"):
            outcome(function(index), padding, recorder)


@pytest.mark.parametrize("name", ["index", "index_fill", "index_put"])
@pytest.mark.parametrize("index", at(-2))
def test_a_negative_index_counts_from_the_last_real_row(name, index):
    plain, *padded = both_paddings(lambda g: INDEXING[name](g.x.detach(), index(g)))
    torch.testing.assert_close(padded, [plain] * 2)
