"""On MPS, `data_ptr()` is a buffer's handle plus an offset, so buffers seem to overlap."""

import pytest
import torch
from oracle import assert_same

import fastbatch


@pytest.fixture(autouse=True)
def _handles_for_addresses(monkeypatch):
    real, handles = torch.UntypedStorage.data_ptr, {}

    def handle(storage):
        return handles.setdefault(real(storage), 0x10000 + 0x300 * len(handles))

    def data_ptr(tensor):
        return handle(tensor.untyped_storage()) + tensor.storage_offset() * tensor.element_size()

    monkeypatch.setattr("fastbatch.base.addresses._LINEAR", ())
    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", handle)
    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)


def test_copied_columns_keep_their_own_values():
    columns = torch.zeros(1_000, 4), torch.ones(1_000, 4)
    store = fastbatch.pack(columns, copy=True, backend="torch", compact=False)
    assert_same(store.collate(torch.arange(1_000)), list(columns))
    assert store.nbytes == 32_000


def test_windows_of_one_storage_are_still_copied_once():
    tokens = torch.arange(100)
    columns = tokens[:-1].unfold(0, 10, 1), tokens[1:].unfold(0, 10, 1)
    store = fastbatch.pack(columns, copy=True, backend="torch")
    assert_same(store.collate(torch.arange(90)), list(columns))
    assert store.nbytes == tokens.nbytes


def test_out_is_refused_only_where_it_does_overlap():
    x, y, indices = torch.rand(1_000, 4), torch.rand(1_000, 4), torch.arange(128)
    store = fastbatch.pack((x, y), backend="torch")
    out = store.collate(indices + 1)
    assert_same(store.collate(indices, out=out), [x[:128], y[:128]])
    with pytest.raises(ValueError, match="overlaps"):
        store.collate(indices, out=[out[0], x[500:628]])
