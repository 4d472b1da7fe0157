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


class Sliding(torch.utils.data.Dataset):
    """`make` turns the rows from a start on into a sample."""

    def __init__(self, make, starts):
        self.make, self.starts, self.reads = make, starts, 0

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        self.reads += 1
        return self.make(self.starts[index])


CORPUS = torch.randint(1000, (6000,), generator=torch.Generator().manual_seed(0))
SERIES = CORPUS.float().view(-1, 2)


def _next_tokens(at):
    return CORPUS[at : at + 128], CORPUS[at + 1 : at + 129]


SLIDING = {
    "views": lambda: Sliding(_next_tokens, range(3000)),
    "copies": lambda: Sliding(
        lambda at: {"ids": CORPUS.numpy()[at : at + 128].astype("i4")}, range(3000)
    ),
    "a list": lambda: list(Sliding(_next_tokens, range(3000))),
    "a constant": lambda: Sliding(
        lambda at: (CORPUS[at : at + 128], torch.arange(300)), range(3000)
    ),
    "a stride": lambda: Sliding(_next_tokens, range(0, 5000, 4)),
    "a target": lambda: Sliding(
        lambda at: (SERIES[at : at + 99], float(SERIES[at + 99, 0]), at), range(2500)
    ),
    "documents": lambda: Sliding(_next_tokens, [*range(900), *range(3000, 4000), *range(5, 800)]),
    "a split": lambda: torch.utils.data.random_split(
        Sliding(_next_tokens, range(3000)), [0.8, 0.2]
    )[0],
    "several": lambda: torch.utils.data.ConcatDataset(
        [Sliding(_next_tokens, range(at, at + 900)) for at in (0, 3000, 100)]
    ),
    "repeats": lambda: torch.utils.data.Subset(
        Sliding(_next_tokens, range(900)), [*range(900)] * 2
    ),
}


@pytest.mark.parametrize("kind", SLIDING)
def test_a_dataset_of_windows_is_stored_once(kind, tmp_path):
    data = SLIDING[kind]()
    store, expected = fastbatch.pack(data), torch.utils.data.default_collate(list(data))
    assert_same(store.collate(range(len(data))), expected)
    assert store.nbytes < 2.2 * CORPUS.nbytes
    store.save(tmp_path / "file")
    assert (tmp_path / "file").stat().st_size < 2.6 * CORPUS.nbytes
    assert_same(fastbatch.load(tmp_path / "file").collate(range(len(data))), expected)


def test_windows_are_read_once_and_serve_every_backend(pack):
    data = SLIDING["documents"]()
    store, rows = pack((data, range(len(data)))), [899, 900, 0, len(data) - 1]
    assert data.reads == len(data)
    assert_same(store.collate(rows)[0], torch.utils.data.default_collate([data[i] for i in rows]))


@pytest.mark.parametrize("odd", [1, 64, 1500, 2999])
def test_a_window_that_differs_in_one_value_keeps_it(odd):
    def make(at):
        return CORPUS[at : at + 128].index_fill(
            0, torch.tensor([5] if at == odd else [], dtype=torch.long), -1
        )

    data = Sliding(make, range(3000))
    assert_same(fastbatch.pack(data).collate(range(3000)), torch.stack(list(data)))


def test_samples_that_stop_overlapping_or_change_their_shape_are_packed_as_any_others():
    data = Sliding(_next_tokens, [*range(64), *torch.randint(5000, (2000,)).tolist()])
    assert_same(
        fastbatch.pack(data).collate(range(len(data))), torch.utils.data.default_collate(list(data))
    )
    with pytest.raises(ValueError, match=r"shape \[127\] in sample 2873"):
        fastbatch.pack(Sliding(lambda at: CORPUS[at : at + 128], range(3000, 5900)))


def test_windows_that_cannot_be_shared_get_advice_before_they_are_read(monkeypatch):
    data = Sliding(lambda at: SERIES[at : at + 99].T, range(2500))
    monkeypatch.setattr("fastbatch.base.memory.could_hold", lambda device, needed: False)
    with pytest.raises(torch.OutOfMemoryError, match=r"1,980,000 bytes.*unfold"):
        fastbatch.pack(data)
    assert data.reads <= 64
    view = SERIES.unfold(0, 99, 1).transpose(1, 2)[:2500]
    loader = fastbatch.Loader(view, 2500, batch_transform=lambda x: x.transpose(1, 2))
    assert_same(list(loader), [torch.stack(list(data))])
    assert loader.store.nbytes <= SERIES.nbytes


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda at: (CORPUS[at : at + 128], "name"), {}),
        (lambda at: (CORPUS[at : at + 128], torch.full((300,), at)), {}),
        (lambda at: {"ids": CORPUS[at : at + 128]}, {"pad_values": {"ids": 0}}),
        (lambda at: (CORPUS[at : at + 128], torch.arange(300) * (at < 999)), {}),
    ],
    ids=["strings", "a wide column", "padding", "a constant that changes"],
)
def test_windows_that_are_copied_say_so(make, options, monkeypatch):
    monkeypatch.setattr("fastbatch.sources.map_style._WORTH_A_WORD", 2**21)
    data = Sliding(make, range(3000))
    with pytest.warns(UserWarning, match="overlap.*3,072,000 bytes.*unfold"):
        store = fastbatch.pack(data, **options)
    assert_same(store.collate(range(3000)), torch.utils.data.default_collate(list(data)))


def test_windows_can_be_converted():
    rows = list(Sliding(lambda at: CORPUS[at : at + 128], range(3000)))
    store = fastbatch.pack(fastbatch.Convert(rows, torch.float32, 1, 2))
    assert_same(store.collate([7]), (rows[7][None].float() - 1) / 2)
    assert store.nbytes < CORPUS.nbytes
