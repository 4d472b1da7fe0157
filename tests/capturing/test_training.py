"""Usual programs are captured, and train as the plain loop does."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
import torch_geometric.nn as gnn
from captures import Net, compared, graph_loader, loss_of, mlp, row_loader, small_graphs, training
from gpus import LAST_GPU, save_shards
from torch import nn, optim
from torch.utils.data import TensorDataset

import fastbatch
from examples import models
from examples.data import InMemory, random_hetero_graphs
from fastbatch.capturing.torch_internals import IS_RECENT
from fastbatch.kernels import cuda_graphs

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not IS_RECENT, reason="needs torch 2.8")]


def assert_replayed(steps, request):
    """An epoch more. Under cudasim, each step is one replay and at most 4 other operators."""
    assert steps.captured and steps.reason is None
    if "cudasim" in request.config.option.plugins:
        cudasim = request.getfixturevalue("cudasim")
        with cudasim.record() as seen:
            count = len(list(steps))
        assert seen.graph_launches == count == len(steps) and not seen.syncs
        assert len(seen.operators) + len(seen.launches) + seen.h2d_copies <= 4 * count


LAYERS = {
    "GCN": lambda: Net(gnn.GCNConv(4, 6, bias=False), gnn.global_add_pool),
    "GIN": Net,
    "GINE": lambda: Net(gnn.GINEConv(nn.Linear(4, 6, bias=False)), fields=["edge_attr"]),
    "SAGE": lambda: Net(gnn.SAGEConv(4, 6), gnn.global_max_pool),
    "GAT": lambda: Net(gnn.GATConv(4, 3, heads=2, edge_dim=4), fields=["edge_attr"]),
    "GraphConv": lambda: Net(gnn.GraphConv(4, 6)),
    "the demo's GIN": lambda: models.GIN(4, 2, hidden=6, batch_norm=True),
}


@pytest.mark.filterwarnings("ignore:The usage of `scatter")
@pytest.mark.parametrize("name", LAYERS)
def test_pygs_layers(name, request):
    loader = functools.partial(graph_loader, small_graphs(44), batch_size=8)
    assert_replayed(compared(lambda: training(LAYERS[name]()), loader), request)


def test_an_mlp_on_letter_with_its_short_last_batch(real, request):
    loader = functools.partial(graph_loader, real("letter"), batch_size=4096)
    assert_replayed(compared(lambda: training(models.mlp(16, 26), optim.Adam), loader), request)


def test_a_cnn_with_fused_crops(request):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    images = TensorDataset(
        torch.randint(256, (22, 3, 6, 6), dtype=torch.uint8), torch.arange(22) % 4
    )
    steps = v2.RandomCrop(6, 2), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)

    def cnn():
        layers = nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.MaxPool2d(2), nn.Flatten()
        return training(nn.Sequential(*layers, nn.Linear(8, 4)))

    for ranks in {}, {"rank": 1, "world_size": 2}:
        loader = functools.partial(graph_loader, images, transform=v2.Compose(steps), **ranks)
        assert_replayed(compared(cnn, loader), request)


OPTIMIZERS = {
    "SGD": lambda p: optim.SGD(p, 0.1, momentum=0.9, dampening=0.1, weight_decay=0.1),
    "Nesterov": lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, maximize=True),
    "Adam": lambda p: optim.Adam(p, weight_decay=0.1, amsgrad=True),
    "AdamW": lambda p: optim.AdamW([{"params": [next(p)], "weight_decay": 0}, {"params": p}]),
    "fused": lambda p: optim.AdamW(p, fused=True),
    "capturable": lambda p: optim.Adam(p, capturable=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_follow_a_schedule_of_rates_and_momentum(name):
    def program():
        made = training(mlp(), OPTIMIZERS[name])
        schedule = optim.lr_scheduler.OneCycleLR(made.optimizer, 0.1, total_steps=20)
        made.between = lambda done: schedule.step()
        return made

    assert compared(program, row_loader).captured


def test_clipping_and_bfloat16():
    def program():
        model, optimizer = (made := training(Net())).model, made.optimizer

        def step(batch):
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, batch)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
            return {"loss": loss, "norm": norm}

        made.step = step
        return made

    assert compared(program, tolerance=0.03).captured


def loaded(made, saved={}):  # noqa: B006
    if made.model not in saved:
        saved[made.model] = copy.deepcopy([made.model.state_dict(), made.optimizer.state_dict()])
    made.model.load_state_dict(saved[made.model][0])
    made.optimizer.load_state_dict(copy.deepcopy(saved[made.model][1]))


CHANGES = {
    "eval": lambda made: made.model.train(not made.model.training),
    "load_state_dict": loaded,
    "a frozen layer": lambda m: m.model.conv.requires_grad_(
        not m.model.conv.nn.weight.requires_grad
    ),
    "dropout": lambda made: setattr(made.model.head[0], "p", made.model.head[0].p + 0.2),
    "a new layer": lambda made: made.model.head.append(nn.Tanh()),
    "a hook": lambda made: made.model.register_forward_hook(lambda _, __, output: output * 2),
    "a gradient's hook": lambda made: made.model.norm.weight.register_hook(torch.neg),
    "new data": lambda made: setattr(w := made.model.norm.weight, "data", w.data * 2),
    "weight decay": lambda made: made.optimizer.param_groups[0].update(weight_decay=0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_takes_effect(name):
    def program():
        made = training(Net(), lambda params: optim.Adam(params, 0.01, eps=1e-3))
        made.between = lambda done: done in (4, 9) and CHANGES[name](made)
        return made

    assert compared(program, functools.partial(graph_loader, drop_last=True)).captured


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_gives_unpadded_outputs_that_stay(mode):
    def program():
        model = (made := training(Net().eval())).model

        @mode()
        def step(batch):
            nodes = model.conv(batch.x, batch.edge_index)
            return model(batch).argmax(1), [nodes, batch.edge_index.T], batch.num_nodes, len(batch)

        made.step = step
        return made

    assert compared(program, functools.partial(graph_loader, shuffle=False)).captured


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_add_up_over_steps(set_to_none):
    def program():
        model, optimizer = (made := training(mlp())).model, made.optimizer
        made.step = lambda batch: loss_of(model, batch).backward()
        made.between = lambda done: done % 4 or optimizer.step() or optimizer.zero_grad(set_to_none)
        return made

    assert compared(program, functools.partial(row_loader, drop_last=True), epochs=5).captured


def scaled(batch):
    batch.x = batch.x * 2
    return batch


def sized():
    made = training(Net())
    made.model.pool = None
    model = made.model
    model.forward = lambda batch: model.head(
        gnn.global_add_pool(
            model.norm(model.conv(batch.x, batch.edge_index)), batch.batch, len(batch)
        )
    )
    return made


LOADERS = {
    "a budget": lambda _: graph_loader(batch_size=None, max_nodes=24),
    "an InMemoryDataset": lambda _: graph_loader(InMemory(small_graphs())),
    "batch_transform": lambda _: graph_loader(batch_transform=scaled),
    "a sampler": lambda _: graph_loader(shuffle=False, seed=None, sampler=range(21, -1, -1)),
    "the torch backend": lambda _: graph_loader(backend="torch"),
    "data on the host": lambda _: graph_loader(resident="host"),
    "shards": lambda folder: fastbatch.ShardLoader(
        save_shards(folder, small_graphs(), 2), 4, shuffle=True, seed=0, device="cuda"
    ),
}


@pytest.mark.parametrize("name", LOADERS)
def test_each_kind_of_loader(name, tmp_path_factory):
    assert compared(sized, lambda: LOADERS[name](tmp_path_factory.mktemp("shards"))).captured


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, grad):
        return -grad


class Unusual(Net):
    def forward(self, batch):
        x = getattr(self, "CONV".lower())(batch.x, batch.edge_index)
        x = Reversed.apply(x) * torch.tensor(0.5, device=x.device)
        return self.head(self.pool(x, batch.batch))


def test_attributes_by_name_an_autograd_function_and_a_constant():
    assert compared(lambda: training(Unusual())).captured


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_model():
    def program():
        return training(torch.compile(mlp(), backend="aot_eager"))

    assert compared(program, row_loader).captured


def test_heterogeneous_graphs():
    def program():
        conv = gnn.HeteroConv(
            {tuple(f"{a} to {b}".split()): gnn.SAGEConv(16, 2) for a, b in ("ab", "ba")}
        )
        model, optimizer = (made := training(conv)).model, made.optimizer

        def step(batch):
            optimizer.zero_grad()
            x = model(batch.x_dict, batch.edge_index_dict)
            loss = x["a"].square().mean() + gnn.global_mean_pool(x["b"], batch["b"].batch).sum()
            loss.backward()
            optimizer.step()
            return loss.detach()

        made.step = step
        return made

    assert compared(program, lambda: graph_loader(random_hetero_graphs(20))).captured


def test_a_batch_that_fits_no_graph_is_whole():
    graphs = small_graphs(40)
    graphs[29] = small_graphs(1)[0].update({"x": torch.randn(200, 4)})
    assert compared(lambda: training(Net()), lambda: graph_loader(graphs, shuffle=False)).captured


def test_an_edit_of_the_dataset_takes_effect():
    graphs = small_graphs()

    def program():
        graphs[:] = small_graphs()
        made = training(Net())
        made.between = lambda done: done == 6 and graphs.append(graphs[0])
        return made

    assert compared(program, lambda: graph_loader(graphs)).captured


def test_a_run_that_stops_in_mid_epoch_resumes_to_the_same_weights():
    def start():
        torch.manual_seed(0)
        made = training(Net(), lambda params: optim.Adam(params, 0.01, eps=1e-3))
        steps = fastbatch.capture(made.step, graph_loader())
        return steps, [made.model, made.optimizer, steps]

    steps, whole = start()
    for epoch in range(3):
        steps.set_epoch(epoch)
        for done, _ in enumerate(steps):
            if (epoch, done) == (1, 2):
                saved = copy.deepcopy([part.state_dict() for part in whole])
                generator = torch.cuda.get_rng_state()
    steps, resumed = start()
    for part, state in zip(resumed, saved, strict=True):
        part.load_state_dict(state)
    torch.cuda.set_rng_state(generator)
    counts = [steps.set_epoch(epoch) or len(list(steps)) for epoch in (1, 2)]
    assert counts == [3, 6] and steps.captured
    torch.testing.assert_close(resumed[0].state_dict(), whole[0].state_dict(), rtol=0, atol=1e-4)


def test_another_gpu_and_another_stream():
    def program():
        made = training(mlp())
        made.model.to(LAST_GPU)
        return made

    with torch.cuda.stream(torch.cuda.Stream()):
        assert compared(program, functools.partial(row_loader, device=LAST_GPU)).captured


def test_a_capture_that_fails_leaves_the_run_whole(monkeypatch):
    def program():
        step = (made := training(Net())).step
        made.step = lambda batch: step(batch) + torch.histc(batch.y.float(), 2).sum()
        return made

    monkeypatch.setattr(cuda_graphs, "no_waits", contextlib.nullcontext)
    assert not compared(program).captured


def test_no_old_graph_is_collected_during_a_capture(monkeypatch):
    """That would corrupt torch's allocator."""
    captured, collects = cuda_graphs.captured, []
    monkeypatch.setattr(
        cuda_graphs, "captured", lambda *a: collects.append(gc.isenabled()) or captured(*a)
    )
    assert compared(lambda: training(mlp()), row_loader, epochs=1).captured
    assert collects and not any(collects) and gc.isenabled()


def test_its_memory_goes_with_it():
    made, loader = training(mlp()), row_loader()
    steps = fastbatch.capture(made.step, loader)
    assert len(list(steps)) == 6 and steps.captured
    alive = [weakref.ref(each) for each in (steps, made.model[0].weight, loader.store)]
    del made, loader, steps
    gc.collect()
    assert [each() for each in alive] == [None] * 3
