"""Data, indices, stores and batches, each on the host or on either GPU."""

import copy
import io
import itertools
import pickle
import subprocess
import sys

import pytest
import torch
from gpus import LAST_GPU, assert_in_order, assert_on, graphs, save_shards, two_gpus
from oracle import assert_same, pyg_batch, tensors_of, torch_batch
from torch.utils.data import Subset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler
from torch_geometric.loader import DataLoader

import fastbatch
from examples.data import InMemory, random_rows
from fastbatch.epochs import ranks

pytestmark = pytest.mark.cuda
DEVICES = list(dict.fromkeys(["cpu", "cuda:0", LAST_GPU]))


def in_new_process(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@two_gpus
def test_a_rank_on_gpu_1_starts_no_context_on_gpu_0():
    code = """
import torch, fastbatch
torch.cuda.set_device(1)
rows = torch.arange(12)
for loader in (
    fastbatch.Loader(rows, 5, device="auto"),
    fastbatch.ShardLoader([0, 6], 5, load=lambda at: rows[at : at + 6], device="auto"),
):
    whole = torch.cat(list(loader))
    print(whole.device, whole.tolist() == rows.tolist(), torch._C._cuda_hasPrimaryContext(0))
"""
    assert in_new_process(code) == "cuda:1 True False\n" * 2


@two_gpus
def test_a_store_serves_gpu_1_while_gpu_0_is_current(tmp_path):
    rows, data = random_rows(24), graphs()
    assert_in_order(fastbatch.Loader(data, 8, device="cuda:1"), data, 8, device="cuda:1")
    assert_in_order(fastbatch.Loader(rows, 8, device=1), rows, 8, torch_batch, "cuda:1")
    shards = fastbatch.ShardLoader(save_shards(tmp_path, data, 3), 5, device=1)
    assert_in_order(shards, data, 5, device="cuda:1")
    loader = fastbatch.Loader(data, 8, device="cuda:1", pad=True)
    batch, start = next(iter(loader)), torch.tensor(3, device="cuda:1")
    indices = fastbatch.permutation(24, seed=0, start=start, count=8, device="cuda:1")
    for given in (indices, indices.flip(0).to(0)):
        assert_same(fastbatch.unpad(loader.store.collate(given, out=batch)), pyg_batch(data, given))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("make", "stock"), [(random_rows, torch_batch), (graphs, pyg_batch)])
def test_indices_may_be_on_any_device(make, stock, device):
    store = fastbatch.pack(data := make(24), device=device)
    for where in DEVICES:
        some = torch.tensor([3, -1], device=where)
        for indices in (*fastbatch.Sampler(store, 8, True, device=where), some.int(), list(some)):
            assert_on(batch := store.collate(indices), device)
            assert_same(batch, stock(data, indices))


@pytest.mark.parametrize("device", [None, *DEVICES])
def test_dense_data_may_be_on_a_gpu(device):
    x, y = (tensor.cuda() for tensor in random_rows(24).tensors)
    rows, by_columns = TensorDataset(x, y), TensorDataset(x.T.contiguous().T, y)
    for data in (rows, list(rows), Subset(rows, [3, 1, 2] * 8), rows + rows, by_columns):
        loader = fastbatch.Loader(data, 8, device=device)
        assert_in_order(loader, data, 8, torch_batch, device or "cuda:0")
    tokens = torch.arange(100, device="cuda")
    windows = tokens.unfold(0, 16, 1)
    assert_same(fastbatch.pack(windows, device=device, copy=True).collate([2, 0]), windows[[2, 0]])
    ragged = fastbatch.pack(fastbatch.Ragged([tokens[1:3], tokens[:3]]), device=device)
    assert ragged.collate([1, 0]).padded.tolist() == [[0, 1, 2], [1, 2, 0]]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_graphs_may_be_on_a_gpu(device):
    listed = [graph.cuda() for graph in graphs(named=True)]
    narrow = [graph.clone().update({"edge_index": graph.edge_index.int()}) for graph in listed]
    flat = InMemory(graphs()).cuda()
    for data in (listed, narrow, flat, flat.shuffle(), InMemory(listed)):
        assert_in_order(
            fastbatch.Loader(data, 8, device=device), data, 8, device=device or "cuda:0"
        )


@pytest.mark.parametrize("device", [None, "cuda", LAST_GPU])
def test_load_may_make_its_shards_on_a_gpu(device):
    def load(first):
        return torch.arange(first, first + 16, device="cuda")[:, None].repeat(1, 16)

    loader = fastbatch.ShardLoader(range(0, 96, 16), 6, load=load, device=device)
    assert torch.cat([batch[:, 0] for batch in loader]).tolist() == list(range(96))


def test_options_may_be_on_a_gpu():
    rows, some = torch.arange(24), torch.arange(9, device="cuda")
    weights = (rows < 9).float().cuda()

    def drawn(data=rows, **options):
        return torch.cat(list(fastbatch.Loader(data, device="cuda", **options))).tolist()

    assert set(drawn(weights=weights)) <= set(range(9))
    assert set(drawn(sampler=WeightedRandomSampler(weights, 9))) <= set(range(9))
    assert sorted(drawn(shuffle=True, generator=torch.Generator("cuda"))) == rows.tolist()
    assert sorted(drawn(sampler=SubsetRandomSampler(some))) == some.tolist()
    assert drawn(batch_sampler=some.split(4)) == drawn(Subset(rows, some)) == some.tolist()
    store = fastbatch.pack(rows, device="cuda")
    assert_same(list(store.dataloader(24, pin_memory=True)), [rows])
    assert_same(list(fastbatch.profile(fastbatch.Loader(store, 24), quiet=True)), [rows])
    budgets = [fastbatch.suggest_budget(fastbatch.pack(graphs(), device=d), 8) for d in DEVICES]
    assert budgets[0] == budgets[1]
    pixels = fastbatch.Convert(some.byte().view(3, 3), torch.float32, weights[:3], 2 * weights[:3])
    assert fastbatch.pack(pixels).collate([1]).tolist() == [[1, 1.5, 2]]


@pytest.mark.parametrize("device", ["cpu", "cuda:0"])
def test_the_default_device_may_be_a_gpu(device, tmp_path):
    data, flat, rows = graphs(named=True), InMemory(graphs()), random_rows(24)
    paths, options = save_shards(tmp_path, data, 3), {"seed": 1, "device": device}

    def everything():
        fastbatch.pack(data, device=device).subset([1, 5]).save(tmp_path / "store")
        padded = next(iter(fastbatch.Loader(data, 8, pad=True, **options)))
        with fastbatch.pyg.register():
            served = list(DataLoader(flat, 8)), list(DataLoader(data, 8))
        return [
            next(iter(fastbatch.Loader(data, 8, **options))).to_data_list(),
            fastbatch.unpad(padded).to_data_list(),
            list(fastbatch.Loader(data, 8, True, max_nodes=20, **options)),
            list(fastbatch.Loader(rows, 8, weights=[1.0] * 24, **options)),
            list(fastbatch.Loader(flat, 8, True, **options)),
            list(fastbatch.ShardLoader(paths, 5, True, **options)),
            fastbatch.load(tmp_path / "store", verify=True).collate([1]),
            fastbatch.suggest_budget(fastbatch.pack(data, device=device), 8),
            sorted(fastbatch.RandomSampler(rows)),
            served,
        ]

    wanted = everything()
    torch.set_default_device("cuda")
    try:
        made = everything()
    finally:
        torch.set_default_device(None)
    assert_same(made, wanted)


def test_a_batch_has_pygs_methods():
    data = graphs(named=True)
    ours = fastbatch.pack(data, device="cuda").collate([3, 1, 2])
    stock = pyg_batch(data, [3, 1, 2]).to("cuda")
    assert_same([ours.to_data_list(), ours[1]], [stock.to_data_list(), stock[1]])
    assert_same([ours.clone().cpu(), pickle.loads(pickle.dumps(ours))], [stock, stock])
    assert_same(ours.to(LAST_GPU)[2], stock[2])


@pytest.mark.parametrize(("first", "then"), itertools.permutations(DEVICES, 2))
def test_a_padded_batch_may_move_and_be_refilled_there(first, then):
    batch = next(iter(fastbatch.Loader(graphs(), 8, pad=True, device=first))).to(then)
    assert_on(real := fastbatch.unpad(batch), then)
    assert_same([real, real[1]], [pyg_batch(graphs(), range(8)), graphs()[1]])
    fastbatch.pack(graphs(), device=then).collate([9, 3], out=batch)
    assert_same(fastbatch.unpad(batch), pyg_batch(graphs(), [9, 3]))


@pytest.mark.parametrize(("device", "other"), itertools.permutations(DEVICES, 2))
def test_an_out_on_another_device_is_refused(device, other):
    store = fastbatch.pack(random_rows(24), device=device)
    with pytest.raises(ValueError, match=f"on {other}, but must be .* on {device}"):
        store.collate([1, 2], out=[tensor.to(other) for tensor in store.collate([1, 2])])


def test_a_store_moves_and_is_saved_and_pickled(tmp_path):
    data, file = graphs(named=True), io.BytesIO()
    store = fastbatch.pack(data, device="cuda").subset(torch.tensor([5, 3, 9], device="cuda"))
    torch.save(store, file)
    store.save(tmp_path / "store")
    (shard,) = store.save_shards(tmp_path / "shards")
    copies = [
        (copy.deepcopy(store), "cuda:0"),
        (pickle.loads(pickle.dumps(store)), "cuda:0"),
        (fastbatch.load(tmp_path / "store", "auto", verify=True), "cuda:0"),
        (fastbatch.load(shard), "cpu"),
    ]
    for device in DEVICES:
        loaded = torch.load(io.BytesIO(file.getvalue()), device, weights_only=False)
        copies += [(loaded, device), (store.to(device), device)]
    for other, device in copies:
        assert_on(batch := other.collate([0, 2]), device)
        assert_same(batch, pyg_batch(data, [5, 9]))


def test_a_padded_batch_on_the_host_can_be_pinned():
    batch = next(iter(fastbatch.Loader(graphs(), 8, pin_memory=True, pad=True)))
    assert all(tensor.is_pinned() for tensor in tensors_of(batch))


@pytest.mark.parametrize("size", [2**26 - 8, 2**27])
def test_a_store_that_does_not_fit_names_the_way_out(cudasim, size):
    """Only simulated, since on a real GPU it would starve the tests beside it."""
    torch.cuda.empty_cache()
    hog = torch.empty(torch.cuda.mem_get_info()[0] - 2**25, dtype=torch.uint8, device="cuda")
    try:
        with pytest.raises(torch.OutOfMemoryError, match="ShardLoader"):
            fastbatch.pack(torch.zeros(size // 8, 8, dtype=torch.uint8), device="cuda")
    finally:
        del hog
        torch.cuda.empty_cache()


@two_gpus
@pytest.mark.parametrize(
    "make",
    [
        lambda **options: fastbatch.Loader(graphs(), 8, **options),
        lambda **options: fastbatch.Loader(graphs(), 8, pad=True, **options),
        lambda **options: fastbatch.Loader(graphs(), 8, max_nodes=50, **options),
        lambda **options: fastbatch.Loader(graphs(), 8, backend="torch", **options),
        lambda **options: fastbatch.ShardLoader([8], 8, load=graphs, lengths=8, **options),
    ],
)
def test_under_nccl_a_rank_agrees_through_its_datas_gpu(make, monkeypatch):
    """With a stand-in for the group, since cudasim has no NCCL."""
    sent = []

    def all_gather(gathered, mine):
        sent.append(str(mine.device))
        for each in gathered:
            each.copy_(mine)

    monkeypatch.setattr(ranks, "group_size", lambda: 2)
    monkeypatch.setattr(ranks.dist, "get_rank", lambda: 1)
    monkeypatch.setattr(ranks.dist, "get_backend_config", lambda: "cuda:nccl")
    monkeypatch.setattr(ranks.dist, "all_gather", all_gather)
    list(make(device="cuda:1", distributed=True))
    assert sent == ["cuda:1"]


DATASET = """
import torch, fastbatch

class Dataset:
    def __len__(self):
        return 5

    def __getitem__(self, i):
        {}

torch.manual_seed(4)
for _ in range(2):  # before CUDA has started, and after
    try:
        print(len(fastbatch.pack(Dataset())))
    except ValueError as error:
        print("draws random numbers" in str(error))
    torch.zeros(1, device="cuda")
    torch.manual_seed(4)  # the last sample's
"""
SEEDED = "with torch.random.fork_rng(devices=[]): torch.manual_seed(i); return torch.rand(2, {})"


@pytest.mark.parametrize(
    ("read", "outcome"),
    [
        (SEEDED.format(""), "5"),
        (SEEDED.format("device='cuda'"), "5"),
        ("return torch.rand(2, device='cuda')", "True"),
    ],
    ids=["seeds itself", "seeds itself on the GPU", "draws on the GPU"],
)
def test_whether_a_dataset_is_random_does_not_depend_on_cudas_start(read, outcome):
    assert in_new_process(DATASET.format(read)).split() == [outcome] * 2


@pytest.mark.parametrize("seed", [0, 4])
def test_packing_fake_images_leaves_the_gpus_generator_alone(seed):
    vision = pytest.importorskip("torchvision")
    dataset = vision.datasets.FakeData(5, (3, 8, 8), transform=vision.transforms.PILToTensor())
    wanted = torch_batch(dataset, range(5))
    torch.manual_seed(seed)
    torch.rand(1, device="cuda")
    state = torch.cuda.get_rng_state()
    assert_same(fastbatch.pack(dataset).collate(range(5)), wanted)
    assert torch.equal(torch.cuda.get_rng_state(), state)
