"""`make bench`: prints the tables of docs/performance.md, and saves them as JSON."""

from __future__ import annotations

import argparse
import importlib
import os
from pathlib import Path

import torch

from benchmarks import (
    captured,
    compact,
    edits,
    epochs,
    extension,
    files,
    growth,
    host,
    layouts,
    micro,
    neighbors,
    own_steps,
    packing,
    paths,
    pyg_cases,
    sampling,
    shards,
    static,
    transforms,
)
from benchmarks.measure import REPORT, machine
from examples import data

GROUPS = (
    *("epochs", "micro", "paths", "host", "pyg", "edits", "layouts", "compact", "packing"),
    *("growth", "sampling", "shards", "files", "static", "tables", "transforms", "extension"),
    *("captured", "neighbors", "recipes", "own_steps"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", type=torch.device)
    parser.add_argument("--quick", action="store_true", help="fewer rounds, on less data")
    parser.add_argument(
        "--only", choices=GROUPS, nargs="+", default=GROUPS, help="groups of tables"
    )
    parser.add_argument(
        "--match", default="", help="a regex for the rows of epochs, micro and paths"
    )
    parser.add_argument(
        "--json", type=Path, default=Path(os.environ.get("OUT") or "results", "bench.json")
    )
    options = parser.parse_args()
    device, quick, REPORT.pattern = options.device, options.quick, options.match
    torch.set_num_threads(1)
    names = ("MUTAG", "NCI1", "letter") if quick else (*data.GRAPH_SETS, "letter")
    datasets = {name: data.real(name) for name in names if data.has_real(name)}
    print(machine(device))
    if absent := [name for name in names if name not in datasets]:
        print(f"Not found in FASTBATCH_DATA: {', '.join(absent)}. Generated data stand in.")
        datasets["generated graphs"] = data.InMemory(data.random_graphs(4_000, features=37))
        datasets["generated rows"] = data.random_rows(20_000)
    rounds, graphs = (
        3 if quick else 11,
        datasets["NCI1" if "NCI1" in datasets else "generated graphs"],
    )
    rows = datasets["letter" if "letter" in datasets else "generated rows"]
    groups = {
        "epochs": lambda: epochs.run(datasets, device, rounds, quick),
        "micro": lambda: micro.run(device, rounds if quick else 2 * rounds - 1, quick),
        "paths": lambda: paths.run(device, rounds) if device.type == "cuda" else None,
        "host": lambda: host.run(datasets, device, rounds) if device.type == "cuda" else None,
        "captured": lambda: (
            captured.run(graphs, rows, device, rounds) if device.type == "cuda" else None
        ),
        "pyg": lambda: pyg_cases.run(graphs, device, rounds, 256 if quick else 1_024),
        "edits": lambda: edits.run(graphs, rows, rounds, quick),
        "layouts": lambda: layouts.run(datasets, device, rounds),
        "compact": lambda: compact.run(datasets, device, rounds, 1_000 if quick else 20_000),
        "packing": lambda: packing.run(datasets, device, rounds, 1_000 if quick else 20_000),
        "growth": lambda: growth.run(quick),
        "sampling": lambda: sampling.run(device, quick),
        "shards": lambda: shards.run(device, quick),
        "files": lambda: files.run(rounds, quick),
        "static": lambda: static.run(datasets, device, rounds, quick),
        "tables": lambda: importlib.import_module("benchmarks.tables").run(
            rows, graphs, device, rounds, quick
        ),
        "neighbors": lambda: neighbors.run(device, min(rounds, 5), quick),
        "extension": lambda: extension.run(rounds),
        "recipes": lambda: transforms.recipes(device, min(rounds, 5), quick),
        "own_steps": lambda: own_steps.run(device, rounds, quick),
        "transforms": lambda: transforms.run(device, rounds, quick),
    }
    for name in options.only:
        groups[name]()
        REPORT.save(options.json, device)
    if not REPORT.tables:
        hint = " --quick leaves out most datasets and cases." if quick else ""
        parser.error(f"No row matches {options.match!r}.{hint}")


if __name__ == "__main__":
    main()
