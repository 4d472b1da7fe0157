"""Every warning is about time or memory. What would give a wrong result raises instead."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
# Each function that warns, and what it costs the user. The batches are right in every case.
WARNINGS = {
    "store/adapter.py: ignore_workers": "time: no workers are started",
    "pipeline/workers.py: batches": "time: no workers are started",
    "base/backends.py: start": "time: the torch backend stands in for Triton",
    "base/backends.py: warn_of_no_extension": "time: there is no C++ extension",
    "store/building.py: warn_of_python": "time: a transform runs in Python",
    "capturing/steps.py: _give_up": "time: the step runs eagerly",
    "formats/folders.py: checked": "memory: a save that was cut short has left files",
    "pipeline/feed.py: follow_edits": "time: the dataset is packed again in each epoch",
    "pipeline/shard_draws.py: now": "time: the training waits for each shard",
    "sources/map_style.py: _object": "memory: samples that overlap are stored one by one",
    "integrations/serving/iterators.py: iterator_for": "time: the stock loader makes a pass",
    "integrations/serving/iterators.py: _look": "time: the stock loader makes the rest of a pass",
    "integrations/serving/iterators.py: _from_stock": "time: the stock loader makes a batch",
    "integrations/serving/patch.py: _iterator": "time: the stock loader makes all passes",
}


def functions_that_warn():
    for folder in ROOT / "fastbatch", ROOT / "kernels":
        for path in folder.rglob("*.py"):
            tree = ast.parse(path.read_text())
            for node in tree.body:
                for part in node.body if isinstance(node, ast.ClassDef) else [node]:
                    calls = (n.func for n in ast.walk(part) if isinstance(n, ast.Call))
                    name = getattr(part, "name", "the module")
                    if name != "warn" and "warn" in map(_name, calls):
                        yield f"{path.relative_to(folder).as_posix()}: {name}"


def _name(function):
    return getattr(function, "attr", None) or getattr(function, "id", "")


def test_these_are_all_the_warnings():
    assert set(functions_that_warn()) == set(WARNINGS)
