import numpy as np
import pytest
import torch
from oracle import DEVICE, assert_same, pyg_batch

import fastbatch
from examples.data import random_graphs

ROWS = torch.arange(1.0, 31.0).view(10, 3)
TRITON = {"backend": "triton", "device": DEVICE}


def test_every_kind_of_integer_index_works(pack):
    store = pack(ROWS)
    dtypes = torch.int8, torch.uint8, torch.int16, torch.int32, torch.uint32, torch.uint64
    for indices in [
        *([1, 4, 7], (1, 4, -3), range(1, 10, 3), [np.int32(1), torch.tensor(4), 7]),
        *(np.array([7, 4, 1])[::-1], np.array([1, 4, 7], ">u2"), torch.tensor([1, 4, 7])),
        *(torch.tensor([1, 4, 7], device=store.device).to(dtype) for dtype in dtypes),
        torch.arange(10, device=store.device)[1::3],
        torch.frombuffer(
            bytearray(b"?" + np.int64([1, 4, 7]).tobytes()), dtype=torch.int64, offset=1
        ),
        torch.tensor([0, 1, 4, 7], device=DEVICE)[1:],
    ]:
        assert_same(store.collate(indices), ROWS[1::3])
    assert store.collate([]).shape == (0, 3)
    store.check()


@pytest.mark.parametrize(
    "indices",
    [
        *([1.0], [True], [0, True], [[0], [0.5]], ["a"], [None], [torch.tensor(True)], 3, "0"),
        *(torch.tensor([1.0]), torch.tensor([True]), np.array([1.0]), np.array([True]), slice(2)),
    ],
    ids=str,
)
def test_anything_but_integers_is_refused(indices):
    with pytest.raises(TypeError, match="Indices must be"):
        fastbatch.pack(ROWS).collate(indices)


def test_shapes_that_make_no_batch_are_refused():
    with pytest.raises(ValueError, match=r"pass \[index\]"):
        fastbatch.pack(ROWS).collate(torch.tensor(1))
    with pytest.raises(ValueError, match="one length"):
        fastbatch.pack(ROWS).collate([[0], [1, 2]])
    with pytest.raises(ValueError, match=r"shape \[B\], not \[1, 2\]"):
        fastbatch.pack(random_graphs(2)).collate([[0, 1]])


@pytest.mark.parametrize("index", [10, -11, 2**63 - 1, -(2**63), 2**80])
def test_host_indices_out_of_range_raise_at_once(pack, index):
    for store in (pack(ROWS), pack(random_graphs(10, nodes=2))):
        with pytest.raises(IndexError, match=f"Index {index} is out of range"):
            store.collate([0, index])
        store.collate([0])
        store.check()


def test_the_largest_unsigned_index_is_not_the_last_row():
    with pytest.raises(IndexError):
        fastbatch.pack(ROWS).collate(np.array([2**64 - 1], np.uint64))


@pytest.mark.triton
@pytest.mark.parametrize("index", [10, -11, 2**40, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("subset", [False, True])
def test_device_indices_out_of_range_give_zeros_and_raise_later(index, subset):
    store = fastbatch.pack(ROWS, **TRITON)
    store = store.subset(range(10)) if subset else store
    indices = torch.tensor([2] * 600 + [index, -1], device=DEVICE)
    batch = store.collate(indices)
    assert_same(batch, torch.cat([ROWS[[2] * 600], torch.zeros(1, 3), ROWS[-1:]]))  # waits
    with pytest.raises(IndexError, match=f"{index if abs(index) < 2**60 else 'beyond'} is out of"):
        store.collate([0])
    store.check()  # it is raised once
    store.collate(indices)
    with pytest.raises(IndexError, match="for 10 samples"):
        store.check()


def test_device_indices_of_graphs_are_checked_at_once(pack):
    store = pack(random_graphs(3, nodes=2))
    with pytest.raises(IndexError, match="Index 3"):
        store.collate(torch.tensor([3], device=store.device))


def test_sampled_indices_may_be_edited(pack):
    graphs = random_graphs(9, nodes=3)
    store = pack(graphs)
    with torch.inference_mode():
        first, second, third = fastbatch.Sampler(store, 3)
        first[0] = 8
    third.data = third.data[:2]
    for indices in (first, second, third):
        assert_same(store.collate(indices), pyg_batch(graphs, indices))
    store.check()


@pytest.mark.triton
@pytest.mark.parametrize("value", [5, 10**12])
@pytest.mark.parametrize("over_store", [False, True])
def test_an_edit_that_torch_cannot_see_is_flagged(value, over_store):
    store = fastbatch.pack(random_graphs(9, nodes=3), **TRITON)
    indices = next(iter(fastbatch.Sampler(store if over_store else 9, 3, device=DEVICE)))
    indices.data[1] = value
    store.collate(indices)
    with pytest.raises(IndexError, match=f"became {value}"):
        store.check()


def test_one_samplers_indices_serve_another_store(pack):
    graphs, others = random_graphs(7, nodes=3), random_graphs(7, nodes=5, seed=1)
    store, other = pack(graphs), pack(others)
    for indices in fastbatch.Sampler(store, 4, shuffle=True):
        assert_same(other.collate(indices), pyg_batch(others, indices))
        reverse = store.subset(range(6, -1, -1))
        assert_same(reverse.collate(indices), pyg_batch(graphs[::-1], indices))
