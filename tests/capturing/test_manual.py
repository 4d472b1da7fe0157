"""The programs of the manual are captured, and its advice leaves the training the same."""

import random
import re
from pathlib import Path

import pytest
import torch
from captures import Net, compared, graph_loader, loss_of, mlp, row_loader, run, training
from torch_geometric.nn import global_mean_pool

import fastbatch

ROOT = Path(__file__).parents[2]
on_gpus = pytest.mark.cuda, pytest.mark.skipif(torch.__version__ < "2.8", reason="needs torch 2.8")


def gpu(test):
    return on_gpus[0](on_gpus[1](test))


@pytest.mark.device
@pytest.mark.parametrize("page", ["README.md", "docs/capture.md", "examples/cuda_graph.py"])
def test_a_program_trains_as_the_plain_loop_does(page):
    text = (ROOT / page).read_text().replace("2_000), 128", "100), 16")
    code = "".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)) or text
    plain = code.replace("list(steps)", "list(map(step, loader))")
    plain = plain.replace("in steps:", "in map(step, loader):")
    scopes = {}, {}
    for source, scope in zip((code, plain), scopes, strict=True):
        torch.manual_seed(0), random.seed(0)
        exec(source.replace("fastbatch.register()", ""), scope)
    assert scopes[0]["steps"].captured == (torch.cuda.is_available() and torch.__version__ >= "2.8")
    assert not scopes[1]["steps"].captured
    batch = next(iter(scopes[0]["loader"]))
    arguments = (batch,) if page.endswith(".py") else (batch.x, batch.edge_index)
    # Not the weights: Adam makes steps of the rounding in the gradient of a bias before BatchNorm.
    outputs = [torch.manual_seed(0) and scope["model"](*arguments) for scope in scopes]
    torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)


def weighted(draw, advised):
    """A loss whose weight changes with each step."""

    def program():
        made, state = training(mlp()), {"weight": 1.0}
        model, optimizer = made.model, made.optimizer
        weight = torch.ones((), device="cuda")
        random.seed(0)

        def step(batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch) * (weight if advised else state["weight"])
            loss.backward()
            optimizer.step()
            return loss.detach()

        made.step = step
        made.between = lambda done: weight.fill_(draw()) if advised else state.update(weight=draw())
        return made

    return program


def averaged(advised):
    def program():
        made = training(Net())
        made.model.pool = (
            (lambda x, batch: global_mean_pool(x - x.mean(0), batch))
            if advised
            else (lambda x, batch: global_mean_pool(x - x.sum(0) / len(x), batch))
        )
        return made

    return program


def rmsprop(advised):
    return lambda: training(mlp(), lambda p: torch.optim.RMSprop(p, capturable=advised))


def keeping(advised):
    def program():
        made, kept = training(mlp()), []
        weight = made.model[0].weight
        made.between = lambda done: kept.append(weight.grad.clone() if advised else weight.grad[0])
        return made

    return program


ADVICE = {
    "clones": (keeping, row_loader, "Keep clones"),
    "fill_": (lambda advised: weighted(random.random, advised), row_loader, "changes too often"),
    "mean": (averaged, graph_loader, "as a number"),
    "capturable": (rmsprop, row_loader, "on cpu"),
}


@gpu
@pytest.mark.parametrize("name", ADVICE)
def test_advice_has_the_step_captured_and_trains_the_same(name):
    program, loader, reason = ADVICE[name]
    before, _, eager = run(program(False), loader, 4, True)
    after, _, replayed = run(program(True), loader, 4, True)
    assert reason in before.reason and after.captured
    torch.testing.assert_close(replayed[0], eager[0], rtol=1e-4, atol=1e-4)


@gpu
@pytest.mark.parametrize("option", ["batch_transform", "transform"])
@pytest.mark.filterwarnings("ignore:<lambda> is no transform")
def test_pooling_asks_for_a_size_where_a_graph_may_be_empty(option):
    steps = compared(lambda: training(Net()), lambda: graph_loader(**{option: lambda data: data}))
    assert "size=batch.num_graphs" in steps.reason


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
@pytest.mark.filterwarnings("error")
def test_with_no_gpu_it_is_the_plain_loop(target):
    loaders = [fastbatch.Loader(torch.arange(7), 2, True, seed=0, **target) for _ in range(3)]
    steps, resumed = (fastbatch.capture(torch.Tensor.tolist, each) for each in loaders[:2])
    expected = [batch.tolist() for batch in loaders[2]]
    assert len(steps) == len(first := iter(steps)) == 4 and next(first) == expected[0]
    resumed.load_state_dict(steps.state_dict())
    assert list(first) == list(resumed) == expected[1:]
    assert not steps.captured and "not on a GPU" in steps.reason


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="step must be a function"):
        fastbatch.capture(fastbatch.Loader([1]), len)
    with pytest.raises(TypeError, match=r"fastbatch\.Loader or ShardLoader, not a DataLoader"):
        fastbatch.capture(len, torch.utils.data.DataLoader([1]))


@gpu
def test_padding_adds_at_most_15_percent_to_the_nodes_of_nci1(real, monkeypatch):
    from fastbatch.capturing.graph import Graph

    replay, counts = Graph.replay, []

    def counted(self, batch, rows, numbers):
        counts.append((min(self.capacities), min(rows)))  # there are more edges than nodes
        return replay(self, batch, rows, numbers)

    monkeypatch.setattr(Graph, "replay", counted)
    steps = fastbatch.capture(
        lambda batch: batch.num_nodes, graph_loader(real("NCI1"), batch_size=128)
    )
    for _ in range(2):
        counts.clear()
        nodes = sum(steps)
    assert len(counts) >= len(steps) - 1 and nodes == real("NCI1").x.size(0)
    assert 0 < sum(size - rows for size, rows in counts) <= 0.15 * nodes
