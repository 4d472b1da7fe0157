"""Samplers and loaders are plain objects, which scripts copy, patch, subclass and compile."""

import copy
import io
import pickle
from unittest import mock

import pytest
import torch
from torch_geometric.data import Data

import fastbatch
from fastbatch import Loader, Sampler
from fastbatch.store import ops


def sizes(batches):
    return [len(batch) for batch in batches]


def test_a_copy_of_a_sampler_has_its_own_settings():
    loader = Loader(torch.arange(6), 3, shuffle=True, seed=0)
    plain = copy.copy(loader.sampler)
    plain.shuffle, plain.batch_size = False, 6
    assert torch.equal(torch.cat(list(loader)), fastbatch.permutation(6, seed=0))
    assert [batch.tolist() for batch in plain] == [list(range(6))]
    assert loader.batch_size == 3


def test_a_setting_may_be_patched_or_be_a_property():
    class Growing(Sampler):
        batch_size = property(
            lambda self: self.size, lambda self, size: vars(self).update(size=size)
        )

    growing, sampler = Growing(6, 2), Sampler(6, 2)
    growing.size = 3
    with mock.patch.object(sampler, "batch_size", 4):
        assert (sizes(sampler), sizes(growing)) == ([4, 2], [3, 3])
    assert sizes(sampler) == [2, 2, 2]


class Curriculum(Sampler):
    def __init__(self, store):
        self.epochs, self._schedule, self.lengths = 10, [1, 3], None
        super().__init__(store, 1)

    def set_epoch(self, epoch):
        super().set_epoch(epoch)
        self.batch_size = self._schedule[epoch]

    def state_dict(self):
        return {**super().state_dict(), "stage": self.batch_size}


def test_a_loader_calls_the_methods_of_a_sampler_that_it_was_given():
    loader = Loader(torch.arange(6))
    loader.sampler = Curriculum(loader.store)
    loader = pickle.loads(pickle.dumps(loader))
    loader.set_epoch(1)
    assert (sizes(loader), loader.state_dict()["stage"], loader.sampler.epochs) == ([3, 3], 3, 10)


def test_an_iterator_from_before_a_refresh_has_the_new_length():
    loader = Loader(pool := list(range(6)), 6)
    indices, lists = iter(loader.sampler), iter(loader.batch_sampler)
    del pool[3:]
    loader.refresh()
    assert next(indices).tolist() == next(lists) == [0, 1, 2]


def test_compiled_code_reads_a_loaders_length_and_batch_size():
    loader = Loader(torch.arange(6), 2)

    @torch.compile(fullgraph=True, backend="eager")
    def scaled(x):
        return x * len(loader) * loader.batch_size * loader.sampler.batch_size

    assert scaled(torch.ones(())) == 12


def test_shards_that_are_stores_leave_no_names_behind():
    stores = [fastbatch.pack([Data(num_nodes=1)] * 2)] * 2
    before = len(ops._engines)
    list(fastbatch.ShardLoader(range(2), 2, load=stores.__getitem__))
    assert len(ops._engines) <= before


@pytest.mark.parametrize("flat", [False, True])
def test_a_batch_of_sequences_is_saved_under_its_first_name(flat):
    batch = fastbatch.pack(fastbatch.Ragged([[1], [2, 3]], flat)).collate([0, 1])
    torch.save(batch, saved := io.BytesIO())
    assert b"fastbatch.packing.recipe" in saved.getvalue()
    torch.serialization.add_safe_globals([type(batch)])
    assert type(torch.load(io.BytesIO(saved.getvalue()))) is type(batch)
