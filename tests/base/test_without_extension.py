"""With no C++ extension, batches and orders are the same, and there is one warning."""

import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import every_feature
import pytest
import torch
from oracle import assert_same

import fastbatch

ROOT = Path(__file__).parents[2]


def python(*arguments, **variables):
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": "", **variables}
    command = [sys.executable, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.extension
def test_every_feature_gives_the_same_results(tmp_path):
    store = fastbatch.pack(torch.arange(3), backend="cpu")
    (tmp_path / "store.pickle").write_bytes(pickle.dumps(store))
    python(every_feature.__file__, tmp_path)
    made, told, refusal = pickle.loads((tmp_path / "results.pickle").read_bytes())

    (tmp_path / "with").mkdir()
    assert_same(made, every_feature.results(tmp_path / "with") | {"pickle": torch.tensor([2, 0])})
    (warning,) = told
    assert re.search("no C\\+\\+ extension.*slower.*install a C\\+\\+17 compiler", warning)
    assert re.search('backend="cpu" is the C\\+\\+ extension.*backend=None', refusal)


def test_the_manuals_filter_silences_the_warning():
    (rule,) = re.findall('PYTHONWARNINGS="(.*?)"', (ROOT / "docs" / "install.md").read_text())
    script = "import sys; sys.modules['_fastbatch_cpu'] = None; import fastbatch"
    assert "<string>:1: UserWarning: fastbatch has no" in python("-c", script)
    assert "fastbatch" not in python("-c", script, PYTHONWARNINGS=rule)
