"""`register` steps aside where torch's loader is quicker than a store. Nothing is timed."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
from registered import compare_torch
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import fastbatch
from fastbatch.integrations.serving import server


def parts(count, size):
    return ConcatDataset([TensorDataset(torch.rand(size, 4), torch.arange(size))] * count)


@pytest.mark.parametrize(
    ("make", "served"),
    [
        (lambda: parts(200, 10), False),
        (lambda: parts(2, 1_000), True),
        (lambda: np.zeros((32, 200_000), np.float32), False),
        (lambda: list(torch.zeros(32, 200_000)), False),
        (lambda: list(torch.zeros(1_000, 4)), True),
    ],
)
def test_many_small_parts_and_large_rows_are_left_to_torch(make, served):
    with fastbatch.register():
        assert fastbatch.status(DataLoader(make(), 16)).served == served


def test_the_advice_for_a_pass_that_is_left_to_torch():
    with fastbatch.register():
        assert "fastbatch.pack(dataset)" in fastbatch.status(DataLoader(parts(200, 10), 16)).reason
    data = parts(200, 10)
    torch.testing.assert_close(
        list(fastbatch.Loader(fastbatch.pack(data), 16)), list(DataLoader(data, 16))
    )


def test_rows_that_are_shuffled_in_place_in_each_epoch_are_seldom_packed():
    def script():
        loader, order = DataLoader(rows := list(torch.rand(4_000, 2)), 500), random.Random(0)
        return [(order.shuffle(rows), list(loader)) for _ in range(8)]

    with mock.patch.object(server, "build", wraps=server.build) as build:
        assert compare_torch(script) == []
    assert build.call_count == 1
