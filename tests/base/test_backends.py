import os
import subprocess
import sys

import pytest
import torch
from oracle import DEVICE

import fastbatch
from fastbatch.base import backends


@pytest.mark.device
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


def raising(error):
    def fail(*arguments):
        raise error

    return fail


@pytest.mark.triton
@pytest.mark.parametrize(
    "error",
    [
        ModuleNotFoundError("No module named 'triton'"),
        subprocess.CalledProcessError(1, "gcc"),
        PermissionError(13, "Permission denied", ".triton"),
        AssertionError("libcuda.so cannot found!"),
        RuntimeError("Triton Error [CUDA]: device kernel image is invalid"),
        type("PTXASError", (Exception,), {})("Value 'sm_37' is not defined"),
    ],
    ids=repr,
)
def test_each_thing_that_triton_may_lack_falls_back(error, monkeypatch):
    monkeypatch.setattr("fastbatch.kernels.gpu.probe", raising(error))
    monkeypatch.setattr(backends, "_warned", set())
    monkeypatch.setitem(backends._DEFAULTS, DEVICE, "triton")
    with pytest.warns(UserWarning, match=f"Triton cannot run.*{type(error).__name__}"):
        assert fastbatch.pack(torch.arange(3), device=DEVICE).backend == "torch"


@pytest.mark.triton
def test_an_old_triton_falls_back(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.1.0")
    monkeypatch.setattr(backends, "_triton_kernels", backends._triton_kernels.__wrapped__)
    monkeypatch.setitem(backends._DEFAULTS, DEVICE, "triton")
    with pytest.warns(UserWarning, match=r"it is 3\.1\.0, and 3\.4 or newer"):
        assert fastbatch.pack(torch.arange(3), device=DEVICE).backend == "torch"


@pytest.mark.triton
@pytest.mark.parametrize("broken", ["probe", "Collator"])
@pytest.mark.parametrize(
    "error",
    [
        getattr(torch, "AcceleratorError", RuntimeError)("CUDA error: no kernel image is there"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("Triton Error [CUDA]: unspecified launch failure"),
        RuntimeError("CUDA error: misaligned address\nframe #4: 0x7f (in /usr/lib/libcuda.so.1)"),
        torch.OutOfMemoryError("CUDA out of memory"),
        KeyError("a bug"),
    ],
    ids=repr,
)
def test_any_other_error_is_raised_as_it_is(broken, error, monkeypatch):
    monkeypatch.setattr(f"fastbatch.kernels.gpu.{broken}", raising(error))
    monkeypatch.setitem(backends._DEFAULTS, DEVICE, "triton")
    with pytest.raises(type(error)) as caught:
        fastbatch.pack(torch.arange(3), device=DEVICE)
    assert caught.value is error
