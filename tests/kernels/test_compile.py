import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
OTHERS = [pytest.param(a, marks=pytest.mark.slow) for a in ("sm_75", "sm_80", "sm_100", "gfx942")]


@pytest.mark.triton
@pytest.mark.parametrize("arch", ["sm_90", *OTHERS])
def test_the_kernels_compile_with_no_spills(arch):
    paths = [str(TESTS.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, TESTS / "support/compile_kernels.py", arch]
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [[0, 0]] * 21
