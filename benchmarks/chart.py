"""The README's chart, from the JSON of `make bench`.

python -m benchmarks.chart docs/performance.json docs/speed.svg
"""

from __future__ import annotations

import json
import sys
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.epochs import EPOCH

BARS = {
    "Stock": ("Stock DataLoader", "#b8b8b8"),
    "By hand": ("Vectorized torch, by hand", "#6f8fb0"),
    "fastbatch": ("fastbatch", "#d9480f"),
}


def main(source: Path, target: Path) -> None:
    report = json.loads(source.read_text())
    rows = next(table["rows"] for table in report["tables"] if table["title"] == EPOCH)
    figure = Figure(figsize=(8, 3), layout="constrained")
    axes = figure.subplots()
    for i, (column, (label, colour)) in enumerate(BARS.items()):
        times = [1e3 * row[column]["median"] for row in rows]
        axes.bar(
            [x + 0.27 * (i - 1) for x in range(len(rows))], times, 0.27, label=label, color=colour
        )
    axes.set_xticks(range(len(rows)), [row["Dataset"] for row in rows], fontsize=9)
    axes.set(yscale="log", ylabel="ms for a shuffled epoch\n(log scale; lower is better)")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(report["machine"], fontsize=9)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fastbatch"}):
        figure.savefig(target, metadata={"Date": None} if target.suffix == ".svg" else None)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
