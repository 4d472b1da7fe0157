"""A graph that is edited after its loader was made."""

import copy

import numpy as np
import pytest
import torch
from oracle import DEVICE, assert_same
from sampled import graph, hetero_graph
from torch_geometric.data import Data

import fastbatch
from fastbatch.integrations.pyg.neighbors import guard
from fastbatch.pyg import NeighborLoader


def test_fields_may_be_edited_between_passes(target):
    """As PyG's example for Reddit does."""
    data = graph()
    data.z = torch.randn(5, 40).t()  # which the store must copy
    loader = NeighborLoader(copy.copy(data), [-1], batch_size=40, **target)
    data.z.numpy()[3], data.edge_attr.numpy()[7] = 1, 2
    (batch,) = loader
    assert_same([batch.z, batch.edge_attr], [data.z, data.edge_attr[batch.e_id.cpu()]])
    del loader.data.x, loader.data.z
    loader.data.num_nodes, loader.data.n_id, loader.data.name = 40, torch.arange(40) * 2, "two"
    (batch,) = loader
    assert ("x" in batch, batch.n_id[3], batch.name, batch.num_nodes) == (False, 6, "two", 40)


@pytest.mark.parametrize("pad", [False, True])
def test_an_edit_during_a_pass_shows_in_the_next_batch(target, pad):
    data = graph()
    data.z, data.step = torch.randn(5, 40).t(), torch.zeros(3)
    for number, batch in enumerate(NeighborLoader(data, [2], batch_size=8, pad=pad, **target)):
        seeds = batch.n_id[:8].cpu()
        assert_same([batch[key][:8] for key in "xyz"], [data[key][seeds] for key in "xyz"])
        assert_same(batch.step, data.step)
        if number % 2:
            data.x = data.x + 1
        else:
            data.y.add_(1), data.z.add_(1), data.step.add_(1)


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("resident", [None, "host"])
@pytest.mark.parametrize("copied", [["z"], ["edge_attr"], ["x", "y", "z"]], ids="+".join)
def test_no_batch_is_half_old_after_a_write_that_torch_does_not_count(
    target, copied, resident, pad
):
    data = graph()
    data.x, data.y, data.z = torch.zeros(3, 40, 5).unbind()
    data.edge_attr = torch.zeros(160, 3)
    for key in copied:  # the store must copy what is transposed
        data[key] = data[key].t().contiguous().t()
    options = {"batch_size": 8, "pad": pad, "resident": resident, **target}
    loaders = [NeighborLoader(data, [2], **options) for _ in range(2)]  # which share their stores
    keys, ages = ["x", "y", "z", "edge_attr"], []
    for batches in zip(*loaders, strict=True):
        (age,) = {batch[key].max().item() for batch in batches for key in keys}
        ages.append(age)
        for key in keys:
            data[key].numpy()[:] += 1
    is_shared = loaders[0].device.type == "cpu" or resident == "host"
    assert ages == [number * is_shared for number in range(5)]


COPIED_LAYOUTS = {
    "permuted": lambda n: torch.zeros(2, 3, n).permute(2, 0, 1),
    "permuted, with gaps": lambda n: torch.zeros(4, 5, n + 1, 2)[::3, 1:3, 1:].permute(2, 1, 0, 3),
    "reversed": lambda n: np.zeros((n, 3), "f")[::-1],
    "reversed columns": lambda n: np.zeros((3, n), "f").T[:, ::-1],
    "big-endian": lambda n: np.zeros(n, ">f4"),
}


@pytest.mark.parametrize("make", COPIED_LAYOUTS.values(), ids=COPIED_LAYOUTS)
@pytest.mark.parametrize("plain", [False, True])
def test_a_write_to_one_value_of_any_layout_shows_with_the_shared_fields(make, plain):
    data = Data(x=torch.zeros(3_000, 1), z=make(3_000), edge_index=torch.tensor([[0], [0]]))
    if plain:
        batches = map(Data.from_dict, fastbatch.Loader({"x": data.x, "z": data.z}, 500))
    else:
        batches = NeighborLoader(data, [0], batch_size=500)
    for number, batch in enumerate(batches):
        written = number == 1 if plain else number > 0  # after one edit, a Loader serves a copy
        assert batch.x.sum() == batch.z.sum() == written
        for field in map(np.asarray, [data.x, data.z] * (number < 5)):
            field[(500 * number + 999, *[-(number % 2)] * (field.ndim - 1))] = 1


@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("make", COPIED_LAYOUTS.values(), ids=COPIED_LAYOUTS)
def test_any_write_shows_in_the_next_batch_on_the_cpu_though_no_field_is_shared(make, pad):
    data = Data(z=make(40), edge_index=torch.tensor([[0], [0]]), num_nodes=40)
    ages = []
    for batch in NeighborLoader(data, [0], batch_size=8, pad=pad):
        ages += batch.z[:8].unique().tolist()
        np.asarray(data.z)[:] += 1
    assert ages == [0, 1, 2, 3, 4]


def test_data_and_transform_may_be_set_in_a_pass():
    data = graph()
    batches = iter(loader := NeighborLoader(data, [0], batch_size=8))
    next(batches)
    data.x.data = data.x + 1
    assert_same(next(batches).x, data.x[8:16])
    loader.data = other = copy.copy(data).update({"x": data.x + 1})
    loader.transform = lambda batch: batch.x
    assert_same(next(batches), other.x[16:24])
    with pytest.raises(TypeError, match="one Data or HeteroData"):
        loader.data = None


def test_a_type_that_is_added_later_is_refused():
    loader = NeighborLoader(hetero_graph(), [2, 2], "a", batch_size=4)
    loader.data["looked up"]
    assert list(loader)
    loader.data["new"].x = torch.zeros(9, 2)
    with pytest.raises(ValueError, match="gained the type 'new'"):
        list(loader)


@pytest.mark.cuda
@pytest.mark.parametrize("limit", [guard.WHOLE_BYTES, 16])
@pytest.mark.parametrize("key", ["y", "step"])
def test_fields_on_the_host_keep_up_with_those_on_the_gpu(monkeypatch, limit, key):
    monkeypatch.setattr(guard, "WHOLE_BYTES", limit)
    data = graph()
    data.x, data.y, data.step = torch.zeros(40, 5, device="cuda"), torch.zeros(40), torch.zeros(5)
    for number, batch in enumerate(NeighborLoader(data, [2], batch_size=8)):
        assert {*batch.x.unique().tolist(), *batch[key].tolist()} == {number}
        data.x.data.add_(1), data[key].data.add_(1)


@pytest.mark.cuda
@pytest.mark.parametrize("pad", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.uint16, torch.complex128], ids=str)
def test_a_write_to_a_transposed_field_on_the_gpu_shows_at_once(pad, dtype):
    data = Data(edge_index=graph().edge_index, num_nodes=40)
    data.x = torch.ones(5, 40, dtype=dtype).cuda().t()
    data.pair_index = torch.ones(2, 40, dtype=dtype).cuda()  # its nodes are its last dimension
    for number, batch in enumerate(NeighborLoader(data, [2], batch_size=8, pad=pad)):
        real = batch.node_mask.cpu() if pad else torch.ones(len(batch.n_id), dtype=torch.bool)
        ages = (1 + number * batch.n_id.cpu()) * real
        assert_same(batch.x.cpu(), ages[:, None].repeat(1, 5).to(dtype))
        assert_same(batch.pair_index.cpu(), ages.repeat(2, 1).to(dtype))
        ages = (1 + (number + 1) * torch.arange(40)).to(dtype).cuda()
        data.x.data.copy_(ages[:, None]), data.pair_index.data.copy_(ages)


@pytest.mark.cuda
@pytest.mark.parametrize("view", [torch.conj, lambda z: z.conj().imag], ids=["conj", "neg"])
def test_a_write_under_a_lazy_view_on_the_gpu_shows_at_once(view):
    base = torch.randn(40, 3, dtype=torch.complex64).cuda()
    data = Data(z=view(base), edge_index=graph().edge_index, num_nodes=40)
    for batch in NeighborLoader(data, [2], batch_size=8):
        assert torch.equal(batch.z.cpu(), view(base.cpu())[batch.n_id.cpu()])
        base.data.add_(1j)


def test_new_strides_over_the_same_memory_show_in_the_next_batch():
    data = Data(x=torch.rand(40, 40), edge_index=graph().edge_index)
    for batch in NeighborLoader(data, [2], batch_size=8):
        assert_same(batch.x, data.x[batch.n_id])
        data.x.data = data.x.data.t()


@pytest.mark.cuda
def test_a_write_to_a_field_of_the_whole_graph_stays_in_its_batch():
    data = graph()
    data.scale = torch.ones(3)
    batches = [batch.scale.mul_(2) for batch in NeighborLoader(data, [1], device="cuda")]
    assert torch.stack(batches).unique().tolist() == [2] and data.scale.tolist() == [1] * 3


def test_a_tensor_at_the_former_address_of_another_is_not_taken_for_it():
    def at_one_address(value):
        memory[:] = value
        return torch.from_numpy(memory)

    def first_feature(loader):
        return next(iter(loader)).x[0, 0].item()

    memory, edges = np.empty((40, 4), "float32"), graph().edge_index
    data = Data(x=at_one_address(1), edge_index=edges)
    loader = NeighborLoader(data, [2])
    data.share_memory_()
    assert first_feature(NeighborLoader(Data(x=at_one_address(2), edge_index=edges), [2])) == 2
    data.x = at_one_address(3)
    assert first_feature(loader) == 3


def test_a_copy_takes_a_replaced_field_and_the_rest_of_its_type_in_the_next_pass():
    data = graph()
    loader = NeighborLoader(data, [0], batch_size=40, copy=True)
    data.x += 1
    data.y = data.y + 1
    (batch,) = loader
    assert_same([batch.x, batch.y], [data.x, data.y])


def test_a_copy_takes_a_new_tensor_over_the_same_memory():
    data = graph()
    loader = NeighborLoader(data, [0], batch_size=40, copy=True)
    data.x = data.x.add_(1).detach()
    assert_same(next(iter(loader)).x, data.x)


@pytest.mark.parametrize("value", [torch.tensor(1), 1.5])
def test_a_field_that_becomes_a_scalar_is_passed_on(value):
    data = graph()
    loader = NeighborLoader(data, [1])
    data.y = value
    assert next(iter(loader)).y == value


@pytest.mark.device
@pytest.mark.parametrize("copied", [False, True])
def test_a_parameter_that_a_fused_optimizer_steps_shows_in_the_next_batch(copied):
    data = graph()
    data.x = torch.nn.Parameter(data.x)
    optimizer = torch.optim.Adam([data.x], lr=1, fused=True)
    for batch in NeighborLoader(data, [1], batch_size=8, device=DEVICE, copy=copied):
        assert_same(batch.x.detach().cpu(), data.x.detach()[batch.n_id.cpu()])
        batch.x.sum().backward()
        optimizer.step()
    assert (data.x < graph().x).all()


def test_a_copy_ignores_writes_until_it_is_refreshed():
    data = graph()
    loader, before = NeighborLoader(data, [0], batch_size=40, copy=True), data.x.clone()
    data.x += 1
    assert_same(next(iter(loader)).x, before)
    loader.refresh()
    assert_same(loader.collate_fn([3, 1]).x, data.x[[3, 1]])


def test_the_edges_stay_those_that_the_loader_was_made_with():
    data = graph()
    loader = NeighborLoader(data, [-1], batch_size=40)
    before = list(loader)
    data.edge_index[0] = 0
    (anew,) = NeighborLoader(data, [2, 2], batch_size=40)
    assert not anew.n_id[anew.edge_index[0]].any()
    data.edge_index = data.edge_index[:, :50]
    assert_same(list(loader), before)
    data.edge_attr = data.edge_attr[:50]
    with pytest.raises(ValueError, match=r"edge_attr has 50 rows.*160 edges.*new loader"):
        list(loader)
