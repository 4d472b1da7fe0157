"""What is sampled: the contract, the chances, and the same bits from every backend."""

import collections
import itertools
import math
import threading

import pytest
import torch
from oracle import DEVICE, assert_owned, assert_same, is_interpreted
from sampled import AA, AB, BA, assert_contract, graph, hetero_graph, random_case, typed
from scipy.stats import chi2_contingency, chisquare
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import NegativeSampling

from fastbatch.kernels.csc import to_csc
from fastbatch.pyg import LinkNeighborLoader, NeighborLoader

UNLIKELY = 1e-4


@pytest.mark.parametrize("number", range(40))
def test_batches_keep_the_contract_and_equal_plain_torchs(target, number):
    case = random_case(number)
    kind, seeds = case["input_nodes"] if number % 2 else (None, case["input_nodes"])
    batches, met = list(NeighborLoader(**case, **target)), []
    for batch in batches:
        own = typed(batch)[0][kind]
        given = {kind: seeds[own.input_id.cpu()].tolist()}
        assert_contract(batch, case["data"], case["num_neighbors"], given, case["replace"])
        assert own.batch_size == len(own.input_id)
        met += own.input_id.tolist()
    assert sorted(met) == list(range(len(seeds)))
    assert_same(batches, list(NeighborLoader(**case, backend="torch")))


@pytest.mark.parametrize(("nodes", "count"), [(256, 255), (257, 256), (2**15 + 1, 2**15)])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_every_width_of_index_gives_the_same_batches(target, nodes, count, is_sorted):
    data = graph(nodes, count)
    data.edge_index[:, -1] = nodes - 1
    data = data.sort(sort_by_row=False) if is_sorted else data
    case = {"input_nodes": [nodes - 1, 0, 1, 5], "batch_size": 4, "seed": 1}
    (batch,) = NeighborLoader(data, [9, 2], **case, **target)
    assert_contract(batch, data, [9, 2], {None: case["input_nodes"]})
    assert_same([batch], list(NeighborLoader(data, [9, 2], **case, backend="torch")))
    assert_owned(batch, target["device"])


@pytest.mark.parametrize(
    ("nodes", "count", "sizes"), [(256, 255, [1, 1, 1]), (257, 2**15, [4, 2, 4])]
)
def test_the_csc_has_the_narrowest_indices_and_no_permutation_it_can_spare(nodes, count, sizes):
    row, col = graph(nodes, count).edge_index
    assert [array.itemsize for array in to_csc(row, col, nodes, nodes)[:3]] == sizes
    assert to_csc(row, col.sort().values, nodes, nodes).perm is None


@pytest.mark.parametrize("fanouts", [[300], [3, -1], [599, 2]], ids=str)
def test_a_hub_and_many_parts_give_the_same_batches(target, fanouts):
    if is_interpreted(target) and fanouts[0] > 3:
        pytest.skip("The interpreter would take minutes")
    data = graph(900, 6_000)
    assert data.edge_index[1].bincount().max() > 600
    case = {"input_nodes": torch.arange(0, 900, 3), "batch_size": 300, "seed": 2}
    expected = list(NeighborLoader(data, fanouts, **case, backend="torch"))
    assert_same(list(NeighborLoader(data, fanouts, **case, **target)), expected)


def test_the_draws_of_a_seed_are_pinned(target):
    """As the definition in kernels/neighbors.py gives them, in Python's integers."""

    def mix(x):
        x = (x + 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    def picks(start, hop, position, salt=0x6175676D656E74, golden=0x9E3779B97F4A7C15):
        batch = mix(mix(mix(mix(7) + 2) ^ salt) + start * golden)
        key, found = mix(mix(batch + hop * salt) + position * golden), []
        for j in range(3):
            x = (key + j * (golden >> 32)) % 2**32
            x = ((x ^ x >> 16) * 0x85EBCA6B ^ key >> 32) % 2**32
            x = (x ^ x >> 13) * 0xC2B2AE35 % 2**32
            drawn = (x ^ x >> 16) * (3 + j) >> 32
            found.append(2 + j if drawn in found else drawn)
        return found

    rows = (torch.arange(20)[:, None] * 5 + torch.arange(5) + 1).view(-1)  # a tree
    data = Data(edge_index=torch.stack([rows, torch.arange(100) // 5]), num_nodes=101)
    loader = NeighborLoader(data, [3, 3], [1, 0], seed=7, **target)
    loader.set_epoch(2)
    for start, (seed, batch) in enumerate(zip([1, 0], loader, strict=True)):
        first = [5 * seed + pick for pick in picks(start, 0, 0)]
        second = [5 * (e + 1) + pick for e in first for pick in picks(start, 1, e + 1)]
        assert batch.e_id.tolist() == first + second


def stars(count, degree):
    """Node `i` below `count` has the edges from `i * degree` on, each from a leaf of its own."""
    e_id = torch.arange(count * degree)
    return Data(edge_index=torch.stack([e_id + count, e_id // degree]), num_nodes=count + len(e_id))


def outcomes(e_ids, degree, fanout, replace=False):
    rows = (e_ids % degree).view(-1, fanout).tolist()
    return [tuple(row if replace else sorted(row)) for row in rows]


def assert_uniform(seen, kinds):
    counts = collections.Counter(seen)
    assert len(counts) == kinds
    assert chisquare(list(counts.values())).pvalue > UNLIKELY


def assert_independent(first, second):
    counts = collections.Counter(zip(first, second, strict=True))
    table = [[counts[a, b] for b in set(second)] for a in set(first)]
    assert min(len(table), len(table[0])) > 1
    assert chi2_contingency(table).pvalue > UNLIKELY


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize(("degree", "fanout"), [(2, 1), (5, 2), (6, 3), (5, 4), (9, 3), (70, 1)])
@pytest.mark.parametrize("batch_size", [50, 20_000])
def test_each_subset_is_as_likely(degree, fanout, replace, batch_size):
    seeds = torch.arange(20_000)
    loader = NeighborLoader(
        stars(20_000, degree), [fanout], seeds, replace=replace, batch_size=batch_size, seed=0
    )
    seen = outcomes(torch.cat([batch.e_id for batch in loader]), degree, fanout, replace)
    assert_uniform(seen, degree**fanout if replace else math.comb(degree, fanout))


def test_each_edge_of_a_hub_is_as_likely():
    seeds = torch.zeros(2_000, dtype=torch.int64)
    (batch,) = NeighborLoader(stars(1, 3_000), [100], seeds, batch_size=2_000, seed=0)
    assert_uniform(batch.e_id.tolist(), 3_000)


def test_epochs_seeds_ranks_and_neighbouring_nodes_are_independent():
    data, nodes = stars(6_000, 4), torch.arange(6_000)

    def epoch(loader):
        return outcomes(torch.cat([batch.e_id for batch in loader]), 4, 2)

    def loader(**options):
        return NeighborLoader(data, [2], nodes, batch_size=100, **{"seed": 0} | options)

    first = epoch(same := loader())
    assert_independent(first, epoch(same))
    assert_independent(first, epoch(loader(seed=1)))
    assert_independent(first[:-1], first[1:])
    assert_independent(first[:-100], first[100:])
    assert_independent(*(epoch(loader(rank=rank, world_size=2)) for rank in (0, 1)))
    assert epoch(loader()) == first


def test_hops_and_edge_types_are_independent():
    """A seed's place in its batch is here also the number of the node that its edges come from."""
    count, data = 6_000, HeteroData()
    data["a"].num_nodes = data["b"].num_nodes = count
    for kind in AB, BA, ("b", "also", "a"):
        data[kind].edge_index = (torch.arange(4 * count) // 4).expand(2, -1)
    (batch,) = NeighborLoader(data, [2, 2], "a", batch_size=count, seed=0)
    assert batch[AB].num_sampled_edges == [0, 2 * count]
    each = [outcomes(store.e_id, 4, 2) for store in batch.edge_stores]
    for first, second in itertools.combinations(each, 2):
        assert_independent(first, second)
    chain = Data(edge_index=data[AB].edge_index.repeat(1, 2).clone(), num_nodes=2 * count)
    chain.edge_index[0, : 4 * count] += count  # the seeds are the later half
    chain.edge_index = chain.edge_index.flip(0)
    (batch,) = NeighborLoader(chain, [2, 2], torch.arange(count) + count, batch_size=count, seed=0)
    assert_independent(*(outcomes(each, 4, 2) for each in batch.e_id.split(2 * count)))


@pytest.mark.parametrize("negatives", [None, "binary", ("binary", 0.3), "triplet", ("triplet", 3)])
@pytest.mark.parametrize("kind", [None, AB, AA], ids=str)
def test_links_are_sampled_around_their_sorted_ends(target, kind, negatives):
    data = graph() if kind is None else hetero_graph()
    mode, amount = negatives if isinstance(negatives, tuple) else (negatives, 1)
    pairs = (data if kind is None else data[kind]).edge_index[:, :11]
    source, _, dst = kind or (None,) * 3
    case = {"neg_sampling": mode and {"mode": mode, "amount": amount}, "batch_size": 8, "seed": 0}
    case |= {"edge_label_index": pairs if kind is None else (kind, pairs), "shuffle": True}
    batches = list(LinkNeighborLoader(data, [2, 2], **case, **target))
    assert_same(batches, list(LinkNeighborLoader(data, [2, 2], **case, backend="torch")))
    for batch in batches:
        nodes, own = typed(batch := batch.cpu())[0], batch if kind is None else batch[kind]
        count = len(own.input_id)
        extra = math.ceil(count * amount) if mode else 0
        if mode == "triplet":
            assert nodes[dst].dst_neg_index.shape == (count, amount)[: 1 + (amount > 1)]
            rows = nodes[source].src_index
            cols = torch.cat([nodes[dst].dst_pos_index, nodes[dst].dst_neg_index.view(-1)])
        else:
            rows, cols = own.edge_label_index
            labels = own.edge_label.tolist() if "edge_label" in own else None
            assert labels == (mode and [1] * count + [0] * extra)
        ends = nodes[source].n_id[rows], nodes[dst].n_id[cols]
        assert len(cols) == count + extra
        assert torch.equal(torch.stack([end[:count] for end in ends]), pairs[:, own.input_id])
        seeds = collections.defaultdict(set)
        for name, end in zip((source, dst), ends, strict=True):
            seeds[name].update(end.tolist())
        assert_contract(batch, data, [2, 2], {name: sorted(own) for name, own in seeds.items()})


@pytest.mark.parametrize("weights", [None, torch.tensor([1.0, 0, 2, 4, 1])])
def test_negatives_follow_their_weights_and_are_independent(weights):
    pairs, data = torch.zeros(2, 8_000, dtype=torch.int64), Data(num_nodes=5)
    negatives = NegativeSampling("binary", dst_weight=weights)
    loader = LinkNeighborLoader(data, [], pairs, neg_sampling=negatives, batch_size=400, seed=0)
    (src, dst), (later, _) = (
        torch.cat([b.n_id[b.edge_label_index[:, 400:]] for b in loader], 1) for _ in range(2)
    )
    assert_uniform(src.tolist(), 5)
    expected, counts = torch.ones(5) if weights is None else weights, dst.bincount().double()
    expected = expected.double() / expected.sum() * len(dst)
    assert not counts[expected == 0].any()
    assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > UNLIKELY
    assert_independent(src.tolist(), dst.tolist())
    assert_independent(src.tolist(), later.tolist())


@pytest.mark.extension
@pytest.mark.parametrize("replace", [False, True])
def test_any_number_of_threads_gives_the_same_batches(replace):
    data, epochs = graph(20_000, 300_000), []
    try:
        for threads in 1, 2, 5:
            torch.set_num_threads(threads)
            case = {"replace": replace, "batch_size": 8_000, "seed": 0}
            epochs.append([b.e_id for b in NeighborLoader(data, [10, -1], **case)])
    finally:
        torch.set_num_threads(1)
    assert epochs[0][0].numel() > 2**15
    assert_same(epochs[1:], epochs[:1] * 2)


@pytest.mark.device
def test_python_threads_may_sample_one_loader_at_once():
    loader, made = NeighborLoader(graph(300, 3_000), [-1, -1], device=DEVICE), []
    expected = loader(range(30))
    threads = [
        threading.Thread(target=lambda: made.extend([loader(range(30)) for _ in range(3)]))
        for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(made, [expected] * 9)
