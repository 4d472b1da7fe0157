"""Whatever happens to a file under a store, a batch is right or there is an error."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from oracle import assert_same

import fastbatch
from fastbatch.base import memory
from fastbatch.kernels import mapped

pytest.importorskip("safetensors")
DATA = {"x": torch.arange(600_000).view(4, -1), "name": list("abcd")}  # too large to read at once
USES = {
    "collate": lambda store, path: store.collate(range(4)),
    "Loader": lambda store, path: next(iter(fastbatch.Loader(store, 4))),
    "torch": lambda store, path: fastbatch.pack(store, backend="torch").collate(range(4)),
    "column": lambda store, path: fastbatch.pack((store,)).collate(range(4))[0],
    "copy": lambda store, path: fastbatch.pack(store, copy=True).collate(range(4)),
    "deepcopy": lambda store, path: copy.deepcopy(store).collate(range(4)),
    "pickle": lambda store, path: pickle.loads(pickle.dumps(store)).collate(range(4)),
    "save": lambda store, path: store.save(path) or fastbatch.load(path).collate(range(4)),
}


@pytest.fixture
def path(tmp_path):
    fastbatch.pack(DATA).save(tmp_path / "store")
    return tmp_path / "store"


@pytest.fixture(params=[2**40, 2**20], ids=["fits", "too large"])
def fits(request, monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda device: request.param)
    return request.param > 2**20


def flip(path, at):
    """In place."""
    with path.open("r+b") as file:
        file.seek(at, os.SEEK_END)
        byte = file.read(1)[0]
        file.seek(at, os.SEEK_END)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # a clock may not have ticked yet


@pytest.mark.parametrize("at", [-1_000, -1], ids=["tensor", "text"])
def test_load_reads_no_data_and_no_use_gets_damaged_ones(path, fits, at):
    flip(path, at)
    with pytest.raises(ValueError, match="checksum"):
        fastbatch.load(path, verify=True)
    store = fastbatch.load(path)
    assert (len(store), store.device.type, "4 samples" in repr(store)) == (4, "cpu", True)
    for use in USES.values():
        with pytest.raises(ValueError, match=r"store: .*checksum"):
            use(store, path.with_name("other"))
    flip(path, at)
    for use in USES.values():
        assert_same(use(store, path.with_name("other")), DATA)


@pytest.mark.parametrize("change", [lambda p: flip(p, -1_000), lambda p: os.truncate(p, 4_096)])
def test_a_file_that_changes_under_a_store_changes_no_batch(path, fits, change):
    store, unread = fastbatch.load(path), fastbatch.load(path)
    batches = iter(fastbatch.Loader(store, 2))
    next(batches)
    change(path)
    with pytest.raises(ValueError, match="after it was opened"):
        unread.collate([0])
    if fits:
        assert_same(next(batches), {key: value[2:] for key, value in DATA.items()})
        return
    for use in lambda *_: next(batches), *USES.values():
        with pytest.raises(ValueError, match="after it was opened"):
            use(store, path.with_name("other"))


def test_a_file_may_be_replaced_before_it_is_read(path, fits):
    store = fastbatch.load(path)
    fastbatch.pack(torch.ones(1)).save(path)
    assert_same(store.collate(range(4)), DATA)


def test_compiled_code_may_be_the_first_to_use_a_store(path):
    fastbatch.pack(DATA["x"]).save(path)
    collate = torch.compile(fastbatch.load(path).collate, backend="eager", fullgraph=True)
    assert_same(collate(torch.arange(4)), DATA["x"])


def test_a_budget_reads_no_data_before_the_epoch(path):
    fastbatch.pack(fastbatch.Ragged(DATA["x"].unbind()), compact=False).save(path)
    flip(path, -1_000)
    loader = fastbatch.ShardLoader([path], 2, pad=True)
    assert len(loader) == 2
    with pytest.raises(ValueError, match="checksum"):
        list(loader)


def test_shards_that_are_saved_anew_in_mid_epoch_are_refused(tmp_path):
    store = fastbatch.pack(torch.arange(600))
    loader = fastbatch.ShardLoader(store.save_shards(tmp_path, 2_400), 10, prefetch=0)
    next(batches := iter(loader))
    store.subset(range(599, -1, -1)).save_shards(tmp_path, 2_400, overwrite=True)
    with pytest.raises(RuntimeError, match="changed since this epoch began"):
        list(batches)
    assert torch.cat(list(loader)).tolist() == list(range(599, -1, -1))


CRASHES = """
import mmap, os, pickle, resource, re, numpy, torch, fastbatch
from fastbatch.kernels import mapped
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

def opened():
    numpy.arange(100_000).tofile("tokens")
    return numpy.memmap("tokens", numpy.int64, "r+")

def raises(use, store, message):
    try:
        use(store)
    except RuntimeError as error:
        return re.search(message, str(error))

def refused(store, message):
    for use in lambda s: s.collate([-1]), lambda s: s.save("saved"), pickle.dumps:
        assert raises(use, store, f"tokens was {message}.*copy=True")

windows = lambda t: numpy.lib.stride_tricks.sliding_window_view(t, 4)
buffer = lambda t: torch.frombuffer(t._mmap, dtype=torch.int64)
for view in numpy.asarray, windows, torch.from_numpy, buffer:
    for backend in "cpu", "torch":
        tokens = opened()
        store = fastbatch.pack(view(tokens), backend=backend)
        own = fastbatch.pack(view(tokens), copy=True)
        tokens._mmap.madvise(mmap.MADV_RANDOM, 0, mmap.PAGESIZE)  # which splits the mapping
        assert store.collate([7]).flatten()[0] == 7
        tokens._mmap.close()
        other = mmap.mmap(-1, 800_000)  # may get the same address
        refused(store, "closed")
        assert own.collate([7]).flatten()[0] == 7

for make in opened, lambda: torch.from_file(opened().filename, size=100_000, dtype=torch.int64):
    store = fastbatch.pack(make())
    os.truncate("tokens", 799_992)
    refused(store, "cut short")

mapped._Mapping.check = lambda self: True  # as if it were cut just after the check
store = fastbatch.pack(torch.from_numpy(opened()))
os.truncate("tokens", 8)
for _ in range(2):
    assert raises(lambda s: s.collate([-1]), store, "cut short.*while a batch was read")
print("done", flush=True)
tokens = opened()
os.truncate("tokens", 8)
tokens[-1]
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's list of mappings")
def test_a_mapping_that_is_closed_or_cut_short_gives_an_error_and_no_signal(tmp_path):
    done = subprocess.run([sys.executable, "-c", CRASHES], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"done\n", done.stderr.decode()
    assert done.returncode == -7  # the user's own read ends as it always has


def test_a_closed_memmap_is_noticed_on_other_systems(tmp_path, monkeypatch):
    tokens = np.memmap(tmp_path / "tokens", np.int64, "w+", shape=9)
    monkeypatch.setattr(mapped, "_regions", list)
    store = fastbatch.pack(tokens[2:])
    assert store.collate([0]).tolist() == [0]
    tokens._mmap.close()
    with pytest.raises(RuntimeError, match="closed"):
        store.collate([0])
