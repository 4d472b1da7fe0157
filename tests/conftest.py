import functools
import importlib.util
import os
import sys
import zlib

import pytest
import torch
from torch.torch_version import TorchVersion

# Triton reads this when it is imported, and PyG may import it.
if not torch.cuda.is_available() and os.environ.get("PTXSIM") != "1":
    os.environ["TRITON_INTERPRET"] = "1"

from oracle import DEVICE

import fastbatch
from examples import data
from fastbatch.base import backends
from fastbatch.integrations.serving import costs
from fastbatch.kernels.extension import WHY_ABSENT

# transformers would take the checkout's folder `kernels` for the package of that name.
sys.modules["kernels"] = None

# By its version alone, so that a kernel that fails to import fails its tests.
HAS_TRITON = importlib.util.find_spec("triton") is not None and (
    TorchVersion(importlib.import_module("triton").__version__) >= backends._OLDEST_TRITON
)
torch.set_num_threads(1)

TARGETS = [
    pytest.param({"backend": "cpu", "device": "cpu"}, id="cpu", marks=pytest.mark.extension),
    pytest.param({"backend": "torch", "device": DEVICE}, id="torch", marks=pytest.mark.device),
    pytest.param({"backend": "triton", "device": DEVICE}, id="triton", marks=pytest.mark.triton),
]


def pytest_addoption(parser):
    parser.addoption("--part", default="0/1", help="I/N runs every Nth test, without pytest-xdist")
    parser.addoption("--once", help="runs one case of each test that has this marker, or of all")
    parser.addoption("--sample", type=int, default=1, help="runs one in N slow or triton tests")
    parser.addoption("--cases", type=int, help="runs at most N of each test outside tests/kernels")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if marker := config.getoption("once"):
        cases = {}
        for item in items:
            once = marker == "all" or item.get_closest_marker(marker)
            cases.setdefault(item.nodeid.partition("[")[0] if once else item.nodeid, []).append(
                item
            )
        # By the name, so that the backends take turns, and a new test changes no other's case.
        items[:] = [own[zlib.crc32(name.encode()) % len(own)] for name, own in cases.items()]
    if most := config.getoption("cases"):
        cases = {}
        for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
            cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
        chosen = {item for own in cases.values() for item in own[:most]}
        items[:] = [item for item in items if item in chosen or item.path.parent.name == "kernels"]
    sampled = (item for item in items if {"slow", "triton"} & {m.name for m in item.iter_markers()})
    every = config.getoption("sample")
    left_out = {item for item in sampled if zlib.crc32(item.nodeid.encode()) % every}
    items[:] = [item for item in items if item not in left_out]
    part, parts = map(int, config.getoption("part").split("/"))
    items[:] = items[part::parts]


def pytest_runtest_setup(item):
    if item.get_closest_marker("triton") and not HAS_TRITON:
        pytest.skip("Triton is absent or too old")
    if item.get_closest_marker("extension") and WHY_ABSENT:
        pytest.skip("needs the C++ extension")
    if item.get_closest_marker("cuda") and DEVICE != "cuda":
        pytest.skip("needs a GPU, or cudasim: make test-cuda")


@pytest.fixture(params=TARGETS)
def target(request):
    """The options that select each backend in turn."""
    return request.param


@pytest.fixture
def pack(target):
    return functools.partial(fastbatch.pack, **target)


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    torch.set_flush_denormal(False)  # the code that torch 2.4 compiles turns it on
    yield
    fastbatch.use(None)
    fastbatch.unregister()
    fastbatch.pyg.unregister()


@pytest.fixture
def tiny_passes_are_served(monkeypatch):
    """`register` would leave a few samples in several parts to the stock loader."""
    monkeypatch.setattr(costs, "_SMALL_LOOK", 100)


@pytest.fixture
def real():
    """Loads a real dataset, or skips."""

    def load(name, **options):
        if not data.has_real(name):
            pytest.skip(f"{name} is not in FASTBATCH_DATA, by default ../shared/data")
        if name in ("esol", "lipo"):
            pytest.importorskip("rdkit")
        return data.real(name, **options)

    return load


@pytest.fixture
def ptxsim():
    if os.environ.get("PTXSIM") != "1":
        pytest.skip("needs PYTHONPATH=tools pytest -p ptxsim")
    return importlib.import_module("ptxsim")


@pytest.fixture
def cudasim():
    if os.environ.get("CUDASIM") != "1":
        pytest.skip("needs cudasim: make test-cuda, with no GPU")
    return importlib.import_module("cudasim")
