"""What the collate kernel costs, as ptxsim counts it. No test here looks at a time."""

import pytest

from benchmarks import batches, instructions
from examples import data

pytestmark = pytest.mark.triton
CASES = {case.name: case for case in batches.CASES}
# The most warp instructions for each byte, sectors read and written, and loads in a chain.
LIMITS = {
    "NCI1": (0.17, 11_000, 24_000, 3),
    "Graphs with 37 floats a node": (0.18, 27_000, 24_000, 3),
    "Graphs with 3 floats a node": (0.22, 4_800, 6_700, 3),
    "Rows of 37 floats": (0.15, 44_000, 20_000, 3),
    "NCI1 with `dense=True`": (0.10, 300_000, 270_000, 7),
    "Crop, flip and normalize to 32 pixels": (0.16, 310_000, 54_000, 4),
    "Crop, flip and normalize to 224 pixels": (0.16, 2_100_000, 330_000, 4),
    "Rotated and jittered points": (0.35, 62_000, 49_000, 3),
    "Rows of 16 floats": (0.10, 14_000, 9_000, 3),
    "Rows of 256 floats": (0.10, 160_000, 140_000, 3),
    "Graphs with 128 floats a node": (0.16, 71_000, 70_000, 3),
    "Text": (0.17, 6_200, 13_000, 2),
    "NCI1 with `pad=True`": (0.19, 13_000, 26_000, 4),
    "Graphs with a CSR adjacency": (0.19, 13_000, 14_000, 3),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.torchvision] * ("pixels" in n)) for n in LIMITS]
)
def test_each_path_stays_within_its_limits(ptxsim, name):
    if "NCI1" in name and not data.has_real("NCI1"):
        pytest.skip("NCI1 is not in FASTBATCH_DATA")
    if CASES[name].needs:
        pytest.importorskip(CASES[name].needs)
    per_byte, launch = instructions.counted(ptxsim, CASES[name])
    most, read, written, chain = LIMITS[name]
    assert per_byte <= most
    assert launch.sectors_read <= read and launch.sectors_written <= written
    assert launch.longest_chain <= chain
    assert launch.spills == 0 and launch.registers <= 96


def test_every_path_has_limits():
    assert len(LIMITS) == len(batches.CASES)


@pytest.mark.parametrize("width", [6, 17, 127])
def test_other_widths_are_cheap_too(ptxsim, width):
    assert instructions.counted(ptxsim, batches.rows(width)).per_byte <= 0.16
    assert instructions.counted(ptxsim, batches.graphs(width)).per_byte <= 0.18
