"""What a batch costs the host on the Triton path, against PyG's and torch's collation of it.

    PYTHONPATH=tools python -m benchmarks.host    # with no GPU: kernels are not run
    python -m benchmarks.run --device cuda --only host

On a GPU the clock does not wait for the kernels, and the driver's time for a launch is included.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

import fastbatch
from benchmarks import peers
from benchmarks.measure import drain, print_table, race
from examples import data

HOST = torch.device("cpu")
Skip = Callable[[], AbstractContextManager[Any]]


def _loops(store: fastbatch.Store, size: int, graphs: bool) -> dict[str, Callable[[], Any]]:
    """Whole epochs of full batches, so that each bears its part of the shuffle."""
    sampler = fastbatch.Sampler(store, size, shuffle=True, drop_last=True)
    loader = functools.partial(fastbatch.Loader, store, shuffle=True)
    lists = [indices.tolist() for indices in sampler]
    loaders = {"`Loader`": loader(size, drop_last=True)}
    if graphs:
        loaders["`Loader`, padded"] = loader(size, drop_last=True, pad=True)
    return {
        "`Sampler` and `collate`": lambda: map(fastbatch.collate, sampler),
        **{name: each.__iter__ for name, each in loaders.items()},
        "`collate` of a list": lambda: map(fastbatch.collate, lists),
    }


def _rows(name: str, dataset: Any, device: torch.device, rounds: int, skip: Skip) -> Iterator[Any]:
    samples = list(dataset)
    graphs = not isinstance(samples[0], tuple)
    size, stock = 128 if graphs else 256, peers.stock_loader(dataset, 1).collate_fn
    store = fastbatch.use(dataset, device=device, backend="triton")
    batches = [[samples[i] for i in each.tolist()] for each in fastbatch.Sampler(store, size, True)]
    steps, loops = len(store) // size, _loops(store, size, graphs)
    contenders: dict[str, Any] = {
        key: functools.partial(lambda f: drain(f()), f) for key, f in loops.items()
    }
    contenders["stock"] = lambda: drain(map(stock, batches[:steps]))
    with skip():
        times = race(contenders, HOST, rounds)
    for key in loops:
        ours, theirs = (times[each].median / steps * 1e6 for each in (key, "stock"))
        gain = times["stock"].over(times[key])
        ratio = f"{gain.median:.0f}x ({gain.low:.0f}-{gain.high:.0f})"
        yield [f"{name}, batch {size}", key, f"{ours:.1f}", f"{theirs:,.0f}", ratio]


def run(
    datasets: dict[str, Any], device: torch.device, rounds: int, skip: Skip = contextlib.nullcontext
) -> None:
    print_table(
        "Host time of a batch on the Triton path, in us",
        ["Data", "Loop", "fastbatch", "Stock collation alone", "Gain"],
        (row for each in datasets.items() for row in _rows(*each, device, rounds, skip)),
    )


def main() -> None:
    ptxsim = importlib.import_module("ptxsim")
    ptxsim.install(arch=90)
    torch.set_num_threads(1)
    found = {name: data.real(name) for name in ("NCI1", "letter") if data.has_real(name)}
    if len(found) < 2:
        print("NCI1 or letter is not in FASTBATCH_DATA. Generated data stand in.")
        graphs = data.InMemory(data.random_graphs(4_000, features=37))
        found = {"generated graphs": graphs, "generated rows": data.random_rows(20_000)}
    run(found, HOST, 33, ptxsim.skip_execution)


if __name__ == "__main__":
    main()
