"""torch's loader under `register()`, frames, text, pairs of graphs and windows."""

from __future__ import annotations

import functools
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import torch
from pyarrow import parquet
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, TensorDataset, random_split

import fastbatch
from benchmarks.measure import Timing, drain, peak_extra_bytes, print_table, race

Work = Callable[[], Any]
BATCH = 128
PAD_VALUES = {"input_ids": 0, "labels": -100}


def _pair(
    name: str, theirs: Work, ours: Work, device: torch.device, rounds: int
) -> tuple[str, Timing, Timing]:
    first, second = race({"theirs": theirs, "ours": ours}, device, rounds).values()
    return name, first, second


def _registered(rows: TensorDataset, device: torch.device, rounds: int) -> Iterator[list[object]]:
    """The stock loader is of a subclass that keeps torch's own iterators."""
    cases = {
        "`TensorDataset`": rows,
        "80% of it, by `random_split`": random_split(rows, [0.8, 0.2])[0],
    }
    for name, dataset in {**cases, "A list of its samples": list(rows)}.items():  # type: ignore[call-overload]
        loader = DataLoader(dataset, BATCH, shuffle=True)
        stock = type("Stock", (DataLoader,), {"_get_iterator": vars(DataLoader)["_get_iterator"]})(
            dataset, BATCH, shuffle=True
        )
        with fastbatch.register():
            assert fastbatch.status(loader) and not fastbatch.status(stock)
            _, theirs, ours = _pair(
                name,
                functools.partial(drain, stock),
                functools.partial(drain, loader),
                device,
                rounds,
            )
        yield [name, theirs, ours, f"{theirs.over(ours).median:.1f}x"]


def _frames(rows: TensorDataset, device: torch.device, rounds: int) -> Iterator[list[object]]:
    x, y = (tensor.numpy() for tensor in rows.tensors)
    columns = {f"x{i}": x[:, i].copy() for i in range(x.shape[1])}
    for library, frame in ("pandas", pd.DataFrame), ("polars", pl.DataFrame):
        table = frame({**columns, "y": y})
        cases = {
            "a matrix and a series": ((x, y), (table[list(columns)], table["y"])),
            "alone": ({**columns, "y": y}, table),
        }
        for name, pair in cases.items():
            epochs = (
                functools.partial(drain, fastbatch.Loader(data, BATCH, True, device=device))
                for data in pair
            )
            _, arrays, ours = _pair(name, next(epochs), next(epochs), device, rounds)
            yield [f"{library}, {name}", arrays, ours, f"{ours.over(arrays).median:.2f}"]


def _conversions(count: int, folder: str) -> Iterator[tuple[str, Work, Any]]:
    """A table as each library reads it from one Parquet file, and its own way to arrays.

    For Hugging Face that is Arrow's, since its own `with_format("numpy")[:]` is far slower.
    """
    generator, path = np.random.default_rng(0), f"{folder}/rows.parquet"
    features = [f"x{i}" for i in range(16)]
    columns = {name: generator.random(count, np.float32) for name in features}
    parquet.write_table(
        pa.table({**columns, "y": generator.integers(26, size=count)}),
        path,
        row_group_size=count // 8,
    )
    frame, polars, table = pd.read_parquet(path), pl.read_parquet(path), parquet.read_table(path)
    yield "pandas, columns", lambda: {key: frame[key].to_numpy() for key in frame}, frame
    x, y = frame[features], frame["y"]
    yield "pandas, a matrix", lambda: (np.ascontiguousarray(x.to_numpy()), y.to_numpy()), (x, y)
    yield "polars, columns", lambda: {each.name: each.to_numpy() for each in polars}, polars
    some = polars.select(features)
    yield (
        "polars, a matrix",
        lambda: (some.to_numpy(order="c"), polars["y"].to_numpy()),
        (some, polars["y"]),
    )
    yield (
        "Arrow, columns",
        lambda: {key: table[key].to_numpy() for key in table.column_names},
        table,
    )
    datasets.Dataset(datasets.table.InMemoryTable(table)).save_to_disk(f"{folder}/rows")
    rows = datasets.load_from_disk(f"{folder}/rows")
    mapped = rows.data.table
    yield (
        "Hugging Face, columns",
        lambda: {key: mapped[key].to_numpy() for key in rows.column_names},
        rows.with_format("torch"),
    )
    lists = pa.FixedSizeListArray.from_arrays(generator.random(16 * count, np.float32), 16)
    datasets.Dataset(
        datasets.table.InMemoryTable(pa.table({"x": lists, "y": table["y"]}))
    ).save_to_disk(f"{folder}/lists")
    nested = datasets.load_from_disk(f"{folder}/lists")
    whole = nested.data.table
    yield (
        "Hugging Face, lists of 16",
        lambda: (whole["x"].combine_chunks().flatten().to_numpy(), whole["y"].to_numpy()),
        nested.with_format("torch"),
    )


def _packing(count: int, device: torch.device, rounds: int) -> Iterator[list[object]]:
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder:
        for name, convert, data in _conversions(count, folder):
            _, theirs, ours = _pair(
                name,
                convert,
                functools.partial(fastbatch.pack, data, device=device),
                device,
                rounds,
            )
            yield [name, theirs, ours, f"{ours.over(theirs).median:.2f}"]


def _text(count: int, device: torch.device, rounds: int) -> Iterator[list[object]]:
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]  # see docs/development.md
    import tokenizers  # noqa: PLC0415
    import transformers  # noqa: PLC0415

    generator = np.random.default_rng(0)
    ids = [
        generator.integers(9, size=int(n) + 1).tolist()
        for n in generator.lognormal(4.5, 0.8, count)
    ]
    samples = [
        {"input_ids": each, "attention_mask": [1] * len(each), "labels": each} for each in ids
    ]
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0}, "[PAD]"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorForTokenClassification(tokenizer)
    store = fastbatch.pack(samples, pad_values=PAD_VALUES, device=device)
    assert all(
        torch.equal(store.collate(range(32))[key].cpu(), value)
        for key, value in collator(samples[:32]).items()
    )
    loaders: dict[str, Any] = {
        "transformers' collator, batches of 32": DataLoader(samples, 32, True, collate_fn=collator),  # type: ignore[arg-type]
        "`pad_values`": fastbatch.Loader(store, 32, True),
        "With `group_by_length`": fastbatch.Loader(store, 32, True, group_by_length=True),
        "With `max_tokens=8192` too": fastbatch.Loader(
            store, 512, True, max_tokens=8192, group_by_length=True
        ),
    }
    times = race(
        {name: functools.partial(drain, each) for name, each in loaders.items()}, device, rounds
    )
    for name, loader in loaders.items():
        padding = 1 - sum(map(len, ids)) / sum(batch["input_ids"].numel() for batch in loader)
        yield [
            name,
            f"{padding:.1%}",
            times[name],
            f"{next(iter(times.values())).over(times[name]).median:.0f}x",
        ]


class _Windows(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, tokens: Tensor) -> None:
        self.tokens = tokens

    def __len__(self) -> int:
        return len(self.tokens) - 256

    def __getitem__(self, i: int) -> tuple[Tensor, Tensor]:
        return self.tokens[i : i + 256], self.tokens[i + 1 : i + 257]


def _memory(graphs: Any, count: int) -> Iterator[list[object]]:
    def row(name: str, size: int, work: Work, shared: int = 0) -> list[object]:
        added, peak = work().nbytes - shared, peak_extra_bytes(work)
        return [
            name,
            *("not measured" if n is None else f"{n / 1e6:.2f}" for n in (size, added, peak)),
        ]

    store, tokens = fastbatch.pack(graphs), torch.randint(50_000, (count,))
    (left, right), labels = torch.randint(len(store), (2, 20_000)), torch.rand(20_000)
    yield row(
        "20,000 pairs over a store of graphs",
        store.nbytes,
        lambda: fastbatch.pack((store.subset(left), store.subset(right), labels)),
        store.nbytes,
    )
    yield row(
        "A `Dataset` of inputs and targets, windows of 256 tokens",
        tokens.nbytes,
        lambda: fastbatch.pack(_Windows(tokens)),
    )


def run(rows: TensorDataset, graphs: Any, device: torch.device, rounds: int, quick: bool) -> None:
    count = 10_000 if quick else 1_000_000
    print_table(
        f"`fastbatch.register()`: an epoch of {len(rows):,} rows in batches of {BATCH}, in ms",
        ["Dataset", "Stock", "Registered", "Gain"],
        _registered(rows, device, rounds),
    )
    print_table(
        "An epoch of a `Loader` on those rows as a frame, in ms",
        ["Frame", "On its arrays", "On the frame", "Ratio"],
        _frames(rows, device, 3 * rounds),
    )
    print_table(
        f"Packing {count:,} rows of 16 floats and a label, in ms",
        ["Table", "The library's conversion", "`pack`", "Ratio"],
        _packing(count, device, rounds),
    )
    print_table(
        f"An epoch of {count // 50:,} texts of log-normal lengths",
        ["Loader", "Padding, of all tokens", "ms", "Gain"],
        _text(count // 50, device, min(rounds, 3)),
    )
    print_table(
        "Samples that share their data, in MB",
        ["Dataset", "The data", "Added by the store", "Peak while packing"],
        _memory(graphs, count // 2),
    )
