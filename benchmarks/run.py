"""`make bench`: prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse

import torch

from benchmarks import epochs, packing, pyg_cases, sampling, shards, static
from benchmarks.measure import machine
from examples import data


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--quick", action="store_true", help="fewer rounds, on less data")
    parser.add_argument(
        "--only",
        choices=["epochs", "pyg", "packing", "sampling", "shards", "static"],
        help="one group of tables",
    )
    options = parser.parse_args()
    torch.set_num_threads(1)
    names = ("MUTAG", "NCI1", "letter") if options.quick else (*data.GRAPH_SETS, "letter")
    datasets = {name: data.real(name) for name in names if data.has_real(name)}
    print(machine(options.device))
    if absent := [name for name in names if name not in datasets]:
        print(f"Not found in FASTBATCH_DATA: {', '.join(absent)}. Generated data stand in.")
        datasets["generated graphs"] = data.InMemory(data.random_graphs(4_000, features=37))
        datasets["generated rows"] = data.random_rows(20_000)
    rounds = 3 if options.quick else 11
    if options.only in (None, "epochs"):
        epochs.run(datasets, options.device, rounds)
    if options.only in (None, "pyg"):
        graphs = datasets["NCI1" if "NCI1" in datasets else "generated graphs"]
        pyg_cases.run(graphs, options.device, rounds, 256 if options.quick else 1_024)
    if options.only in (None, "packing"):
        packing.run(datasets, options.device, rounds, 1_000 if options.quick else 20_000)
    if options.only in (None, "sampling"):
        sampling.run(options.device, options.quick)
    if options.only in (None, "shards"):
        shards.run(options.device, options.quick)
    if options.only in (None, "static"):
        static.run(datasets, options.device, rounds, options.quick)


if __name__ == "__main__":
    main()
