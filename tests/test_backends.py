import os
import subprocess
import sys

import pytest
import torch
from oracle import DEVICE

import fastbatch
from fastbatch import backends


def test_import_loads_nothing_heavy():
    code = """
import sys, torch
before = set(sys.modules)
import fastbatch
list(fastbatch.Loader((torch.ones(4), list("abcd")), 2, shuffle=True))
heavy = ("triton", "torch_geometric", "lightning", "numpy", "torch._dynamo", "sympy")
loaded = [name for name in set(sys.modules) - before if name.startswith(heavy)]
print(loaded, torch.cuda.is_initialized())
"""
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == "[] False\n"


def test_triton_refuses_the_cpu_unless_it_is_simulated(monkeypatch):
    for name in {"TRITON_INTERPRET", "PTXSIM"} & set(os.environ):
        monkeypatch.delenv(name)
    with pytest.raises(ValueError, match="cannot serve device cpu"):
        fastbatch.pack(torch.ones(1), backend="triton")


@pytest.mark.skipif(DEVICE == "cuda", reason="needs a machine with no GPU")
def test_asking_for_a_missing_gpu_names_auto():
    with pytest.raises(RuntimeError, match='device="auto"'):
        fastbatch.pack(torch.ones(1), device="cuda")


@pytest.mark.triton
@pytest.mark.parametrize("broken", ["probe", "Collator"])
def test_where_triton_cannot_run_torch_serves_with_one_warning(broken, monkeypatch, recwarn):
    def fail(*arguments):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(f"fastbatch.kernels.gpu.{broken}", fail)
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setitem(backends._DEFAULTS, DEVICE, "triton")
    for _ in range(2):
        loader = fastbatch.Loader(torch.arange(3), 3, device=DEVICE)
        assert (loader.store.backend, next(iter(loader)).tolist()) == ("torch", [0, 1, 2])
    (warning,) = [w for w in recwarn if "Triton cannot run" in str(w.message)]
    assert "C compiler" in str(warning.message)
    with pytest.raises(RuntimeError, match=r"C compiler.*backend=None"):
        fastbatch.pack(torch.arange(3), device=DEVICE, backend="triton")
