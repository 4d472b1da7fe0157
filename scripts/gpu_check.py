"""`make gpu-check`: everything that only a real GPU can show, offline, in under 8 minutes.

Each step has a process and a time limit of its own, so one failure hides no later step. The report
is rewritten after each, in `$OUT` or else in `results/`. With no CUDA, the same steps run on the
CPU, which checks this script and nothing about GPUs.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
NEEDED = ("torch", "triton", "torch_geometric", "nanobind", "scikit_build_core", "pytest", "pip")
DESCRIBE = """
import sys, torch
from importlib.metadata import version
print("GPU:", torch.cuda.get_device_name() if torch.cuda.is_available() else "none")
print("Python", sys.version.split()[0], "torch", torch.__version__, "CUDA", torch.version.cuda,
      "Triton", version("triton"), "PyG", version("torch_geometric"))
"""
LOG_LINES = 600
GRACE_SECONDS = 4


class Step(NamedTuple):
    name: str
    seconds: int  # on a GPU machine; with the 25 s to describe it and the grace, under 480 in all
    arguments: list[str]  # of Python


def steps(site: str, device: str) -> list[Step]:
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    # Compiling kernels is most of the suite's time, and uses one core a process.
    workers = ["-n", str(min(os.cpu_count() or 1, 12))] if importlib.util.find_spec("xdist") else []
    return [
        Step("Build", 70, ["-m", "pip", "install", "--quiet", *offline, "--target", site, "."]),
        Step("Test suite", 200, [*pytest, *workers, "-m", "not large and not sync"]),
        Step("Nothing waits for the GPU", 30, [*pytest, "-m", "sync"]),
        Step("The whole step in a CUDA graph", 20, ["-m", "examples.cuda_graph"]),
        Step("More than 2^31 elements", 40, [*pytest, "-m", "large"]),
        Step(
            "Benchmarks",
            60,
            ["-m", "benchmarks.run", "--quick", "--device", device, "--only", "micro", "epochs"],
        ),
    ]


def run(arguments: list[str], seconds: float, environment: dict[str, str]) -> tuple[str, str]:
    """Return the outcome and the output of one Python process."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            code = process.wait(seconds)
            outcome = "passed" if code == 0 else f"FAILED with status {code}"
        except subprocess.TimeoutExpired:
            outcome = f"FAILED: stopped after {seconds:.0f} s"
            os.killpg(process.pid, signal.SIGINT)  # pytest then prints the failures so far
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
                process.wait()
        log.seek(0)
        return outcome, log.read()


def run_all(plan: list[Step], report: Path, head: str, environment: dict[str, str]) -> bool:
    """Run every step, keep `report` up to date, and return whether all passed."""
    summary, details = [], []
    for step in plan:
        start = time.monotonic()
        outcome, output = run(step.arguments, step.seconds, environment)
        summary.append(f"- {step.name}: {outcome} ({time.monotonic() - start:.0f} s)")
        tail = "\n".join(output.splitlines()[-LOG_LINES:])
        details.append(f"## {step.name}\n\n```\n{tail}\n```")
        report.write_text("\n\n".join([head, "\n".join(summary), *details]) + "\n")
        print(tail, summary[-1], sep="\n", flush=True)
    print("", head, "", *summary, f"\nThe report is {report}", sep="\n")
    return not any("FAILED" in line for line in summary)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--can-run", action="store_true", help="only look for the packages")
    options = parser.parse_args()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        print(f"{sys.executable} lacks {', '.join(missing)}.")
    if options.can_run or missing:
        return int(bool(missing))
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PTXSIM")}
    # cmake and ninja may be packages of this Python.
    folders = [environment.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    environment.update(PATH=os.pathsep.join(folders), PYTHONUNBUFFERED="1")
    outcome, machine = run(["-c", DESCRIBE], 25, environment)
    on_gpu = "GPU: none" not in machine  # if in doubt, the steps will tell
    title = "on a GPU" if on_gpu else "on the CPU: this shows nothing about GPUs"
    if outcome != "passed":
        title = f"on an unknown device: asking torch {outcome}"
    report = Path(os.environ.get("OUT") or ROOT / "results").resolve() / "gpu-check.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        paths = [site, *filter(None, [environment.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        plan = steps(site, "cuda" if on_gpu else "cpu")
        if not on_gpu:  # Triton's interpreter is slow
            plan = [step._replace(seconds=10 * step.seconds) for step in plan]
        head = f"# gpu-check {title}\n\n{machine.strip()}"
        return 0 if run_all(plan, report, head, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
