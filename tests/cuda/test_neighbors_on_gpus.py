"""Neighbour sampling on a device: its launches and waits, streams, host memory and capture."""

import gc
import types

import pytest
import torch
import torch.nn.functional as F
from captures import compared
from gpus import LAST_GPU, alternately, assert_on
from oracle import assert_same
from sampled import graph, hetero_graph
from torch_geometric.data import Data
from torch_geometric.nn import GraphSAGE, to_hetero

from fastbatch.pyg import LinkNeighborLoader, NeighborLoader

pytestmark = pytest.mark.cuda
CASES = {
    "nodes": lambda **o: NeighborLoader(graph(), [3, 2], batch_size=16, seed=0, **o),
    "hetero": lambda **o: NeighborLoader(hetero_graph(), [2, 2], "a", batch_size=8, seed=0, **o),
    "links": lambda **o: LinkNeighborLoader(
        graph(), [3], neg_sampling="binary", batch_size=64, seed=0, **o
    ),
}
each_case = pytest.mark.parametrize("make", CASES.values(), ids=CASES)
padded_or_not = pytest.mark.parametrize("pad", [False, True])


@padded_or_not
@pytest.mark.parametrize("cls", [NeighborLoader, LinkNeighborLoader])
@pytest.mark.parametrize("fanouts", [[3], [-1, -1], [3, 2, 2]], ids=str)
def test_a_batch_takes_four_launches_a_hop_and_two_more(cudasim, cls, fanouts, pad):
    options = {"batch_size": 16, "shuffle": True, "pad": pad, "device": "cuda"}
    batches = iter(cls(graph(), fanouts, **options))
    next(batches)
    with cudasim.record() as record:
        next(batches)
    assert (len(record.launches), record.aten_kernels) == (4 * len(fanouts) + 2, 0)
    assert (record.syncs, record.d2d_copies) == (0 if pad else 1, 0)


@each_case
@pytest.mark.sync
@pytest.mark.parametrize("resident", ["device", "host"])
def test_padded_epochs_wait_for_nothing(make, resident):
    loader = make(pad=True, device="cuda", resident=resident)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = [*loader, *loader]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    on_host = make(pad=True)
    assert_same(batches, [*on_host, *on_host])


@pytest.mark.sync
@pytest.mark.parametrize("resident", [None, "device", "host"])
def test_a_transposed_field_gives_the_same_batches_with_no_wait(resident):
    data, options = graph(), {"batch_size": 8, "pad": True, "seed": 0}
    expected = list(NeighborLoader(data, [3], **options))
    data.to("cuda").x = data.x.cuda().t().contiguous().t()
    batches = iter(NeighborLoader(data, [3], resident=resident, **options))
    first = next(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        others = list(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same([first, *others], expected)


@pytest.mark.parametrize("has_grad", [False, True])
def test_a_field_that_torch_gathers_outlives_a_side_streams_read(has_grad):
    x = torch.rand(300, 40)
    data = Data(x=x.cuda().t().requires_grad_(has_grad), edge_index=graph().edge_index)
    batches = iter(NeighborLoader(data, [2], batch_size=4, pad=not has_grad))
    with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
        batch = next(batches)
    del batches, data
    gc.collect()
    reused = [torch.full((300, 40), -1.0, device="cuda") for _ in range(8)]
    torch.cuda.synchronize()
    assert_same(batch.x[:4].cpu(), x.t()[:4].contiguous())
    del reused


@pytest.mark.sync
def test_checking_masks_that_were_left_on_the_host_takes_no_wait():
    data = graph()
    data.train_mask = torch.arange(40) < 20
    loader = NeighborLoader(data.to("cuda", "x", "y"), [3], data.train_mask, batch_size=8, pad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        batches = list(loader)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [batch.train_mask[: batch.batch_size].sum().item() for batch in batches] == [8, 8, 4]


@each_case
@padded_or_not
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("resident", ["device", "host"])
def test_any_gpu_and_any_stream_give_the_same_batches(make, pad, backend, resident):
    loader = make(pad=pad, device=LAST_GPU, backend=backend, resident=resident)
    batches = alternately(loader, [torch.cuda.Stream(LAST_GPU) for _ in range(2)])
    torch.cuda.synchronize(LAST_GPU)
    assert_on(batches, LAST_GPU)
    assert_same(batches, list(make(pad=pad)))


@pytest.mark.parametrize("keys", [(), ("x", "y")])
def test_a_graph_on_the_gpu_is_sampled_there(keys):
    data = graph()
    options = {"input_nodes": data.train_mask.cuda(), "batch_size": 8, "seed": 0}
    expected = list(NeighborLoader(data, [3, 2], **options))
    batches = list(NeighborLoader(data.to("cuda", *keys), [3, 2], **options))
    assert_on(batches, "cuda:0")
    assert_same(batches, expected)


def test_a_graphs_own_fields_reach_another_stream():
    data = graph()
    data.own = torch.arange(3.0)
    batches = iter(NeighborLoader(data, [2], batch_size=8, pad=True, device="cuda"))
    for stream in torch.cuda.Stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            own = next(batches).own + 0
    torch.cuda.synchronize()
    assert_same(own, data.own)


def test_a_default_device_changes_nothing():
    data, options = graph(), {"neg_sampling": "binary", "batch_size": 100, "seed": 0}
    expected = list(LinkNeighborLoader(data, [2], **options))
    with torch.device("cuda"):
        for device in "cpu", "cuda":
            batches = list(LinkNeighborLoader(data, [2], **options, device=device))
            assert_same(batches, expected)


def test_the_gpu_holds_a_graph_once_and_compactly_or_not_at_all():
    data, held = graph(4_000, 40_000), []
    data.x = (torch.rand(4_000, 256) < 0.1).float()

    def added(**options):
        gc.collect()
        before = torch.cuda.memory_allocated()
        held.append(NeighborLoader(data, [3], device="cuda", **options))
        return torch.cuda.memory_allocated() - before

    assert added(resident="host") < 2**14
    assert data.x.nbytes / 4 < added() < data.x.nbytes / 2
    assert added(input_nodes=data.train_mask) < 2**14


def test_batches_on_the_host_can_be_pinned():
    batch = next(iter(CASES["nodes"](pin_memory=True)))
    assert batch.x.is_pinned() and batch.edge_index.is_pinned() and batch.input_id.is_pinned()
    assert next(iter(CASES["nodes"](pin_memory=True, device="cuda"))).x.is_cuda


@pytest.mark.parametrize("name", [*CASES, "trimmed"])
def test_capture_runs_graphsage(name):
    def loss_of(model, batch):
        if name == "hetero":
            seeds = batch["a"]
            out = model({"a": seeds.x, "c": batch["c"].x}, {k: batch[k].edge_index for k in kinds})
            return F.cross_entropy(out["a"][: seeds.batch_size], seeds.y[: seeds.batch_size])
        counts = (batch.num_sampled_nodes, batch.num_sampled_edges) * (name == "trimmed")
        out = model(batch.x, batch.edge_index, None, None, None, None, *counts)
        if name != "links":
            return F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size])
        scores = out[batch.edge_label_index].prod(0).sum(1)
        each = F.binary_cross_entropy_with_logits(scores, batch.edge_label, reduction="none")
        return (each * batch.edge_label_mask).sum() / batch.edge_label_mask.sum()

    def program():
        model = GraphSAGE(-1 if name == "hetero" else 3, 8, 2, 3, dropout=0.2)
        model = (to_hetero(model, (["a", "c"], kinds)) if name == "hetero" else model).cuda()
        with torch.no_grad():
            loss_of(model, next(iter(loader())))  # which sizes any lazy layers
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(batch):
            optimizer.zero_grad()
            (loss := loss_of(model, batch)).backward()
            optimizer.step()
            return loss.detach()

        parts = {"between": lambda done: None, "effects": list}
        return types.SimpleNamespace(model=model, optimizer=optimizer, step=step, **parts)

    def loader():
        return CASES.get(name, CASES["nodes"])(pad=True, shuffle=True, device="cuda")

    kinds = [kind for kind in hetero_graph().edge_types if "b" not in kind]
    steps = compared(program, loader, epochs=4)
    assert steps.captured
    assert len(steps._graphs) == (1 if name == "links" else 2)  # the last has fewer seeds


def test_batches_too_large_for_a_gpu_are_refused_and_padded_ones_at_once():
    options = {"batch_size": 40, "replace": True, "device": "cuda"}
    with pytest.raises(ValueError, match="a GPU samples at most 2,147,483,647"):
        NeighborLoader(graph(), [2**27], pad=True, **options)
    batches = iter(NeighborLoader(graph(), [2**27], **options))
    with pytest.raises(ValueError, match="a GPU samples at most 2,147,483,647"):
        next(batches)


def test_tensors_of_any_kind_reach_the_gpu():
    data = graph()
    data.weight, data.parts = torch.nn.Parameter(torch.ones(3)), {"a": [torch.ones(2)]}
    for batch in NeighborLoader(data, [1], batch_size=20, device="cuda"):
        assert batch.weight.is_cuda and batch.parts["a"][0].is_cuda
        batch.weight.sum().backward()
    assert data.weight.grad.tolist() == [2, 2, 2] and data.parts["a"][0].is_cpu


def test_features_on_the_host_may_be_written_after_a_wait():
    data, seen = graph(), []
    data.x.zero_()
    for batch in NeighborLoader(data, [1], batch_size=10, resident="host", device="cuda"):
        seen.append(batch.x)
        torch.cuda.synchronize()
        data.x.add_(1)
    assert [x.unique().tolist() for x in seen] == [[0], [1], [2], [3]]
