"""The C++ kernel moves short runs in whole blocks. None may leave its column or its output."""

import ctypes
import mmap
import sys

import pytest
import torch

from fastbatch.kernels import cpu, reference
from fastbatch.kernels.table import Column, Conversion, Kind, Table

pytestmark = [pytest.mark.extension, pytest.mark.skipif(sys.platform == "win32", reason="mprotect")]
# Around the blocks' sizes and the limits on runs; then one at each distance from the column's end.
COUNTS = [*range(40), 63, 64, 65, 95, 96, 97, 128, 1_024, 1_025, 16_385, *[1, 0, 2] * 35]


def before_a_wall(tensor):
    """A copy that ends where memory does: one byte more, read or written, is a crash."""
    size = -(-tensor.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    wall = ctypes.c_void_p(memory.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(wall, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def table(dtype):
    counts = torch.tensor([0, *COUNTS])
    offsets = torch.stack([counts, counts % 7], 1).cumsum(0)

    def data(*shape):
        return before_a_wall(torch.randint(100, shape, dtype=dtype))

    total, moments = sum(COUNTS), torch.rand(2, 3) + 1
    columns = (
        Column("plain", data(total), 0),
        Column("rows", data(total, 3), 0),
        Column("shifted", data(2, total), 0, dim=1, shifts=(1,)),
        Column("bipartite", data(2, total), 0, dim=1, shifts=(1, 0)),
        Column("pairs", data(total, 2), 0, shifts=(1,)),
        Column("converted", data(total, 3), 0, convert=Conversion(torch.float32, moments)),
        Column("batch", torch.empty(0, dtype=torch.int64), 0, kind=Kind.BATCH),
    )
    return Table(columns, offsets, cpu.HOST)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16, torch.int32, torch.int64], ids=str)
def test_no_run_reads_past_its_column_or_writes_past_its_output(dtype):
    packed = table(dtype)
    ours, plain = cpu.Collator(packed), reference.Collator(packed)
    for last in range(len(COUNTS)):
        indices = torch.cat([torch.randperm(len(COUNTS)), torch.tensor([last])])
        expected, _ = plain.collate(indices)
        out = [before_a_wall(torch.full_like(tensor, 111)) for tensor in expected]
        torch.testing.assert_close(ours.collate(indices, out)[0], expected, rtol=0, atol=0)
