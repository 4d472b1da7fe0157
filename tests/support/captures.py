"""Runs one program with `fastbatch.capture` and with the plain loop, and compares the two."""

import types
import warnings

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.nn import GINConv, global_mean_pool

import fastbatch
from examples.data import random_graphs, random_rows


def small_graphs(count=22):
    graphs = random_graphs(count, nodes=6, features=4)
    for graph in graphs:
        graph.edge_attr = graph.x[graph.edge_index[0]].flip(1)
    return graphs


def graph_loader(data=None, **options):
    options = {"batch_size": 4, "shuffle": True, "seed": 0, "device": "cuda"} | options
    return fastbatch.Loader(small_graphs() if data is None else data, **options)


def row_loader(**options):
    return graph_loader(random_rows(22, features=4), **options)


class Net(nn.Module):
    def __init__(self, conv=None, pool=global_mean_pool, fields=()):
        super().__init__()
        self.conv = conv or GINConv(nn.Linear(4, 6, bias=False))
        self.pool, self.fields = pool, fields
        self.norm, self.head = nn.BatchNorm1d(6), nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 4))

    def forward(self, batch):
        x = self.conv(batch.x, batch.edge_index, *(batch[name] for name in self.fields))
        return self.head(self.pool(self.norm(x).tanh(), batch.batch))


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))


def loss_of(model, batch):
    inputs, labels = batch if isinstance(batch, list) else (batch, batch.y)
    return F.cross_entropy(model(inputs), labels)


def training(model, optimizer=None):
    """The usual program. A test replaces its `step`, or adds what happens `between` steps."""
    model = model.cuda()
    optimizer = (optimizer or (lambda params: torch.optim.SGD(params, 0.1)))(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return types.SimpleNamespace(
        model=model, optimizer=optimizer, step=step, between=lambda done: None, effects=list
    )


def run(program, loader, epochs, captures):
    torch.manual_seed(0)
    program, loader, outputs = program(), loader(), []
    steps = fastbatch.capture(program.step, loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            for output in steps if captures else map(program.step, loader):
                outputs.append(output)
                program.between(len(outputs))
    said = [str(each.message) for each in caught if "fastbatch" in str(each.message)]
    assert said == [] if steps.captured or not captures else len(said) == 1, said
    assert all(steps.reason in message for message in said)
    state = [program.model.state_dict(), program.optimizer.state_dict()["state"]]
    grads = [param.grad for param in program.model.parameters()]
    generators = torch.get_rng_state(), torch.cuda.get_rng_state()
    return steps, program.effects(), [outputs, state, grads, generators]


def compared(program, loader=graph_loader, epochs=3, tolerance=1e-4):
    """Return the `steps`, once their outputs, weights, state and effects are the plain loop's."""
    _, plain_effects, plain = run(program, loader, epochs, False)
    steps, effects, captured = run(program, loader, epochs, True)
    assert effects == plain_effects
    print(steps)  # which pytest shows if the test fails
    torch.testing.assert_close(captured, plain, rtol=tolerance, atol=tolerance)
    return steps
