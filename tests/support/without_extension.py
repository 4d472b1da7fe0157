"""`pytest -p without_extension` runs tests as on a machine that had no compiler."""

import sys

sys.modules["_fastbatch_cpu"] = None
