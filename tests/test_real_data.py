import pytest
from oracle import assert_same, is_interpreted, pyg_batch, torch_batch

import fastbatch
from examples import real_data
from examples.data import GRAPH_SETS


@pytest.mark.parametrize("name", [*GRAPH_SETS, "letter"])
def test_a_shuffled_epoch_equals_the_stock_collation(target, real, name):
    dataset = real(name)
    store = fastbatch.use(dataset, **target)
    stock = torch_batch if name == "letter" else pyg_batch
    batch_size = 8 if is_interpreted(target) else 128
    for step, indices in enumerate(fastbatch.Sampler(store, batch_size, shuffle=True)):
        assert_same(fastbatch.collate(indices), stock(dataset, indices.tolist()))
        if step == 1 and is_interpreted(target):
            break
    store.check()


@pytest.mark.parametrize("name", GRAPH_SETS)
def test_every_way_to_hold_a_dataset_gives_the_same_batch(real, name):
    part = real(name).shuffle()[:150]
    stores = [fastbatch.pack(part), fastbatch.pack(list(part)), fastbatch.pack(part)]
    for store in stores:  # flat, a list, and flat again with PyG's cache full
        assert_same(store.collate(range(150)), pyg_batch(part, range(150)))


@pytest.mark.parametrize("name", real_data.JOBS)
def test_training_ends_with_the_same_weights(real, name):
    real(name)
    assert real_data.same_weights(name, epochs=2)
