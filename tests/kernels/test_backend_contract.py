"""What kernels/backend.py promises, of every backend. The oracle is slicing and `torch.cat`."""

import pytest
import torch
from oracle import assert_owned, assert_same

import fastbatch
from fastbatch.base import backends
from fastbatch.base.arguments import as_device
from fastbatch.kernels.backend import DeviceCollator
from fastbatch.kernels.order import Order, Run, shuffled
from fastbatch.kernels.table import Column, Kind, Table

COUNTS = [3, 0, 1, 5, 2]
ROWS = torch.arange(20.0).view(5, 4)
VALUES = torch.arange(sum(COUNTS)).split(COUNTS)


@pytest.fixture
def device(target):
    return as_device(target["device"])


@pytest.fixture
def backend(target, device):
    return backends.start(target["backend"], device, lambda kernels: kernels)[1]


@pytest.fixture(params=["dense", "ragged"])
def table(request, device):
    offsets, rows = torch.tensor([0, *COUNTS]).cumsum(0)[:, None], Column("rows", ROWS.to(device))
    if request.param == "dense":
        return Table((rows,), offsets[:, :0], device, planned=False)
    values = Column("values", torch.cat(VALUES).to(device), 0, shifts=(0,))
    ptr = Column("ptr", torch.empty(0, dtype=torch.int64, device=device), 0, kind=Kind.PTR)
    return Table((rows, values, ptr), offsets, device)


def expected(table, indices):
    ptr = torch.tensor([0, *(COUNTS[i] for i in indices)]).cumsum(0)
    shifted = [VALUES[i] + start for i, start in zip(indices, ptr[:-1], strict=True)]
    return [ROWS[indices], torch.cat([ptr[:0], *shifted]), ptr][: len(table.columns)]


def test_sample_gives_any_slice_of_an_order(backend, device):
    assert backend.sample(Order(9, step=2), 1, 4, device).tolist() == [1, 3, 5, 7]
    whole = backend.sample(shuffled(10, 0, 0), 0, 10, device)
    assert (whole.tolist(), whole.device) == ([8, 6, 4, 0, 7, 5, 1, 9, 3, 2], device)
    assert_same(backend.sample(shuffled(10, 0, 0), 3, 4, device), whole[3:7])
    assert_same(backend.sample(shuffled(10, 0, 0), 10, 0, device), whole[:0])


@pytest.mark.parametrize("where", [None, "cpu", "device"])
def test_permute_takes_counters_from_anywhere_and_wraps_round(backend, device, where):
    def counter(n):
        return n if where is None else torch.tensor(n, device="cpu" if where == "cpu" else device)

    whole = fastbatch.permutation(10, seed=3, epoch=2)
    assert_same(backend.permute(10, 3, counter(2), counter(8), 5, device), whole.roll(2)[:5])


@pytest.mark.parametrize("indices", [[3, 0, -1, 3, 1], [1], []])
def test_every_way_in_gives_the_same_batch(backend, table, device, indices):
    collator, tensor = backend.Collator(table), torch.tensor(indices, dtype=torch.int64)
    made = [collator.collate(tensor), collator.gather(tensor.to(device))]
    for outputs, plan in filter(None, [*made, collator.collate_list(indices)]):
        assert_same(outputs, expected(table, indices))
        assert_owned(outputs, device)
        if table.planned:
            assert plan.samples() == [i % 5 for i in indices]
            assert plan.take("abcde") == ["abcde"[i] for i in indices]
            assert plan.counts(0) == [COUNTS[i] for i in indices]
            assert list(plan.totals) == [len(outputs[1]), len(indices)]
    collator.check()


def test_a_run_comes_in_batches_as_it_is_sampled(backend, table, device):
    collator, run = backend.Collator(table), Run(shuffled(5, 1, 0), 0, 5, 2)
    order = fastbatch.permutation(5, seed=1)
    wanted = [expected(table, indices.tolist()) for indices in order.split(2)]
    assert_same([outputs for outputs, _ in collator.batches(run)], wanted)
    indices, plans = collator.sample(run)
    assert_same(indices, order)
    assert indices.device == device
    assert (plans is not None) == (collator.reads_device_indices and table.planned)
    assert collator.reads_device_indices == isinstance(collator, DeviceCollator)
    if plans is not None:
        outputs, _ = collator.collate_at(order.data_ptr(), 2, indices.data_ptr(), plans.data_ptr())
        assert_same(outputs, wanted[0])


def test_out_is_filled_at_the_stated_alignment(backend, table, device):
    collator, wanted = backend.Collator(table), expected(table, [4, 3])
    skips = [-(-collator.alignment // like.element_size()) for like in wanted]
    buffers = [
        t.new_zeros(t.numel() + n, device=device) for t, n in zip(wanted, skips, strict=True)
    ]
    out = [b[n:].view(t.shape) for b, n, t in zip(buffers, skips, wanted, strict=True)]
    collator.collate(torch.tensor([4, 3]), out)
    assert_same(out, wanted)


def test_a_child_serves_its_selection_of_the_parents_data(backend, table):
    subset = table._replace(selection=torch.tensor([4, 0]))
    child = backend.Collator(subset, backend.Collator(table))
    assert_same(child.collate(torch.tensor([1, 0]))[0], expected(table, [0, 4]))


def test_a_derived_collator_pads(backend, table, device):
    columns = tuple(c._replace(capacity=9) if c.level == 0 else c for c in table.columns)
    padded = table._replace(columns=columns, slots=3, most=(9, 3) if table.planned else ())
    collator, real = backend.Collator(table).derived(padded), expected(table, [4, 3])
    wanted = [torch.cat([real[0], torch.zeros(1, 4)])]
    if table.planned:
        wanted += [torch.cat([real[1], torch.tensor([7, 7])]), torch.tensor([0, 2, 7, 9])]
    out, _ = collator.collate(torch.tensor([0]))
    assert [tuple(t.shape) for t in out[: len(columns)]] == list(map(padded.fixed_shape, columns))
    collator.gather(torch.tensor([4, 3], device=device), out)
    assert_same(out[: len(columns)], wanted)
    assert len(out) == len(columns) + padded.keeps_plan


def test_a_bad_index_raises_at_once_or_by_the_next_check(backend, table, device):
    collator = backend.Collator(table)
    with pytest.raises(IndexError, match="Index 5 is out of range"):
        collator.collate(torch.tensor([5]))
    with pytest.raises(IndexError, match="Index -6 is out of range"):
        collator.gather(torch.tensor([-6], device=device))
        collator.check()
    collator.check()
    assert_same(collator.collate(torch.tensor([2]))[0], expected(table, [2]))


def test_prepare_raises_once_the_data_are_gone(backend, device):
    rows = ROWS.to(device, copy=True)
    collator = backend.Collator(Table((Column("rows", rows),), torch.zeros(6, 0).long(), device))
    collator.prepare()
    rows.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk"):
        collator.prepare()
