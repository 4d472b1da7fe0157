"""Runs a script of ranks/ in several real processes, which talk by gloo on this machine."""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent


def run_ranks(count, script, folder, *arguments, killed=False):
    """Return what each rank wrote to `folder`/RANK.json. With `killed`, the run must die."""
    paths = [str(HERE.parents[1]), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "CUDA_VISIBLE_DEVICES": ""}
    launch = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*launch, HERE / "ranks" / f"{script}.py", folder, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "SIGKILL" in result.stderr if killed else result.returncode == 0, result.stderr
    return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


def report(folder, seen, kill=False):
    """In a rank: write down what it saw, and end."""
    import torch.distributed as dist

    Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(seen))
    dist.barrier()
    if kill:
        os.kill(os.getpid(), 9)
    os._exit(0)  # the gloo of torch 2.4 can hang in destroy_process_group
