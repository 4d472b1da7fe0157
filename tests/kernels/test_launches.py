"""What the compiled kernels do, counted by ptxsim."""

from types import SimpleNamespace
from unittest import mock

import pytest
import schemas
import torch
from layouts import LAYOUTS
from oracle import assert_same, pyg_batch, torch_batch
from torch_geometric.data import Data

import fastbatch
from benchmarks import simulated
from examples.data import random_graphs, random_rows

pytestmark = pytest.mark.triton
DATASETS = {
    "dense": (lambda: random_rows(700), torch_batch),
    "graphs": (lambda: random_graphs(700, nodes=4, features=3), pyg_batch),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_collate_is_one_launch_at_any_batch_size(ptxsim, kind):
    make, stock = DATASETS[kind]
    dataset = make()
    store = fastbatch.pack(dataset, backend="triton")
    for size in (1, 16, 129, 8192):
        indices = torch.randint(700, (size,))
        sampled = next(iter(fastbatch.Sampler(store, size, shuffle=True)))
        for given in (indices, indices.tolist(), sampled):
            with ptxsim.record() as record:
                batch = store.collate(given)
            assert [launch.name for launch in record.launches] == ["collate_kernel"]
            assert not record.compilations
            assert_same(batch, stock(dataset, given))


@pytest.mark.parametrize("kind", DATASETS)
@pytest.mark.parametrize("batch_size", [3, 16, 699])
def test_a_loader_compiles_nothing_and_samples_in_chunks(ptxsim, kind, batch_size):
    loader = fastbatch.Loader(DATASETS[kind][0](), batch_size, shuffle=True, backend="triton")
    for epoch in (0, 1, 16, 2**63):
        loader.set_epoch(epoch)
        with ptxsim.record() as record, ptxsim.skip_execution():
            batches = sum(1 for _ in loader)
        names = [launch.name for launch in record.launches]
        assert names.count("collate_kernel") == batches == len(loader)
        assert len(names) - batches == names.count("sample_kernel") <= 2
        assert not record.compilations


@pytest.mark.parametrize("key", ["x", "pos"])
def test_one_padded_kernel_serves_every_budget(ptxsim, key):
    graphs = [Data(edge_index=g.edge_index, **{key: g.x}) for g in random_graphs(9, 4, 3)]
    store = fastbatch.pack(graphs, backend="triton")
    next(iter(fastbatch.Loader(store, 2, pad=True, max_nodes=20, max_edges=40)))
    with ptxsim.record() as record:
        for size, nodes, edges in (3, 21, 41), (9, 5_000, 30):
            next(iter(fastbatch.Loader(store, size, pad=True, max_nodes=nodes, max_edges=edges)))
    assert len(record.launches) == 2 and not record.compilations


def test_heterogeneous_graphs_take_one_launch(ptxsim):
    for seed in range(12):
        graphs, options = schemas.hetero(seed)
        store = fastbatch.pack(graphs, backend="triton", **options)
        with ptxsim.record() as record:
            store.collate([0, -1] * 50)
        assert [launch.spills for launch in record.launches] == [0]


def test_subsets_and_datasets_of_one_schema_share_a_kernel(ptxsim):
    store = fastbatch.pack(random_graphs(9), backend="triton")
    with ptxsim.record() as record:
        store.subset([1, 2]).collate([0])
        fastbatch.pack(random_graphs(20, seed=1), backend="triton").collate([0])
    assert not record.compilations


def test_rows_of_16_byte_multiples_move_16_bytes_at_a_time(ptxsim):
    for dataset in (torch.randn(300, 256), random_graphs(300, features=256)):
        store = fastbatch.pack(dataset, backend="triton")
        with ptxsim.record() as record:
            store.collate(range(64))
        (launch,) = record.launches
        assert launch.wide_share > 0.9
        assert launch.spills == 0


def test_a_padded_batch_is_one_launch_and_device_indices_one_more(ptxsim):
    graphs = random_graphs(300, nodes=4, features=3)
    loader = fastbatch.Loader(graphs, 40, True, max_nodes=150, pad=True, backend="triton")
    with ptxsim.record() as record:
        *_, batch = loader
    assert [launch.name for launch in record.launches] == ["collate_kernel"] * len(loader)
    for indices, launches in (([5, 299], []), (torch.tensor([7, 1]), ["plan_kernel"])):
        with ptxsim.record() as later:
            loader.store.collate(indices, out=batch)
        assert [launch.name for launch in later.launches] == [*launches, "collate_kernel"]
        assert not later.compilations
        assert_same(fastbatch.unpad(batch), pyg_batch(graphs, indices))
    assert not record.compilations


def test_sequences_and_conversions_share_the_launch(ptxsim):
    images = fastbatch.Convert(torch.ones(9, 3, 8, 8, dtype=torch.uint8), torch.float32, 1, 2)
    sequences = fastbatch.Ragged([torch.ones(length) for length in range(9)])
    store = fastbatch.pack((images, sequences), backend="triton")
    with ptxsim.record() as record:
        store.collate([8, 2])
    assert [launch.spills for launch in record.launches] == [0]


def test_traffic_balance_and_registers_meet_their_targets(ptxsim):
    for name, _, read, written, wide, registers, _ in simulated.traffic(ptxsim):
        assert read <= (1.15 if name.startswith("Rows") else 1.6), name
        assert written <= 1.05 and registers <= 96, name
        assert wide >= 0.9 or not name.startswith("Rows")
    equal, skewed = simulated.longest_warps(ptxsim)
    assert skewed <= 2 * equal


def test_compact_storage_halves_the_sectors_read(ptxsim, real):
    ours, wide = simulated.sectors_read(ptxsim, real("NCI1"))
    assert ours <= wide / 2


@pytest.mark.extension
@pytest.mark.parametrize("change", [None, "scratch", "parameters", "metadata", "refusal"])
def test_tritons_launcher_serves_where_ours_does_not_fit(ptxsim, monkeypatch, change):
    from fastbatch.kernels.gpu import launch, triton_internals

    def changed(kernel, *rest, direct=triton_internals.direct_launch):
        """As if a release of Triton had come to compile kernels in another way."""
        metadata, ptx = kernel.metadata._asdict(), kernel.asm["ptx"]
        metadata |= {"global_scratch_size": 8} if change == "scratch" else {}
        metadata = {} if change == "metadata" else metadata
        ptx = ptx.replace(".param .u64", ".param .u32", change == "parameters")
        parts = {"asm": {"ptx": ptx}, "function": 0 if change == "refusal" else kernel.function}
        return direct(SimpleNamespace(metadata=SimpleNamespace(**metadata), **parts), *rest)

    monkeypatch.setattr(triton_internals, "direct_launch", changed)
    store = fastbatch.pack(torch.arange(9), backend="triton")
    with mock.patch.object(launch, "_nested", wraps=launch._nested) as usual:
        assert store.collate(torch.tensor([4, 2])).tolist() == [4, 2]
    assert usual.called == (change is not None)


def test_a_profilers_hook_sees_our_launches(ptxsim):
    import triton

    store, seen = fastbatch.pack(torch.arange(9), backend="triton"), []
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    try:
        store.collate([1])
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert [metadata.get()["name"] for metadata in seen] == ["collate_kernel"]


def test_no_kernel_reports_a_fault_by_an_atomic(ptxsim):
    dense, graphs = (
        fastbatch.pack(d, backend="triton") for d in (random_rows(9), random_graphs(9))
    )
    batch = next(iter(fastbatch.Loader(graphs, 2, pad=True)))
    edited = next(iter(fastbatch.Sampler(graphs, 2)))
    edited.data[0] = 5
    for store, indices, out in [
        (dense, torch.full((2_000,), 9), None),
        (graphs, torch.tensor([9]), batch),
        (graphs, edited, None),
    ]:
        with ptxsim.record() as record:
            store.collate(indices, out=out)
        assert not any(launch.atomics for launch in record.launches)
        with pytest.raises(IndexError):
            store.check()


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_of_graphs_takes_one_launch(ptxsim, layout):
    loader = fastbatch.Loader(batch_size=8, shuffle=True, backend="triton", **LAYOUTS[layout]())
    with ptxsim.record() as record:
        batches = sum(1 for _ in loader)
    launches = [launch for launch in record.launches if launch.name != "sample_kernel"]
    assert [(each.name, each.spills) for each in launches] == [("collate_kernel", 0)] * batches
    assert not record.compilations
