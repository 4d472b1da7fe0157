"""The examples in the docstrings and in the README run as written."""

import doctest
import inspect
import re
from pathlib import Path

import pytest
import torch

import fastbatch


@pytest.mark.parametrize("name", fastbatch.__all__)
def test_docstring_examples(name):
    scope = {"fastbatch": fastbatch, "torch": torch}
    item, runner = getattr(fastbatch, name), doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(item, name, inspect.getmodule(item), scope):
        runner.run(test)
    assert runner.tries > 0
    assert runner.failures == 0


def test_the_readme_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    blocks, scope = re.findall(r"```python\n(.*?)```", readme, re.DOTALL), {}
    for block in blocks:
        exec(block, scope)
    assert scope["batch"].num_graphs > 0
