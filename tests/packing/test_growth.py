"""Work that is done once grows linearly with types and parts. Calls are counted, not timed."""

import cProfile
import functools

import pytest

from benchmarks import growth


@pytest.mark.parametrize(("unit", "count"), [("types", 12), ("parts", 20)])
def test_ten_times_as_many_take_at_most_eleven_times_the_calls(unit, count, tmp_path):
    def calls(work):
        work()
        profile = cProfile.Profile()
        profile.runcall(work)
        return sum(entry.callcount for entry in profile.getstats())

    of_types = functools.partial(growth.of_types, folder=tmp_path)
    few, many = map(of_types if unit == "types" else growth.of_parts, (count, 10 * count))
    for name in few:
        assert calls(many[name]) <= 11 * calls(few[name]), name
