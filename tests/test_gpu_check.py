import os
import re

import pytest

from tools.gpu_check import GRACE_SECONDS, Step, chosen, run, run_all, steps

# A shell's background job starts with Ctrl-C ignored.
HANG = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try: time.sleep(60)
finally: print(5 * 11)
"""


def test_a_failure_or_a_hang_hides_no_later_step(tmp_path):
    plan = [
        Step("Crash", 30, ["-c", "raise SystemExit(3)"]),
        Step("Hang", 1, ["-c", HANG]),
        Step("Last", 30, ["-c", "print(6 * 7)"]),
    ]
    report = tmp_path / "report.md"
    assert not run_all(plan, report, "head", dict(os.environ))
    for line in (
        "Crash: FAILED with status 3",
        "Hang: FAILED: stopped",
        "Last: passed",
        "42",
        "55",
    ):
        assert line in report.read_text()
    assert run_all(plan[2:], report, "head", dict(os.environ))


def test_the_time_limits_add_up_to_under_8_minutes():
    assert (
        sum(step.seconds + GRACE_SECONDS for step in steps("site", "cuda")) + 25 + GRACE_SECONDS
        < 480
    )


def test_the_main_job_and_the_benchmarks_come_first_and_steps_can_be_chosen():
    plan = steps("site", "cuda")
    assert [step.name for step in plan[:4]] == ["build", "job", "paths", "bench"]
    some = chosen(plan, ["suite", "sweep", "job"], ["sweep"], 2)
    assert [(step.name, step.seconds) for step in some] == [
        ("build", 90),
        ("job", 50),
        ("suite", 114),
    ]


@pytest.mark.slow
def test_the_parts_of_a_step_run_each_test_once():
    listing = ["-m", "pytest", "-q", "--collect-only", "-p", "no:cacheprovider", __file__]
    outcome, output = run(Step("list", 300, listing, parts=2), dict(os.environ))
    tests = sorted(name for name in globals() if name.startswith("test_"))
    assert (outcome, sorted(re.findall(r"::(test_\w+)", output))) == ("passed", tests)
