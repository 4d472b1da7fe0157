"""Unused slots repeat the batch's real samples, so a masked loss and its gradients stay finite."""

import pytest
import torch
from oracle import assert_same, pyg_batch, tensors_of, torch_batch
from torch_geometric.data import Data

import fastbatch
from fastbatch import Loader, Ragged, ShardLoader, unpad

X = torch.arange(1.0, 15).view(7, 2)
NAMES = list("abcdefg")


def test_padded_rows_leave_the_masked_gradient_as_it_is():
    def gradient(rows, mask):
        weight = torch.eye(2, requires_grad=True)
        hidden = rows @ weight
        ((hidden / hidden.norm(dim=1, keepdim=True))[:, 0] * mask).sum().backward()
        return weight.grad

    (batch,) = Loader(X, 9, pad=True)
    torch.testing.assert_close(gradient(*batch), gradient(X, torch.ones(7)))


def test_padded_rows_leave_batchnorm_within_the_range_of_the_data():
    x, norm = torch.linspace(100, 101, 10).view(10, 1), torch.nn.BatchNorm1d(1, momentum=None)
    for rows, _ in Loader(x, 8, pad=True):
        norm(rows)
    assert 100 <= float(norm.running_mean) <= 101


@pytest.mark.parametrize(
    "make",
    [
        lambda: Loader((X, NAMES), 5, pad=True),
        lambda: Loader((X, NAMES), 5, pad=True, sampler=[5, 6]),
        lambda: Loader(fastbatch.pack((X, NAMES)).subset([5, 6]), 5, pad=True),
        lambda: ShardLoader([slice(6), slice(6, 7)], 5, load=lambda s: (X[s], NAMES[s]), pad=True),
    ],
)
def test_rows_and_strings_repeat_together_under_every_loader(make):
    *_, batch = make()
    samples = list(zip(X, NAMES, strict=True))
    assert_same(batch.data[0], X[[5, 6, 5, 6, 5]])
    assert (list(batch.data[1]), batch.mask.tolist()) == (list("fgfgf"), [1, 1, 0, 0, 0])
    assert_same(unpad(batch)[0], torch_batch(samples, [5, 6])[0])
    assert list(unpad(batch)[1]) == ["f", "g"]


def test_a_refill_with_fewer_indices_repeats_them_and_one_with_none_the_first_sample(pack):
    tokens = [torch.arange(n) + 10 * n for n in (1, 4, 2, 3, 1, 2, 4)]
    store = pack((X, Ragged(tokens, pad_value=-1), Ragged(tokens, flat=True)))[1:]
    out = next(iter(Loader(store, 5, pad=True)))
    for rows in [2, 1], torch.tensor([4], device=store.device), []:
        (x, padded, flat), mask = store.collate(rows, out=out)
        real = [int(row) + 1 for row in rows]
        shown = ((real or [1]) * 5)[:5]
        assert mask.tolist() == [i < len(rows) for i in range(5)]
        assert x.tolist() == X[shown].tolist()
        assert padded.lengths.tolist() == [len(tokens[i]) for i in shown]
        assert padded.padded.tolist() == [[*tokens[i].tolist(), -1, -1, -1][:4] for i in shown]
        joined = torch.cat([tokens[i] for i in real or [1]]).tolist()
        assert flat.values.tolist() == (joined * 15)[:15]
        assert flat.cu_seqlens[-1] == len(joined) * bool(real)
        assert_same(tensors_of(unpad(out)), tensors_of(store.collate(rows)))


def test_strings_are_refilled_as_the_rows_are():
    store = fastbatch.pack({"x": X, "name": NAMES})[2:]
    out = next(iter(Loader(store, 3, pad=True)))
    assert store.collate([1, 0], out=out).data["name"] == list("dcd")
    assert store.collate([], out=out).data["name"] == list("ccc")


def test_attention_over_padded_text_has_no_row_without_a_token():
    samples = [{"ids": [1, 2, 3][:n], "attention_mask": [1] * n} for n in (2, 3, 1)]
    *_, (batch, _) = Loader(samples, 2, pad=True, pad_values={"ids": 0, "attention_mask": 0})
    assert batch["attention_mask"].tolist() == [[1, 0, 0]] * 2


def _crystals():
    return [
        Data(
            x=torch.ones(n, 1),
            edge_index=torch.tensor([[0, 1], [1, 0]]),
            edge_attr=torch.rand(2) + 1,
            cell=torch.eye(3) * n,
            energy=torch.tensor([-1.0 * n]),
            natoms=torch.tensor([n]),
        )
        for n in (2, 4, 5)
    ]


def test_floats_of_whole_graphs_and_of_edges_repeat_and_counts_do_not(pack):
    graphs = _crystals()
    store = pack(graphs)
    out = next(iter(Loader(store, 4, pad=True, max_nodes=20, max_edges=7)))
    for rows in [2, 1], []:
        batch = store.collate(torch.tensor(rows, dtype=torch.int64, device=store.device), out=out)
        shown = pyg_batch(graphs, ((rows or [0]) * 5)[:5])
        assert batch.cell.tolist() == shown.cell.tolist()
        assert batch.energy.tolist() == shown.energy.tolist()
        assert batch.edge_attr.tolist() == shown.edge_attr[:7].tolist()
        assert batch.natoms.sum() == batch.node_mask.sum() == batch.x.sum()
