"""`save`, `load` and `save_shards`. test_damaged_files.py has the bad files."""

import collections
import os
import pickle
import signal
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import schemas
import torch
from oracle import assert_owned, assert_same, is_interpreted, pyg_batch, torch_batch
from torch_geometric import EdgeIndex, Index
from torch_geometric.data import Batch, Data, TemporalData

import fastbatch
from examples.data import random_graphs
from fastbatch.formats.values import DTYPES

safetensors = pytest.importorskip("safetensors.torch")
Pair = collections.namedtuple("Pair", "left right")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "store.safetensors"


def again(store, path, **options):
    store.save(path)
    return fastbatch.load(path, verify=True, **options)


@pytest.mark.parametrize("family", ["dense", "graphs", "hetero"])
def test_random_schemas_and_their_subsets_survive(target, path, family):
    for seed in range(2 if is_interpreted(target) else 3 if target["backend"] == "triton" else 60):
        data, other = getattr(schemas, family)(seed)
        samples, options = (other, {}) if family == "dense" else (data, other)
        stock = torch_batch if family == "dense" else pyg_batch
        store = fastbatch.pack(data, **options, **target)
        indices = schemas.index_lists(seed, len(samples))[1]
        loaded = again(store, path, **target)
        assert (len(loaded), loaded.backend, loaded.device) == (
            len(store),
            store.backend,
            store.device,
        )
        expected = stock(samples, indices, **options)
        assert_same(loaded.collate(indices), expected)
        assert_owned(loaded.collate(indices), store.device)
        assert_same(again(loaded.subset(indices), path).collate([0, 1]), expected)


def test_every_dtype_survives(path):
    columns = {name: schemas.noise((3, 5), dtype) for name, dtype in DTYPES.items()}
    assert {"complex128", "float8_e5m2", "uint16", "bfloat16"} < set(columns)
    assert_same(again(fastbatch.pack(columns), path).collate(range(3)), columns)


def special_graphs():
    def graph(n):
        edges = torch.stack([torch.arange(n), torch.arange(n).flip(0)])
        adjacency = torch.sparse_coo_tensor(edges, torch.ones(n), (n, n), check_invariants=True)
        return Data(
            x=torch.ones(n, 1),
            edge_index=EdgeIndex(edges, sparse_size=(n, n), sort_order="row"),
            pick=Index(torch.arange(n), dim_size=n, is_sorted=True),
            adj=adjacency,
            adj_t=adjacency.to_sparse_csr(),
        )

    return [graph(n) for n in (2, 3, 1)]


def events(n):
    return TemporalData(src=torch.arange(n), dst=torch.arange(n) + 1, t=torch.arange(n) * 2)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        special_graphs,
        lambda: [events(n) for n in (2, 3, 1)],
        lambda: [Batch.from_data_list(random_graphs(2, nodes=3, seed=i)) for i in range(3)],
        lambda: [Pair(graph, {"k": i}) for i, graph in enumerate(random_graphs(3))],
    ],
)
def test_other_kinds_of_graph_survive(path, make):
    graphs = make()
    assert_same(
        again(fastbatch.pack(graphs), path).collate([2, 0, 1]), pyg_batch(graphs, [2, 0, 1])
    )


def test_python_values_and_containers_survive(path):
    values = [
        *(None, "", "\udc80 é 漢", b"\xff", bytearray(b"a"), 1j, range(3), {1, 2}, frozenset("a")),
        *((1, [2.5, float("inf"), 2**80]), [{"a": {(1, 2): torch.ones(2)}}], [Pair(1, "b")]),
        *(np.arange(6, dtype=">i2").reshape(2, 3), np.float32(1.5), np.str_("a"), torch.Size([2])),
    ]
    graphs = [Data(num_nodes=1, value=["boxed", value]) for value in values]
    assert_same(
        again(fastbatch.pack(graphs), path).collate(range(16)), pyg_batch(graphs, range(16))
    )
    for kind in (
        collections.OrderedDict,
        collections.UserDict,
        types.MappingProxyType,
        lambda d: collections.defaultdict(list, d),
    ):
        samples = [Pair(kind({"b": i, 3: "\udc80é" * i}), b"x" * i) for i in range(3)]
        assert_same(
            again(fastbatch.pack(samples), path).collate([2, 0]), torch_batch(samples, [2, 0])
        )


def test_what_needs_pickle_is_refused_by_name(path):
    path.write_bytes(b"old")
    with pytest.raises(TypeError, match=r"source holds a \w*Path.*exclude_keys"):
        fastbatch.pack([Data(num_nodes=1, name="a", source=Path("a"))]).save(path)
    assert (path.read_bytes(), os.listdir(path.parent)) == (b"old", [path.name])


def test_a_class_is_found_by_name_and_never_imported(path, tmp_path, monkeypatch):
    source = "from torch_geometric.data import Data\nclass Rare(Data): pass\n"
    (tmp_path / "rare_graphs.py").write_text(source + "open(__file__ + '.ran', 'w').close()\n")
    monkeypatch.syspath_prepend(tmp_path)
    cls = type("Rare", (Data,), {"__module__": "rare_graphs"})
    fastbatch.pack([cls(num_nodes=2)]).save(path)
    assert isinstance(fastbatch.load(path).collate([0]), cls)
    cls.__qualname__ = "Gone"
    with pytest.raises(ValueError, match=r"store.safetensors.*rare_graphs\.Rare.*Import"):
        fastbatch.load(path)
    assert not (tmp_path / "rare_graphs.py.ran").exists()
    module = __import__("rare_graphs")
    assert module.Rare in fastbatch.load(path)._engine.recipe.objects
    del sys.modules["rare_graphs"]


def test_a_narrow_index_still_cannot_wrap(path):
    graphs = [Data(num_nodes=200, edge_index=torch.tensor([[0], [199]], dtype=torch.uint8))] * 2
    with pytest.raises(ValueError, match="shifted to 399"):
        again(fastbatch.pack(graphs), path).collate([0, 1])


def test_a_loaded_store_outlives_its_file(path):
    columns = {"x": torch.arange(3), "name": list("abc")}
    loaded = again(fastbatch.pack(columns), path)
    assert safetensors.load_file(path)["column.0"].tolist() == [0, 1, 2]
    loaded.subset([1]).save(path)
    assert len(fastbatch.load(path)) == 1
    path.unlink()
    assert b"files" not in pickle.dumps(loaded)
    for store in (loaded, pickle.loads(pickle.dumps(loaded))):
        assert_same(store.collate(range(3)), columns)


def test_an_empty_subset_survives(path):
    assert len(again(fastbatch.pack(random_graphs(2)).subset([]), path)) == 0


def test_saving_keeps_permissions_and_links(path, tmp_path):
    store, link = fastbatch.pack(torch.ones(2)), tmp_path / "link"
    store.save(path)
    (tmp_path / "usual").touch()
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o640)
    link.symlink_to(path)
    store.subset([0]).save(link)
    assert (path.stat().st_mode & 0o777, len(fastbatch.load(path))) == (0o640, 1)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        store.save(tmp_path / "nowhere" / "a")


@pytest.mark.parametrize("killed", [False, True])
def test_a_full_disk_or_a_kill_leaves_the_old_file_whole(path, killed):
    fastbatch.pack(torch.arange(3)).save(path)
    # Past the limit a write fails, as on a full disk; or, by default, the process is killed in it.
    code = f"""
import resource, signal, torch, fastbatch
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
fastbatch.pack(torch.zeros(10**6)).save({str(path)!r})
"""
    result = subprocess.run([sys.executable, "-B", "-c", code], capture_output=True, text=True)
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert f"OSError: Cannot save {path}" in result.stderr
        assert os.listdir(path.parent) == [path.name]
    assert fastbatch.load(path, verify=True).collate(range(3)).tolist() == [0, 1, 2]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("max_bytes", [9_000, 40_000, 10**6])
def test_shards_keep_the_order_and_fill_their_limit(tmp_path, max_bytes, shuffled):
    graphs = random_graphs(60, nodes=12)
    for i, graph in enumerate(graphs):
        graph.name = "n" * 20 * i
    rows = torch.randperm(60).tolist() if shuffled else range(60)
    store = fastbatch.pack(graphs)
    paths = (store.subset(rows) if shuffled else store).save_shards(
        tmp_path / "new", max_bytes=max_bytes
    )
    assert paths == sorted((tmp_path / "new").iterdir())
    sizes = [path.stat().st_size for path in paths]
    assert max(sizes) <= max_bytes
    assert sum(sizes[:-1]) >= 0.7 * max_bytes * (len(sizes) - 1)
    assert_same(list(fastbatch.ShardLoader(paths, 60)), [pyg_batch(graphs, rows)])


def test_shards_are_written_all_or_not_at_all(tmp_path):
    store = fastbatch.pack(["a", "b", "c" * 5_000])
    with pytest.raises(ValueError, match=r"sample 2 alone takes 5,\d+ bytes.*max_bytes=2,000"):
        store.save_shards(tmp_path, max_bytes=2_000)
    assert not os.listdir(tmp_path)
    first = fastbatch.pack(torch.zeros(1_000)).save_shards(tmp_path, max_bytes=2_000)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        store.save_shards(tmp_path)
    assert sorted(tmp_path.iterdir()) == first
    assert store.save_shards(tmp_path, overwrite=True) == list(tmp_path.iterdir())


def test_a_file_in_the_wrong_place_is_pointed_to_the_right_one(tmp_path):
    store = fastbatch.pack(torch.arange(4))
    torch.save(store, tmp_path / "pickled")
    with pytest.raises(ValueError, match=r"torch\.save.*torch\.load"):
        fastbatch.load(tmp_path / "pickled")
    for path in tmp_path / "saved", "saved":
        with pytest.raises(TypeError, match=r"fastbatch\.load\(path\)"):
            fastbatch.Loader(path, 2)
