"""The private parts of other libraries that the `*_internals.py` files rely on.

A failure here means that the library has changed, and its name says which adapter must follow.
"""

import functools
import importlib
import weakref
from collections import deque

import numpy as np
import pytest
import torch
from oracle import assert_same
from torch.utils.data import DataLoader, default_collate
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, HeteroData

import fastbatch
from examples.data import InMemory
from fastbatch.integrations import accelerate_internals
from fastbatch.integrations.graphs import pyg_internals
from fastbatch.integrations.lightning import lightning_internals
from fastbatch.kernels import torch_internals
from fastbatch.kernels.cpu import tensor_layout
from fastbatch.sources import tables_internals
from fastbatch.stages.transforms import torchvision_internals


def test_torch_counts_versions_and_holders():
    tensor = torch.zeros(3)
    before, storage = torch_internals.version_of(tensor), tensor.untyped_storage()
    assert torch_internals.holders_of(storage) == 1
    view = tensor[1:].add_(1)
    assert torch_internals.holders_of(storage) == 2
    assert torch_internals.version_of(tensor) == before + 1
    assert getattr(tensor, torch_internals.VERSION_ATTRIBUTE) == before + 1
    assert torch_internals.address_of(tensor) != torch_internals.address_of(view)


@pytest.mark.skipif(torch.__version__ < "2.12", reason="an older torch cannot")
@pytest.mark.parametrize("moves", [False, True])
def test_torch_lets_a_storages_memory_change_hands(moves):
    array = np.arange(5)
    tensor, alive = torch.from_numpy(array), weakref.ref(array)
    storage, address = tensor.untyped_storage(), tensor.data_ptr()
    owner = torch_internals.take_memory(storage)
    del array
    assert torch_internals.TAKES_MEMORY and tensor.data_ptr() == address
    if moves:
        tensor.share_memory_()
    assert alive() is not None
    torch_internals.return_memory(storage, owner, 0)
    del owner
    assert (alive() is None) == moves and tensor.tolist() == [0, 1, 2, 3, 4]
    del tensor, storage
    assert alive() is None


def test_torch_keeps_a_tensors_layout_where_the_extension_finds_it():
    assert tensor_layout.is_known()


def test_torch_still_has_its_quick_allocator():
    made = torch_internals.allocator(torch.device("cpu"))((2, 3), (3, 1), torch.int16)
    assert (made.shape, made.stride(), made.dtype) == ((2, 3), (3, 1), torch.int16)


@pytest.mark.filterwarnings("ignore")
def test_torch_tells_of_tracing_and_compiling():
    seen = []
    torch.jit.trace(lambda x: seen.append(torch_internals.is_tracing()) or x + 1, torch.ones(1))
    assert seen[0] and not torch_internals.is_tracing()
    assert torch_internals.is_compiled(torch.compile(lambda x: x, backend="eager"))
    assert not torch_internals.is_compiled(torch.neg)


def test_torch_gives_the_parts_of_an_uncoalesced_tensor():
    parts = [torch.tensor([[1, 1]]), torch.tensor([2.0, 3.0])]
    sparse = torch.sparse_coo_tensor(*parts, check_invariants=True)
    assert_same(torch_internals.sparse_parts(sparse), parts)


def test_torch_collates_by_its_map_of_rules(monkeypatch):
    monkeypatch.setitem(torch_internals.collate_rules, int, lambda batch, **options: "ours")
    assert default_collate([1]) == "ours"


@pytest.mark.cuda
def test_torch_tells_the_current_gpu_and_stream_and_whether_it_captures():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        index = torch_internals.current_device_index()
        assert index == torch.cuda.current_device()
        assert torch_internals.current_raw_stream(index) == stream.cuda_stream
        assert torch_internals.is_capturing() is False
    assert torch_internals.allocator(torch.device("cuda"))((1,), (1,), torch.int8).is_cuda


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_torchs_loader_takes_its_iterator_from_a_subclass(workers):
    class Own(DataLoader):
        pass

    class Iterator(torch_internals.SamplerIterator):
        def __next__(self):
            return self.stock_batch(self.next_indices())

    def passes(loader):
        torch.manual_seed(0)
        return [[(batch, torch.rand(1)) for batch in loader] for _ in range(2)]

    ours, patch = (
        Own(range(9), 2, True, **workers),
        torch_internals.IteratorPatch(Own, lambda patch, loader: Iterator(loader)),
    )
    patch.apply()
    assert_same(passes(ours), passes(DataLoader(range(9), 2, True, **workers)))
    assert isinstance(torch_internals.persistent_iterator(ours), Iterator) == bool(workers)
    assert patch.reaches(ours) and isinstance(iter(ours), Iterator)
    patch.undo()
    assert not patch.reaches(ours)


def test_torchs_iterator_shows_its_workers_and_ends_them():
    iterator = iter(DataLoader(range(4), num_workers=1))
    (worker,) = torch_internals.workers_of(iterator)
    assert worker.is_alive()
    torch_internals.end_workers(iterator)
    assert worker.exitcode == 0


def test_pyg_keeps_fields_in_dicts_by_type():
    x, data, hetero = torch.ones(2), Data(), HeteroData()
    data.x = hetero["a"].x = hetero["a", "to", "a"].x = x
    storage, types = pyg_internals.storage_of(data), (None, "a", ("a", "to", "a"))
    assert pyg_internals.fields_of(storage) is pyg_internals.fields_of_data(data)
    assert pyg_internals.fields_by_type(data) == {None: {"x": x}}
    assert pyg_internals.parent_of(storage) is data
    assert functools.reduce(getattr, pyg_internals.state_names(data), data) == {"x": x}
    assert tuple(pyg_internals.fields_by_type(hetero)) == pyg_internals.types_of(hetero) == types
    found = [pyg_internals.storages_of([hetero], key)[0] for key in types]
    assert list(map(id, found)) == list(map(id, hetero.stores))


def test_pyg_completes_the_name_of_an_edge_type():
    (graph := HeteroData())["a", "likes", "b"].edge_index = torch.zeros(2, 1)
    for names in ["likes"], ["a", "b"], ["a", "likes", "b"]:
        assert pyg_internals.canonical_type(graph, names) == ("a", "likes", "b")


def test_pyg_cuts_a_datasets_graphs_from_flat_tensors_and_caches_them():
    dataset = InMemory([Data(x=torch.full((n,), n), num_nodes=n) for n in (1, 2)])
    flat = pyg_internals.flat_data(dataset)
    assert flat.x.tolist() == [1, 2, 2]
    assert pyg_internals.node_counts(pyg_internals.storage_of(flat)) == [1, 2]
    assert pyg_internals.dataset_parts(dataset[[1]])[-1] == [1]
    assert len(pyg_internals.unsliced(dataset[[1]], None)) == 2
    assert dataset[1].x is pyg_internals.cache_of(dataset)[1].x
    pyg_internals.set_cache(dataset, deque([Data(y=7), None]))
    assert dataset[0].y == 7


@pytest.mark.parametrize("cls", [Data, HeteroData])
def test_pygs_batch_is_what_we_make_without_its_constructor(cls):
    graph = cls()
    (graph if cls is Data else graph["a"]).update({"x": torch.ones(2), "num_nodes": 2})
    stock, key = Batch.from_data_list([graph, graph]), None if cls is Data else "a"
    typed = pyg_internals.fields_by_type(stock)
    slices, increments = pyg_internals.slices_and_increments(stock)
    state = {"_recipe": (lambda *_: slices, lambda *_: increments, None)}
    ours = pyg_internals.maker(cls)(typed.pop(None), typed, {key: [2, 2]}, 2, state)
    assert_same(ours, stock)
    assert_same(ours.to_data_list(), stock.to_data_list())


def test_pygs_joined_indices_have_the_metadata_that_we_set():
    edges = EdgeIndex([[0, 1], [1, 1]], sparse_size=(2, 2), sort_order="row")
    index = Index([0, 1], dim_size=2, is_sorted=True)
    stock = Batch.from_data_list([Data(edge_index=edges, to_index=index, num_nodes=2)] * 2)
    each = [2, 2], [(2, 2), (4, 4)], [0, 0], [False, False]
    data = pyg_internals.unwrapped(stock.edge_index)
    assert_same(pyg_internals.joined_edge_index(data, (4, 4), 0, each), stock.edge_index)
    data, each = pyg_internals.unwrapped(stock.to_index), ([2, 2], [2, 4], [True, True])
    assert_same(pyg_internals.joined_index(data, 4, True, each), stock.to_index)


@pytest.mark.triton
def test_tritons_compiled_kernel_is_laid_out_for_our_own_launcher(ptxsim):
    from fastbatch.kernels.gpu import triton_internals

    variant = importlib.import_module("fastbatch.kernels.gpu.plan").VARIANT
    registers, spills = triton_internals.load(kernel := variant.compile())
    assert registers > 0 and spills == 0
    index = triton_internals.current_device_index()
    assert triton_internals.direct_launch(kernel, index, variant.types) is not None
    assert "st.relaxed.sys" in kernel.asm["ptx"] or "st.global.relaxed.sys" in kernel.asm["ptx"]


class Spy:
    """A loader that notes what the call stack says each time that it is iterated."""

    def __init__(self, size):
        self.size, self.seen = size, []

    def __iter__(self):
        self.hook()
        return self.batches()

    def hook(self):
        recorder = lightning_internals.index_recorder()
        self.seen.append(
            (lightning_internals.is_lightning(), lightning_internals.cycles(), recorder)
        )

    def batches(self):
        self.read_ahead = lightning_internals.reads_ahead()
        yield from [torch.ones(1)] * self.size


@pytest.fixture
def lightning(tmp_path):
    L = pytest.importorskip("lightning.pytorch")

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.held = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch):
            self.held.append(lightning_internals.holds_a_batch_back(self.trainer))
            return self.weight.sum()

        def on_train_batch_end(self, *arguments):
            self.held.append(lightning_internals.holds_a_batch_back(self.trainer))

        def on_load_checkpoint(self, checkpoint):
            self.loop = lightning_internals.loaded_fit_loop(self.trainer)

        def predict_step(self, batch):
            return batch

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def trainer(**options):
        quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
        return L.Trainer(accelerator="cpu", default_root_dir=tmp_path, **quiet, **options)

    return Model(), trainer


@pytest.mark.filterwarnings("ignore")
def test_lightning_shows_on_the_stack_what_it_does_with_a_loader(lightning):
    (model, trainer), short, predicted = lightning, Spy(1), Spy(1)
    trainer(max_epochs=1).fit(model, [short, Spy(2)])
    assert (True, False, None) in short.seen and short.seen[-1] == (True, True, None)
    trainer(max_epochs=1).fit(model, alone := Spy(2))
    assert alone.read_ahead
    trainer().predict(model, predicted)
    recorder = predicted.seen[-1][2](torch.utils.data.BatchSampler(range(2), 2, False))
    assert list(recorder) == recorder.seen_batch_indices == [[0, 1]]
    list(plain := Spy(1))
    assert (plain.seen, plain.read_ahead) == ([(False, False, None)], False)


@pytest.mark.filterwarnings("ignore")
def test_lightning_counts_batches_where_we_look(lightning, tmp_path):
    (model, trainer), loader = lightning, DataLoader(range(4))
    (first := trainer(max_steps=2)).fit(model, loader)
    assert model.held == [True, False] * 2
    first.save_checkpoint(tmp_path / "saved")
    trainer(max_steps=3).fit(model, loader, ckpt_path=tmp_path / "saved")
    stages = {"ready", "started", "processed", "completed"}
    for name in ("epoch_progress", "epoch_loop.batch_progress"):
        assert model.loop[name]["current"].keys() == model.loop[name]["total"].keys() == stages
    assert "is_last_batch" in model.loop["epoch_loop.batch_progress"] and "state_dict" in model.loop


def test_accelerate_rebuilds_a_loader_where_we_look():
    accelerate, loader = pytest.importorskip("accelerate"), fastbatch.Loader(range(4), 2)
    assert accelerate.skip_first_batches(loader, 1).dataset is loader.store
    assert not accelerate_internals.skips_batches()


def test_pandas_keeps_its_columns_in_blocks_with_the_rows_last():
    import pandas as pd

    frame = pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6]})
    arrays = tables_internals.arrays_in(frame)
    assert sorted(row for array in arrays for row in array.tolist()) == [[1, 2, 3], [4, 5, 6]]
    assert list(map(id, arrays)) == list(map(id, tables_internals.arrays_in(frame)))
    assert [a.tolist() for a in tables_internals.column_arrays(frame)] == [[1, 2, 3], [4, 5, 6]]
    for dtype, values in ("Int64", [7, 8]), ("category", [0, 1]):
        held = tables_internals.storage_of(pd.array([7, 8], dtype))
        assert values in [part.tolist() for part in held if isinstance(part, np.ndarray)]


def test_a_hugging_face_dataset_keeps_its_order_apart_from_its_table():
    import datasets

    data = datasets.Dataset.from_dict({"a": [5, 6, 7]})
    assert tables_internals.indices_of(data) is None
    assert tables_internals.indices_of(data.select([2, 0])).to_pylist() == [2, 0]
    assert data.select([2, 0]).data.table["a"].to_pylist() == [5, 6, 7]


@pytest.mark.torchvision
@pytest.mark.parametrize("module", ["torchvision.transforms", "torchvision.transforms.v2"])
def test_torchvisions_policies_keep_their_operations_where_we_look(module):
    T = pytest.importorskip(module)
    for policy in T.RandAugment(), T.TrivialAugmentWide(), T.AutoAugment():
        space = torchvision_internals.operations_of(policy, 3, (8, 8))
        assert space["Equalize"] == ([], False) and space["Posterize"][0][0] == 8
        assert len(space["Rotate"][0]) == 3 and space["Rotate"][1] is True
        assert any(hasattr(policy, name) for name in torchvision_internals.POLICY_PARTS)
    assert torchvision_internals.policy_of(policy)[0] == (("Posterize", 0.4, 8), ("Rotate", 0.6, 9))
