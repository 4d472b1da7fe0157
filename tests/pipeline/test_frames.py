"""Python is most of a small batch's time, so each path has a limit on its calls."""

import statistics
import sys

import pytest
import torch
from torch_geometric.data import Data

from fastbatch import Loader, ShardLoader

ROWS = torch.rand(200, 4), torch.arange(200)
GRAPHS = [
    Data(x=torch.rand(n, 3), edge_index=torch.randint(n, (2, 2 * n)), y=torch.tensor([1]))
    for n in [3, 4, 5, 9] * 50
]
PATHS = {
    "rows": (2, lambda: Loader(ROWS, 8, True)),
    "graphs": (4, lambda: Loader(GRAPHS, 8, True)),
    "a budget": (9, lambda: Loader(GRAPHS, 8, True, max_nodes=40)),
    "padded": (22, lambda: Loader(GRAPHS, 8, True, max_nodes=40, pad=True)),
    "sharded rows": (9, lambda: ShardLoader([0, 1], 8, True, load=lambda key: ROWS)),
}


def frames_of_next(batches):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        next(batches)
    finally:
        sys.setprofile(None)
    return events.count("call")


@pytest.mark.extension
@pytest.mark.skipif(
    torch.cuda.is_available() or torch.__version__ < "2.8", reason="these add calls of their own"
)
@pytest.mark.parametrize("path", PATHS)
def test_a_batch_takes_no_more_python_frames_than_this(path):
    most, make = PATHS[path]
    next(batches := iter(make()))
    assert 0 < statistics.median(frames_of_next(batches) for _ in range(9)) <= most
