"""Token windows: rows that overlap are stored once, wherever they go."""

import copy

import numpy as np
import pytest
import torch
from oracle import assert_owned, assert_same, torch_batch
from torch.utils.data import Subset, TensorDataset

import fastbatch
from fastbatch.kernels import cuda

TOKENS = torch.randint(50_000, (1_001,), generator=torch.Generator().manual_seed(0))


def windows(tokens, size=16, stride=1):
    return tokens[:-1].unfold(0, size, stride), tokens[1:].unfold(0, size, stride)


@pytest.mark.parametrize("snapshot", [False, True])
@pytest.mark.parametrize("stride", [1, 8, 16])
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint16])
def test_tokens_are_stored_once(pack, dtype, stride, snapshot):
    tokens = TOKENS.to(dtype, copy=True)
    store = pack(windows(tokens, stride=stride), copy=snapshot)
    expected = torch_batch(TensorDataset(*windows(tokens, stride=stride)), [0, -1, 5])
    if snapshot:
        tokens.zero_()
    for each in (store, copy.deepcopy(store), pack(store, copy=True)):
        assert each.nbytes <= tokens.nbytes
        assert_same(each.collate([0, -1, 5]), expected)
    assert_owned(store.collate([1, 2]), store.device)


def test_a_random_split_of_windows_is_not_copied_window_by_window(pack):
    split = Subset(TensorDataset(*windows(TOKENS)), torch.randperm(985)[:900].tolist())
    store = pack(split, copy=True)
    assert store.nbytes == TOKENS.nbytes
    assert_same(store.collate([0, 899]), torch_batch(split, [0, 899]))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_memmap_of_uint16_is_shared(pack, tmp_path):
    TOKENS.numpy().astype(np.uint16).tofile(tmp_path / "tokens.bin")
    tokens = np.memmap(tmp_path / "tokens.bin", np.uint16, "r")
    view = np.lib.stride_tricks.sliding_window_view
    columns = view(tokens[:-1], 16)[::4], view(tokens[1:], 16)[::4]
    expected = [column[[3, -1]].to(torch.uint16) for column in windows(TOKENS, stride=4)]
    for store in (pack(columns), pack(columns, copy=True)):
        assert store.nbytes == tokens.nbytes
        assert_same(store.collate([3, -1]), expected)
    assert fastbatch.pack(columns)._engine.table.columns[0].data.data_ptr() == tokens.ctypes.data


@pytest.mark.parametrize("rows", [range(985), range(100, 300), [*range(984, 0, -2)], [7, 900]])
def test_files_hold_the_tokens_once(pack, target, tmp_path, rows):
    pytest.importorskip("safetensors")
    whole = pack(windows(TOKENS))
    whole.subset(rows).save(tmp_path / "all")
    assert (tmp_path / "all").stat().st_size < 1_000 + min(
        TOKENS.nbytes + 8 * len(rows), 256 * len(rows)
    )
    loaded = fastbatch.load(tmp_path / "all", **target)
    assert loaded.nbytes <= TOKENS.nbytes
    assert_same(
        loaded.collate(range(len(rows))), torch_batch(TensorDataset(*windows(TOKENS)), rows)
    )


def test_shards_of_windows_hold_the_tokens_about_once(tmp_path):
    pytest.importorskip("safetensors")
    paths = fastbatch.pack(windows(TOKENS)).save_shards(tmp_path, max_bytes=4_000)
    assert len(paths) == 3
    assert_same(
        list(fastbatch.ShardLoader(paths, 985)), [[w.contiguous() for w in windows(TOKENS)]]
    )


@pytest.mark.parametrize("count", [0, 1, 4, 9, 1_001])
def test_an_upload_in_pieces_is_a_copy(target, count):
    out = torch.zeros(count, dtype=torch.int64, device=target["device"])
    cuda.upload(out, TOKENS[:count], piece_bytes=32)
    assert torch.equal(out.cpu(), TOKENS[:count])
