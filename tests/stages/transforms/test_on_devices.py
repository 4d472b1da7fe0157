"""One launch, no wait, and new draws in each replay of a CUDA graph and each compiled call."""

import pytest
import torch
import torch_geometric.transforms as T
from oracle import DEVICE, assert_same
from torch_geometric.data import Data

import fastbatch
from examples.data import random_clouds, random_meshes
from fastbatch.kernels.torch_internals import COMPILES_SIDE_EFFECTS


def _images(*more):
    from vision import cifar_transform, dataset, v2

    return dataset("CIFAR10", 20, v2.Compose([cifar_transform(), v2.RandomErasing(), *more])), None


def _batched():
    from vision import v2

    steps = v2.RandomResizedCrop(9), v2.RandomRotation(9, fill=1), v2.RandomGrayscale()
    return _images(*steps, v2.ColorJitter(0.1, 0.1, 0.1, 0.1), v2.RandomErasing(value="random"))


def _clouds():
    steps = T.FixedPoints(9, False), T.RandomRotate(9), T.RandomJitter(1), T.RandomShear(1)
    return random_clouds(20, 12), T.Compose(steps)


def _meshes():
    return random_meshes(20, 12), T.Compose([T.SamplePoints(9, True, True), T.RandomFlip(0)])


FUSED = [pytest.param(_images, marks=pytest.mark.torchvision), _clouds, _meshes]
ALL = [*FUSED, pytest.param(_batched, marks=pytest.mark.torchvision)]


def values(batch):
    return batch.pos if isinstance(batch, Data) else batch[0]


@pytest.mark.triton
@pytest.mark.parametrize("make", FUSED)
def test_a_fused_batch_is_one_launch_with_the_bits_of_the_cpu(make, ptxsim):
    data, transform = make()
    store = fastbatch.pack(data, backend="triton", transform=transform)
    on_cpu = fastbatch.Loader(data, 7, True, seed=1, transform=transform)
    for indices, expected in zip(fastbatch.Sampler(store, 7, True, seed=1), on_cpu, strict=True):
        for given in (indices.tolist(), indices.clone(), indices):
            with ptxsim.record() as record:
                batch = store.collate(given)
            assert [(each.name, each.spills) for each in record.launches] == [("collate_kernel", 0)]
            assert not record.compilations
        assert_same(batch, expected)


@pytest.mark.cuda
@pytest.mark.sync
@pytest.mark.parametrize("make", ALL)
def test_nothing_waits_for_the_gpu_on_any_stream(make):
    data, transform = make()
    loader = fastbatch.Loader(data, 8, True, seed=1, transform=transform, device="cuda")
    sampler = fastbatch.Sampler(loader.store, 8, True, seed=1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            epochs = [list(loader), list(map(loader.store.collate, sampler))]
            loader.store.collate([3, 1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    expected = list(map(values, fastbatch.Loader(data, 8, True, seed=1, transform=transform)))
    for batches in epochs:
        ours = [values(batch).cpu() for batch in batches]
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * (make is _batched))


@pytest.mark.cuda
@pytest.mark.parametrize("make", ALL)
def test_each_replay_of_a_cuda_graph_draws_anew(make):
    data, transform = make()
    loader = fastbatch.Loader(data, 4, pad=True, transform=transform, device="cuda")
    batch, indices = next(iter(loader)), torch.zeros(4, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loader.store.collate(indices, out=batch)
    seen = set()
    for _ in range(3):
        graph.replay()
        made = batch.pos[batch.node_mask] if isinstance(batch, Data) else batch[0][0]
        seen |= {tuple(sample.tolist()) for sample in made.view(4, -1)}
    assert len(seen) == 12


@pytest.mark.device
@pytest.mark.torchvision
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_two_compiled_calls_draw_apart(backend):
    data, _ = _images()
    store = fastbatch.pack(data, device=DEVICE, memory_format=torch.channels_last)

    @torch.compile(fullgraph=COMPILES_SIDE_EFFECTS, backend=backend)
    def views(indices):
        return store.collate(indices)[0] * scale, store.collate(indices)[0] * scale

    scale = torch.ones((), device=DEVICE, requires_grad=True)
    indices = torch.arange(8, device=DEVICE)
    made = [*views(indices), *views(indices)]
    assert len({tuple(view.flatten().tolist()) for view in made}) == 4
    assert all(view.is_contiguous(memory_format=torch.channels_last) for view in made)


@pytest.mark.torchvision
def test_compiled_code_gets_the_draws_of_a_samplers_positions():
    data, _ = _images()
    store = fastbatch.pack(data)
    options = {"fullgraph": COMPILES_SIDE_EFFECTS, "backend": "aot_eager"}
    collate = torch.compile(lambda i: store.collate(i), **options)
    batches = list(map(collate, fastbatch.Sampler(store, 5, True, seed=1)))
    assert_same(batches, list(fastbatch.Loader(store, 5, True, seed=1)))
