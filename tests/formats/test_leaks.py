"""What is saved or pickled holds nothing else, and nobody new can read it."""

import collections
import copy
import io
import itertools
import os
import pickle
import random
import signal
import struct
import sys

import pytest
import torch
from oracle import assert_same
from torch.utils.data import Subset, TensorDataset
from torch_geometric.data import Data

import fastbatch
from fastbatch import pack

pytest.importorskip("safetensors")
SECRET = 0x6D756D2D6D756D21
MARK = SECRET.to_bytes(8, "little")
KEPT = [0, 1, 2, 2, 38, 39]


def column(size=40):
    values = torch.arange(size)
    values[size // 2] = SECRET
    return values


def names():
    return [MARK.decode() if value == SECRET else str(value) for value in column().tolist()]


def windows():
    """With a label, and with inputs and targets in one run."""
    tokens = column(201)
    inputs, targets = tokens[:-1].unfold(0, 16, 1), tokens[1:].unfold(0, 16, 1)
    return pack((inputs, targets, column(185))).subset([*range(84), *range(101, 185)])


def graphs():
    edges = torch.tensor([[0], [1]], dtype=torch.int32)
    pairs = zip(column(), names(), strict=True)
    return pack([Data(x=v.repeat(2, 1), edge_index=edges, name=n) for v, n in pairs])


def columns_with_other_names():
    x, first, second = torch.arange(2), ["a", MARK.decode()], [MARK.decode(), "b"]
    return pack((pack((x, first)).subset([0]), pack((x, second)).subset([1])))


def overlapping_columns():
    x = torch.arange(200).view(20, 10).index_fill(1, torch.tensor([9]), SECRET)
    return pack((x[:, :8], x[:, 1:9]))


STORES = {
    "rows": lambda: pack(column()).subset(KEPT),
    "a run": lambda: pack(column())[:5],
    "none": lambda: pack((column(), names())).subset([]),
    "a slice": lambda: pack(column()[:5]),
    "every other row": lambda: pack(column()[1::2]),
    "overlapping columns": overlapping_columns,
    "a Subset": lambda: pack(Subset(TensorDataset(column()), KEPT)),
    "strings": lambda: pack({"name": names()}).subset(KEPT),
    "sequences": lambda: pack(fastbatch.Ragged(column().repeat(3, 1).T.unbind())).subset(KEPT),
    "graphs": lambda: graphs().subset(KEPT),
    "windows": windows,
    "windows as a column": lambda: pack((windows(), torch.arange(168))),
    "columns": lambda: pack(((both := graphs()).subset(KEPT), both.subset(KEPT[::-1]))),
    "a subset of columns": lambda: pack((graphs()[1:], column()[1:])).subset([0, 1, 38]),
    "columns with other names": columns_with_other_names,
}


@pytest.mark.parametrize("kind", STORES)
def test_nothing_is_left_of_the_samples_left_out(tmp_path, kind):
    store = STORES[kind]()
    store.save(tmp_path / "saved")
    shards = store.save_shards(tmp_path, 10**5)
    torch.save(store, saved := io.BytesIO())
    pickles = [*map(pickle.dumps, (store, fastbatch.Loader(store, 2), fastbatch.Sampler(store, 2)))]
    for data in saved.getvalue(), *pickles, *(path.read_bytes() for path in tmp_path.iterdir()):
        assert MARK not in data
    copies = copy.deepcopy(store), pickle.loads(pickles[0]), fastbatch.load(tmp_path / "saved")
    for other in *copies, fastbatch.load(*shards), pack(store, copy=True):
        assert_same(other.collate(range(len(store))), store.collate(range(len(store))))


def test_a_chain_map_keeps_nothing_of_the_first_sample():
    samples = [collections.ChainMap({"a": 1}, {"b": value}) for value in (SECRET, 2, 3)]
    store = pack(samples).subset([1, 2])
    assert MARK not in pickle.dumps(store)
    assert_same(dict(store.collate([1])), {"b": torch.tensor([3]), "a": torch.tensor([1])})


@pytest.mark.parametrize("seed", range(12))
def test_saved_windows_hold_exactly_the_tokens_of_their_own(tmp_path, seed):
    rng, tokens = random.Random(seed), SECRET - torch.arange(300)
    inputs = tokens[rng.randrange(9) :].unfold(0, rng.randrange(1, 30), rng.randrange(1, 5))[:60]
    targets = tokens[rng.randrange(9) :].unfold(0, rng.randrange(1, 9), rng.randrange(1, 5))[:60]
    rows = [rng.choice([i, i // 10]) for i in range(60) if i // 15 != seed % 4]
    (store := pack((inputs, targets)).subset(rows)).save(tmp_path / "saved")
    own = {*inputs[rows].flatten().tolist(), *targets[rows].flatten().tolist()}
    for data in (tmp_path / "saved").read_bytes(), pickle.dumps(store):
        assert {token for token in tokens.tolist() if token.to_bytes(8, "little") in data} == own
    for other in fastbatch.load(tmp_path / "saved"), pickle.loads(pickle.dumps(store)):
        assert_same(other.collate(range(len(rows))), [inputs[rows], targets[rows]])


def test_a_copy_of_a_subset_has_only_its_samples():
    subset = pack(torch.rand(1_000, 4)).subset([5, 900, 5])
    assert pack(subset, copy=True).nbytes == 2 * 16
    assert copy.copy(subset).nbytes == subset.nbytes


@pytest.mark.parametrize(
    "columns",
    [
        lambda x: x.T.unbind(),
        lambda x: x.unfold(1, 3, 1).unbind(1),
        lambda x: (x,) * x.shape[1],
        lambda x: [store.subset(torch.randperm(400)) for store in [pack(x)] * 8],
    ],
    ids=["side by side", "overlapping", "the same", "subsets"],
)
def test_a_pickle_holds_a_shared_tensor_once(columns):
    x = torch.randn(500, 64, dtype=torch.float64)
    store = pack(tuple(columns(x)))
    pickled = pickle.dumps(store)
    assert len(pickled) < 1.2 * x.nbytes
    assert_same(pickle.loads(pickled).collate([3, 1]), store.collate([3, 1]))


def access(path):
    return (status := path.stat()).st_mode, status.st_uid, status.st_gid


def test_overwritten_files_keep_their_permissions(tmp_path):
    store = pack(torch.arange(600))
    store.save(single := tmp_path / "single")
    old = store.save_shards(tmp_path, 3_200)
    for path in single, *old:
        path.chmod(0o640)
        if os.geteuid() == 0:
            os.chown(path, 1234, 5678)
    old[-1].chmod(0o600)
    expected = access(single), access(old[-1])
    store.save(single)
    new = store.save_shards(tmp_path, 2_000, overwrite=True)
    assert len(new) > len(old) > 1
    assert (access(single), *set(map(access, new))) == expected


def test_a_group_that_cannot_be_kept_gets_no_rights(tmp_path, monkeypatch):
    pack(torch.ones(1)).save(path := tmp_path / "saved")
    try:
        os.chown(path, -1, 5678)
    except PermissionError:
        pytest.skip("needs a second group")
    path.chmod(0o640)
    monkeypatch.delattr(os, "chown")
    pack(torch.ones(1)).save(path)
    assert path.stat().st_mode & 0o777 == 0o600


def test_an_access_list_is_kept(tmp_path):
    pack(torch.ones(1)).save(path := tmp_path / "saved")
    # The owner, one more user, the group (which has no rights), the mask, and the others.
    entries = (1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)
    acl = struct.pack("<I" + "HHi" * 5, 2, *itertools.chain(*entries))
    try:
        os.setxattr(path, "system.posix_acl_access", acl)
    except (OSError, AttributeError):
        pytest.skip("needs access lists")
    pack(torch.ones(1)).save(path)
    assert os.getxattr(path, "system.posix_acl_access") == acl


@pytest.mark.parametrize("shards", [False, True])
def test_ctrl_c_at_any_step_leaves_no_temporary_file(tmp_path, shards):
    store, steps = pack(torch.arange(10)), ("mkdir", "open", "fsync", "replace", "unlink", "rmdir")
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    for at in itertools.count():
        (folder := tmp_path / str(at)).mkdir()
        left = itertools.count(at, -1)

        def press(frame, event, function, left=left):
            if event == "c_return" and function.__name__ in steps and not next(left):
                signal.raise_signal(signal.SIGINT)

        try:
            sys.setprofile(press)
            (store.save_shards if shards else store.save)(folder / "saved")
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    assert at > 5 and next(left) >= -1  # no Ctrl-C was lost
    assert not list(tmp_path.rglob(".*"))
