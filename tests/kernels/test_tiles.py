"""Rows, samples and padding that begin and end anywhere within the collate kernel's tiles."""

import pytest
import scipy.sparse
import torch
from oracle import DEVICE, assert_same, pyg_batch, torch_batch
from torch.utils.data import TensorDataset
from torch_geometric.data import Data
from torch_geometric.utils import to_dense_adj

pytestmark = pytest.mark.triton


@pytest.fixture
def target():
    return {"backend": "triton", "device": DEVICE}


def graph(nodes, edges, **widths):
    fields = {key: torch.randn(nodes, width) for key, width in widths.items()}
    return Data(edge_index=torch.randint(max(nodes, 1), (2, edges)), num_nodes=nodes, **fields)


@pytest.mark.parametrize("widths", [(2, 3, 37, 129), (2_047, 2_049, 40_001), (3, 70_001)], ids=str)
def test_rows_of_unlike_widths_share_one_group(pack, widths):
    dataset = TensorDataset(*(torch.randn(5, width) for width in widths))
    store = pack(dataset)
    for size in (1, 3, max(100_000 // max(widths), 2)):
        indices = torch.randint(5, (size,))
        assert_same(store.collate(indices), torch_batch(dataset, indices))


@pytest.mark.parametrize("width", [4, 16, 37])
def test_one_hot_rows_are_found_by_their_places(pack, width):
    rows, indices = torch.eye(width)[torch.randint(width, (50,))], torch.randint(50, (700,))
    store = pack(rows, copy=True)
    assert store.nbytes < rows.nbytes / 8
    assert_same(store.collate(indices), rows[indices])


def test_a_tile_may_span_hundreds_of_empty_and_tiny_graphs_or_lie_inside_one(pack):
    graphs = [
        graph(*sizes, x=3, pos=37) for sizes in ((0, 0), (1, 0), (1, 1), (2, 3), (700, 1_500))
    ]
    store = pack(graphs)
    for indices in (
        [3, *[0] * 700, 2, *[0] * 129, 3, 0],
        [*[0] * 300, 4, *[1] * 300, 4, *[2] * 513],
        torch.randint(4, (1_500,)).tolist(),
        [0, 0],
    ):
        assert_same(store.collate(indices), pyg_batch(graphs, indices))


def test_a_row_wider_than_a_tile_gives_its_node_one_entry_of_batch(pack):
    graphs = [graph(nodes, 2, x=5_001) for nodes in (1, 3, 2)]
    assert_same(pack(graphs).collate([2, 0, 1, 1]), pyg_batch(graphs, [2, 0, 1, 1]))


def test_the_edges_of_a_dense_adjacency_may_fill_many_tiles_or_few_places(pack):
    graphs = [graph(*sizes, x=1) for sizes in ((130, 9_000), (1, 1), (40, 0), (97, 300), (3, 20))]
    store = pack(graphs, dense=True)
    for indices in ([0, 1, 2, 3], [3, 0], [4, 1] * 400):
        stock = pyg_batch(graphs, indices)
        assert_same(store.collate(indices).adj, to_dense_adj(stock.edge_index, stock.batch))


@pytest.mark.parametrize(("width", "density"), [(3, 0.5), (4_096, 1.0), (20_011, 0.1)])
def test_so_may_the_values_of_a_sparse_matrix(pack, width, density):
    matrix = scipy.sparse.random(6, width, density, "csr", "float32", 0)
    indices = torch.randint(6, (max(5_000 // width, 3),))
    assert_same(pack(matrix).collate(indices), torch.from_numpy(matrix.toarray())[indices])
