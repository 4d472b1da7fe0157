"""`make gpu-check`: everything that only a real GPU can show, offline, in under 8 minutes.

The steps that say the most come first. Each has processes and a time limit of its own, so one
failure hides no later step. The report is rewritten after each, in `$OUT` or else in `results/`.
With no CUDA, the steps that can run on the CPU, which checks this script and nothing about GPUs.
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
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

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
GRACE_SECONDS = 3


class Step(NamedTuple):
    name: str
    seconds: float  # on a GPU machine; with the 25 s to describe it and the grace, under 480 in all
    arguments: list[str]  # of Python
    parts: int = 1  # processes, each of which is told its part of the tests
    needs_gpu: bool = False


def steps(site: str, device: str) -> list[Step]:
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    pytest = ["-m", "pytest", "-q", "--tb=short", "--show-capture=no", "-p", "no:cacheprovider"]
    bench = ["-m", "benchmarks.run", "--quick", "--device", device]
    out = os.environ.get("OUT") or "results"

    def alone(group: str) -> list[str]:
        return [*bench, "--only", group, "--json", os.path.join(out, f"{group}.json")]

    cores = min(os.cpu_count() or 1, 12)  # compiling is most of the tests' time, on one core each
    return [
        Step("build", 45, ["-m", "pip", "install", "--quiet", *offline, "--target", site, "."]),
        Step("job", 25, ["-m", "examples.demo"]),
        Step("paths", 50, alone("paths"), needs_gpu=True),
        Step("bench", 55, [*bench, "--only", "epochs", "micro", "host"]),
        Step("graph", 35, alone("captured"), needs_gpu=True),
        Step("neighbors", 25, alone("neighbors"), needs_gpu=True),
        Step("recipes", 30, alone("recipes"), needs_gpu=True),
        Step("cuda", 45, [*pytest, "-m", "cuda or sync"], cores),
        Step("sweep", 30, ["-m", "benchmarks.sweep"], needs_gpu=True),
        Step("large", 21, [*pytest, "-m", "large"]),
        Step("suite", 57, [*pytest, "-m", "not (large or slow or cuda or sync)"], cores),
    ]


def run(step: Step, environment: dict[str, str]) -> tuple[str, str]:
    """Return the outcome and the output of a step's processes."""
    with contextlib.ExitStack() as stack:
        processes, logs = [], []
        for part in range(step.parts):
            logs.append(stack.enter_context(tempfile.TemporaryFile("w+", errors="replace")))
            told = [f"--part={part}/{step.parts}"] if step.parts > 1 else []
            process = subprocess.Popen(
                [sys.executable, *step.arguments, *told],
                cwd=ROOT,
                env=environment,
                stdout=logs[-1],
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            stack.callback(_signal, process, signal.SIGKILL)
            processes.append(process)
        if _finish(processes, step.seconds):
            code = next((each.returncode for each in processes if each.returncode), 0)
            outcome = f"FAILED with status {code}" if code else "passed"
        else:
            outcome = f"FAILED: stopped after {step.seconds:.0f} s"
            for process in processes:
                _signal(process, signal.SIGINT)  # pytest then prints the failures so far
            _finish(processes, GRACE_SECONDS)
        return outcome, "\n".join(_tail(log, LOG_LINES // step.parts) for log in logs)


def _finish(processes: Sequence[subprocess.Popen[bytes]], seconds: float) -> bool:
    end = time.monotonic() + seconds
    try:
        for process in processes:
            process.wait(max(end - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        return False
    return True


def _signal(process: subprocess.Popen[bytes], number: int) -> None:
    if process.poll() is None:
        os.killpg(process.pid, number)  # its children too


def _tail(log: IO[str], lines: int) -> str:
    log.seek(0)
    return "\n".join(log.read().splitlines()[-lines:])


def run_all(plan: list[Step], report: Path, head: str, environment: dict[str, str]) -> bool:
    """Run every step, keep `report` up to date, and return whether all passed."""
    summary, details = [], []
    for step in plan:
        start = time.monotonic()
        outcome, output = run(step, environment)
        summary.append(f"- {step.name}: {outcome} ({time.monotonic() - start:.0f} s)")
        details.append(f"## {step.name}\n\n```\n{output}\n```")
        report.write_text("\n\n".join([head, "\n".join(summary), *details]) + "\n")
        print(output, summary[-1], sep="\n", flush=True)
    print("", head, "", *summary, f"\nThe report is {report}", sep="\n")
    return not any("FAILED" in line for line in summary)


def chosen(plan: list[Step], only: Sequence[str], skip: Sequence[str], scale: float) -> list[Step]:
    """The build, which all need, and then those asked for."""
    wanted = [step for step in plan[1:] if step.name in only and step.name not in skip]
    return [step._replace(seconds=scale * step.seconds) for step in (plan[0], *wanted)]


def main() -> int:
    names = [step.name for step in steps("", "")[1:]]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--can-run", action="store_true", help="only look for the packages")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="steps to run")
    parser.add_argument("--skip", nargs="+", choices=names, default=(), help="steps to leave out")
    parser.add_argument("--patience", type=float, default=1, help="multiplies the time limits")
    options = parser.parse_args()
    if missing := [name for name in NEEDED if not importlib.util.find_spec(name)]:
        print(f"{sys.executable} lacks {', '.join(missing)}.")
    if options.can_run or missing:
        return int(bool(missing))
    environment = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PTXSIM")}
    # cmake and ninja may be packages of this Python.
    folders = [environment.get("PATH", os.defpath), str(Path(sys.executable).parent)]
    environment.update(PATH=os.pathsep.join(folders), PYTHONUNBUFFERED="1")
    environment["FASTBATCH_REQUIRE_EXTENSION"] = "1"
    outcome, machine = run(Step("describe", 25, ["-c", DESCRIBE]), environment)
    on_gpu = "GPU: none" not in machine  # if in doubt, the steps will tell
    title = "on a GPU" if on_gpu else "on the CPU: this shows nothing about GPUs"
    if "CUDASIM" in environment:
        title = "under cudasim: this shows nothing about real GPUs"
    if outcome != "passed":
        title = f"on an unknown device: asking torch {outcome}"
    report = Path(os.environ.get("OUT") or ROOT / "results").resolve() / "gpu-check.md"
    report.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        paths = [site, *filter(None, [environment.get("PYTHONPATH")])]
        environment["PYTHONPATH"] = os.pathsep.join(paths)
        plan = [s for s in steps(site, "cuda" if on_gpu else "cpu") if on_gpu or not s.needs_gpu]
        scale = options.patience * (1 if on_gpu else 10)  # Triton's interpreter is slow
        plan = chosen(plan, options.only, options.skip, scale)
        head = f"# gpu-check {title}\n\n{machine.strip()}"
        return 0 if run_all(plan, report, head, environment) else 1


if __name__ == "__main__":
    sys.exit(main())
