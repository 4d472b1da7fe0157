"""With `pad=True`, the shapes are fixed, no node is lost, and the model trains the same."""

import pytest
import torch
import torch.nn.functional as F
from oracle import assert_same, tensors_of
from sampled import AA, AB, graph, hetero_graph, random_case, typed
from torch_geometric.nn import GraphSAGE

from fastbatch.pyg import LinkNeighborLoader, NeighborLoader

NODE_KEYS, EDGE_KEYS = {"x", "y", "train_mask", "n_id"}, {"edge_attr", "edge_weight", "e_id"}


def assert_pads(padded, plain):
    padded, plain = padded.clone().cpu(), plain.clone().cpu()
    (nodes, edges), (real_nodes, real_edges) = typed(padded), typed(plain)
    for unit, keys, ours, real in [
        ("node", NODE_KEYS, nodes, real_nodes),
        ("edge", EDGE_KEYS, edges, real_edges),
    ]:
        for kind, store in ours.items():
            mask, counts = store[f"{unit}_mask"], f"num_sampled_{unit}s"
            hops = zip(store[counts], real[kind][counts], strict=True)
            assert mask.tolist() == [i < count for size, count in hops for i in range(size)]
            for key in keys & set(store.keys()):
                assert torch.equal(store[key][mask], real[kind][key])
                assert not store[key][~mask].any()
    for kind, store in edges.items():
        for end, name in enumerate(kind[::2]):
            mask, index = nodes[name].node_mask, store.edge_index[end]
            assert torch.equal(mask[index], store.edge_mask)
            places = mask.cumsum(0) - 1
            assert torch.equal(places[index[store.edge_mask]], real_edges[kind].edge_index[end])
        assert (store.edge_index[1].diff() >= 0).all()


def assert_one_shape(batches):
    assert len({tuple(tensor.shape for tensor in tensors_of(batch)) for batch in batches}) == 1


@pytest.mark.parametrize("number", range(30))
def test_padded_batches_hold_the_plain_ones(target, number):
    case = random_case(number)
    batches = list(NeighborLoader(**case, pad=True, **target))
    assert_one_shape(batches)
    for padded, plain in zip(batches, NeighborLoader(**case), strict=True):
        assert_pads(padded, plain)
    assert_same(batches, list(NeighborLoader(**case, pad=True, backend="torch")))


@pytest.mark.parametrize(
    "options", [{"sampler": [0] * 8}, {"weights": torch.eye(40)[0]}, {"input_nodes": [0] * 8}]
)
def test_there_is_room_for_a_hub_that_comes_again_and_again(target, options):
    case = {"data": graph(), "num_neighbors": [-1, 1], "batch_size": 8, "seed": 0} | options
    padded = next(iter(NeighborLoader(**case, pad=True, **target)))
    assert_pads(padded, next(iter(NeighborLoader(**case))))
    assert padded.edge_mask[: padded.num_sampled_edges[0]].all()


def test_indices_that_might_not_fit_are_refused():
    loader = NeighborLoader(graph(), [-1], batch_size=4, pad=True)
    with pytest.raises(ValueError, match="up to 4 indices"):
        loader(range(5))
    with pytest.raises(ValueError, match="repeated indices"):
        loader([0, 0])


@pytest.mark.parametrize("negatives", [None, ("binary", 0.3), ("triplet", 1), ("triplet", 2)])
@pytest.mark.parametrize("kind", [None, AB, AA], ids=str)
def test_padded_links_hold_the_plain_ones(target, kind, negatives):
    data = graph() if kind is None else hetero_graph()
    pairs, (src, _, dst) = (
        (data if kind is None else data[kind]).edge_index[:, :11],
        kind or [None] * 3,
    )
    case = {
        "edge_label_index": pairs if kind is None else (kind, pairs),
        "batch_size": 8,
        "seed": 0,
    }
    case["neg_sampling"] = negatives and {"mode": negatives[0], "amount": negatives[1]}
    batches = list(LinkNeighborLoader(data, [2, 2], **case, pad=True, **target))
    assert_one_shape(batches)
    for padded, plain in zip(batches, LinkNeighborLoader(data, [2, 2], **case), strict=True):
        assert_pads(padded := padded.cpu(), plain)
        own, real = (b if kind is None else b[kind] for b in (padded, plain))
        nodes, real_nodes = typed(padded)[0], typed(plain)[0]
        if "triplet_mask" in own:
            keys = (src, "src_index"), (dst, "dst_pos_index"), (dst, "dst_neg_index")
            mask, ends = (
                own.triplet_mask,
                [(k, nodes[k][key], real_nodes[k][key]) for k, key in keys],
            )
        else:
            mask = own.edge_label_mask
            ends = zip((src, dst), own.edge_label_index, real.edge_label_index, strict=True)
            assert not negatives or torch.equal(own.edge_label[mask], real.edge_label)
        for name, index, expected in ends:
            assert torch.equal(index[mask], expected)
            assert not nodes[name].node_mask[index[~mask]].any()


@pytest.mark.parametrize("trims", [False, True])
def test_a_script_trains_the_same_with_no_change(trims):
    def trained(pad):
        torch.manual_seed(0)
        model = GraphSAGE(3, 8, 3, 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader = NeighborLoader(graph(200, 900), [3, 2, 2], batch_size=32, seed=0, pad=pad)
        for batch in loader:
            counts = (batch.num_sampled_nodes, batch.num_sampled_edges) if trims else (None, None)
            out = model(batch.x, batch.edge_index, None, None, None, None, *counts)
            optimizer.zero_grad()
            F.cross_entropy(out[: batch.batch_size], batch.y[: batch.batch_size]).backward()
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(trained(True), trained(False))
