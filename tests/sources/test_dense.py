import collections
import types

import numpy as np
import pytest
import torch
from oracle import assert_owned, assert_same, torch_batch
from schemas import DTYPES, noise
from torch.utils.data import Subset, TensorDataset

import fastbatch

Pair = collections.namedtuple("Pair", "x y")
INDICES = [3, -1, 3, 0]
RARE = [torch.uint16, torch.uint32, torch.uint64, torch.float8_e4m3fn, torch.float8_e5m2]


def test_every_dtype_keeps_its_bits(pack):
    dataset = TensorDataset(*[noise((9, 3), dtype) for dtype in DTYPES + RARE])
    assert_same(pack(dataset).collate(INDICES), torch_batch(dataset, INDICES))


def test_rows_of_every_small_width_are_copied_whole():
    for width in [*range(300), 1_023, 1_024]:
        rows = noise((7, width), torch.uint8)
        assert_same(fastbatch.pack(rows).collate(INDICES), rows[INDICES])


def test_unaligned_views_and_rows_longer_than_a_tile(pack):
    flat = noise((20_000,), torch.float32).to(pack.keywords["device"])
    columns = flat[1:29].view(7, 4), flat[2:23].view(7, 3), flat[: 7 * 2052].view(7, 2052)
    assert_same(pack(columns).collate(INDICES), [column[INDICES] for column in columns])


def test_containers_come_back_as_default_collate_gives_them(pack):
    x, y = torch.randn(6, 2), torch.arange(6)
    names = list("abcdef")
    columns = {"pair": Pair(x, y), "more": (collections.OrderedDict(z=y), names), "name": names}
    samples = [
        {"pair": Pair(x[i], y[i]), "more": (collections.OrderedDict(z=y[i]), name), "name": name}
        for i, name in enumerate(names)
    ]
    for data in (columns, samples):
        assert_same(pack(data).collate(INDICES), torch_batch(samples, INDICES))


@pytest.mark.parametrize("kind", [collections.UserDict, types.MappingProxyType])
def test_other_mappings_keep_their_class_and_share_nothing(kind):
    columns = kind({"x": torch.arange(5)})
    store = fastbatch.pack(columns)
    first, second = store.collate([1]), store.collate([2])
    assert type(first) is kind
    assert (first["x"].item(), second["x"].item(), len(columns["x"])) == (1, 2, 5)


def test_a_list_is_samples():
    samples = [
        (np.full(2, i, np.int16), i / 3, i, i > 1, np.float32(i), [i, b"x"]) for i in range(5)
    ]
    assert_same(fastbatch.pack(samples).collate(INDICES), torch_batch(samples, INDICES))
    assert_same(fastbatch.pack(range(5, 10)).collate(INDICES), torch_batch(range(5, 10), INDICES))


def test_a_batch_has_the_key_order_of_its_first_sample():
    samples = [{"a": 1, "b": 2}, {"b": 3, "a": 4}]
    for indices in ([0, 1], [1, 0]):
        assert_same(fastbatch.pack(samples).collate(indices), torch_batch(samples, indices))


@pytest.mark.filterwarnings("error")
def test_odd_numpy_arrays_just_work():
    array = np.arange(24.0).reshape(6, 4)
    frozen = array.copy()
    frozen.flags.writeable = False
    records = np.zeros(6, [("tag", "u1"), ("value", "f8")])
    records["value"] = array[:, 0]
    for odd in (array, array[::-1], array.T, array.astype(">f8"), frozen, records["value"]):
        expected = torch.tensor(odd[INDICES].tolist(), dtype=torch.float64)
        assert_same(fastbatch.pack(odd).collate(INDICES), expected)
    words = np.array(list("abcdef"))
    assert_same(fastbatch.pack(words).collate(INDICES), torch_batch(words, INDICES))


def test_lazy_conjugates_and_negations_are_resolved():
    z = torch.randn(5, 2, dtype=torch.complex64)
    for view in (z.conj(), z.conj().imag, z[:, 0].conj().imag):
        assert torch.equal(fastbatch.pack((z, view)).collate(INDICES)[1], view[INDICES])


def test_subsets_nest(pack):
    base = TensorDataset(torch.randn(10, 3), torch.arange(10))
    subset = Subset(Subset(base, [9, 1, -2, 4, 4, 0]), torch.tensor([5, 0, 2, 3]))
    for copy in (False, True):
        store = pack(subset, copy=copy)
        assert len(store) == 4
        assert_same(store.collate(INDICES), torch_batch(subset, INDICES))
    mixed = pack((subset, torch.arange(4))).collate(INDICES)
    assert_same(mixed, [torch_batch(subset, INDICES), torch.arange(4)[INDICES]])


def test_dense_data_in_place_are_shared_unless_copied(pack):
    table = torch.zeros(6, 5, device=pack.keywords["device"])
    dataset = Subset(TensorDataset(table[:, :-1], table[:, -1]), [4, 2])
    shared, snapshot = pack(dataset), pack(dataset, copy=True)
    table += 1
    assert all(column.eq(1).all() for column in shared.collate([0]))
    assert all(column.eq(0).all() for column in snapshot.collate([0]))


def test_indices_of_any_shape_give_that_shape(pack):
    x, y = torch.randn(9, 3), torch.arange(9)
    store, grid = pack((x, y)), torch.randint(-9, 9, (4, 2, 3))
    for indices in (grid.to(store.device), grid.tolist(), grid.numpy(), grid[:0], grid[:, :, 0]):
        batch = store.collate(indices)
        assert_same(batch, [x[torch.as_tensor(indices).cpu()], y[torch.as_tensor(indices).cpu()]])
        assert_owned(batch, store.device)


def test_editing_a_batch_changes_nothing_else(pack):
    x = torch.randn(5, 3)
    store, weight = pack((x, x), copy=True), torch.ones(3, requires_grad=True)
    first, second = store.collate([0, 1])
    loss = (first * weight.to(store.device)).sum()
    second.zero_()
    store.collate([0, 1])[0].zero_()
    loss.backward()
    assert_same(store.collate([0, 1]), [x[:2], x[:2]])
    assert_same(first, x[:2])


def test_a_store_follows_its_data_into_shared_memory():
    x = torch.randn(1000, 300)
    store = fastbatch.pack(x)
    x.share_memory_()  # frees the memory that was packed
    assert_same(store.collate(INDICES), x[INDICES])


def test_more_columns_than_fit_one_launch(pack, monkeypatch):
    if pack.keywords["backend"] == "triton":
        monkeypatch.setattr("fastbatch.kernels.gpu.collator.MAX_COLUMNS", 2)
    dataset = TensorDataset(*[torch.randn(5, 2) for _ in range(5)])
    assert_same(pack(dataset).collate(INDICES), torch_batch(dataset, INDICES))


def test_resident_means_nothing_on_the_cpu_and_is_checked():
    rows = torch.randn(4, 2)
    assert_same(fastbatch.pack(rows, device="cpu", resident="host").collate([1]), rows[1:2])
    with pytest.raises(ValueError, match='resident must be "host" or "device"'):
        fastbatch.pack(rows, resident="cpu")
    with pytest.raises(ValueError, match=r"use fastbatch\.Loader"):
        fastbatch.ShardLoader([4], 2, load=range, resident="host")
