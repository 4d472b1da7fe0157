"""`Ragged` and `Convert`."""

import pickle

import numpy as np
import pytest
import schemas
import torch
from oracle import assert_owned, assert_same, is_interpreted
from torch.nn.utils.rnn import pad_sequence

import fastbatch
from fastbatch import Convert, Ragged

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32]


def stock(rows, indices, flat):
    chosen = [rows[i] for i in indices]
    lengths = torch.tensor([len(row) for row in chosen])
    if flat:
        return [torch.cat(chosen), torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32)]
    return [pad_sequence(chosen, batch_first=True), lengths]


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((), torch.int64), ((3,), torch.uint8), ((2, 4), torch.float32), ((0,), torch.int16)],
)
def test_sequences_are_those_of_pad_sequence_or_cat(pack, flat, shape, dtype):
    rows = [schemas.noise((length, *shape), dtype) for length in (3, 0, 700, 1, 0)]
    store = pack(Ragged(rows, flat=flat))
    for indices in ([0, 3, 1, 0], [2, -2, 2], [1, 4]):
        batch = store.collate(indices)
        assert_same(list(batch), stock(rows, indices, flat))
        assert_owned(batch, store.device)
    assert len(store.collate([])[0]) == 0
    batches = list(fastbatch.Loader(store, 3))
    assert_same(list(batches[1]), stock(rows, [3, 4], flat))


@pytest.mark.parametrize("flat", [False, True])
def test_sequences_are_a_column_like_any_other(pack, target, tmp_path, flat):
    rows = [[1, 2], [], np.array([3, 4, 5]), torch.tensor([6])]
    tensors = [torch.as_tensor(row, dtype=torch.float32) for row in rows]

    def data(part=slice(None)):
        return {
            "tokens": Convert(Ragged(rows[part], flat), torch.float32),
            "y": torch.arange(4)[part],
        }

    store = pack(data())
    stores = [store, pickle.loads(pickle.dumps(store))]
    if pytest.importorskip("safetensors"):
        store.save(tmp_path / "file")
        stores.append(fastbatch.load(tmp_path / "file", verify=True, **target))
    expected = store.collate(range(4))
    assert_same(list(expected["tokens"]), stock(tensors, range(4), flat))
    for each in stores:
        assert_same(each.subset([3, 2, 1, 0]).collate([3, 2, 1, 0]), expected)
    assert_same(
        list(fastbatch.ShardLoader([slice(2), slice(2, 4)], 4, load=data, **target)), [expected]
    )
    first, last = fastbatch.Loader(store, 3, pad=True)
    assert (
        last.data["tokens"][0].shape == first.data["tokens"][0].shape == ((6,) if flat else (3, 3))
    )
    assert_same(fastbatch.unpad(last), store.collate([3]))
    store.collate(torch.tensor([1, 0], device=store.device), out=first)
    assert_same(fastbatch.unpad(first), store.collate([1, 0]))


def test_an_out_too_short_for_the_longest_sequence_is_refused(pack):
    store = pack(Ragged([[1], [1, 2, 3]]))
    out = next(iter(fastbatch.Loader(store.subset([0]), 2, pad=True)))
    with pytest.raises(ValueError, match="padded to 1 rows, but needs 3"):
        store.collate([1], out=out)


def assert_equal_but_for_nans(ours, theirs):
    assert torch.equal(ours.isnan().cpu(), theirs.isnan())
    assert_same(ours.cpu().masked_fill(theirs.isnan(), 0), theirs.masked_fill(theirs.isnan(), 0))


@pytest.mark.parametrize("dtype", [*FLOATS, torch.int32, torch.int64], ids=str)
def test_casts_round_as_torchs(pack, target, dtype):
    if is_interpreted(target) and dtype == torch.bfloat16:
        pytest.skip("Triton's interpreter does not round to bfloat16 as a GPU does")
    sources = (
        INTEGERS
        + [torch.uint32, torch.int64] * (dtype != torch.int32)
        + FLOATS * dtype.is_floating_point
    )
    columns = [schemas.noise((3, 64), source) for source in sources]
    columns = [
        c.double().masked_fill(c.to(dtype).isinf(), 0).to(c.dtype)
        if c.to(dtype).isinf().any()
        else c
        for c in columns
    ]
    batch = pack(tuple(Convert(column, dtype) for column in columns)).collate([2, 0])
    for ours, column in zip(batch, columns, strict=True):
        if not (is_interpreted(target) and column.dtype == torch.bfloat16):
            assert_equal_but_for_nans(ours, column.to(dtype)[[2, 0]])


@pytest.mark.parametrize("narrow", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_both_ways_on_the_cpu(narrow):
    every = torch.arange(2**16).short().view(narrow)[None]
    assert_equal_but_for_nans(
        fastbatch.pack(Convert(every, torch.float32)).collate([0]), every.float()
    )
    exact = every[0].float().sort().values
    ties = ((exact[1:].double() + exact[:-1]) / 2).float()
    hard = torch.stack([ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), ties * 1.5])
    store = fastbatch.pack(Convert(shared := torch.zeros_like(hard), narrow))
    shared.copy_(hard)  # `pack` would refuse those that overflow
    assert_equal_but_for_nans(store.collate(range(4)), hard.to(narrow))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("shape", "given", "view"),
    [
        ((3, 4, 8), (3, 1, 1), (3, 1, 1)),
        ((3, 4, 8), (3,), (3, 1, 1)),
        ((5, 7, 3), (3,), (3,)),
        ((3, 3), (3,), (3,)),
        ((), (), ()),
    ],
)
def test_images_are_normalized_to_torchs_bits(pack, dtype, shape, given, view):
    images, exact = (
        schemas.noise((20, *shape), torch.uint8),
        torch.promote_types(dtype, torch.float32),
    )
    mean, std = (torch.rand(given, dtype=exact) * 100 + 20 for _ in range(2))
    store = pack(Convert(images, dtype, mean.tolist(), std))
    expected = ((images.to(exact) - mean.view(view)) / std.view(view)).to(dtype)
    assert store.nbytes == images.nbytes
    assert_same(store.collate([[19, 0], [3, 3]]), expected[torch.tensor([[19, 0], [3, 3]])])
    *_, (last, _) = fastbatch.Loader(store, 16, pad=True)
    assert_same(last, torch.cat([expected[16:]] * 4))


@pytest.mark.parametrize("flat", [False, True])
def test_sequences_are_normalized_but_their_padding_is_not(pack, flat):
    rows = [schemas.noise((length, 3), torch.uint8) for length in (2, 0, 400)]
    mean, std = torch.tensor([1.0, 2, 3]), torch.tensor([3.0, 5, 7])
    batch = pack(Convert(Ragged(rows, flat), torch.float32, mean, std)).collate([2, 1, 0])
    assert_same(list(batch), stock([(row - mean) / std for row in rows], [2, 1, 0], flat))


def test_windows_of_uint16_tokens_become_int64(pack):
    tokens = schemas.noise((100,), torch.uint16)
    views = tokens[:-1].unfold(0, 8, 4), tokens[1:].unfold(0, 8, 4)
    store = pack(tuple(Convert(view, torch.int64) for view in views), copy=True)
    assert store.nbytes <= tokens.nbytes
    assert_same(store.collate([5, 0]), [view.long()[[5, 0]] for view in views])


ONES = torch.ones(2, 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Ragged(3), TypeError, "list of sequences"),
        (lambda: Ragged([]), ValueError, "empty"),
        (lambda: Ragged([[1], 2]), ValueError, "sample 1 is one number"),
        (lambda: Ragged([[1], "a"]), TypeError, "sample 1 is no sequence"),
        (lambda: Ragged([ONES, ONES.T]), ValueError, "must agree"),
        (lambda: Convert(ONES, torch.uint8), TypeError, "Convert makes"),
        (lambda: Convert(ONES, torch.int64), TypeError, "could be lost"),
        (lambda: Convert(ONES.long(), torch.int32), TypeError, "could be lost"),
        (lambda: Convert(ONES.long(), torch.int64, mean=1), ValueError, "need a float"),
        (lambda: Convert(ONES, torch.float32, mean=[1, 2]), ValueError, r"shape \[2\], but a row"),
        (lambda: Convert(ONES, torch.float32, std=[1, 0, 1]), ValueError, "has a zero"),
        (lambda: Convert(ONES, torch.float32, mean=float("nan")), ValueError, "not finite"),
        (lambda: Convert(["a"], torch.float32), TypeError, "one column of numbers"),
    ],
)
def test_bad_input(make, error, message):
    with pytest.raises(error, match=message):
        fastbatch.pack(make())
