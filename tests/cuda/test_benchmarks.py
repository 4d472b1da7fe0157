"""The parts of the benchmarks that only a GPU reaches. No test here looks at a time."""

import pytest
import torch
from gpus import graphs
from oracle import assert_same, pyg_batch

from benchmarks import host, measure, micro, peers
from examples.data import InMemory, random_rows

pytestmark = pytest.mark.cuda
GPU = torch.device("cuda", 0)


def test_the_baseline_by_hand_waits_for_nothing(cudasim):
    by_hand = peers.ByHand(InMemory(graphs()), GPU)
    with cudasim.record() as record:
        batch, epoch = by_hand.collate(torch.tensor([5, 2])), list(by_hand.epoch(8))
    assert (record.syncs, record.pageable_copies, len(epoch)) == (0, 0, 3)
    assert_same(dict(sorted(batch.items())), dict(sorted(pyg_batch(graphs(), [5, 2]).items())))


def test_kernels_are_timed_by_events(monkeypatch):
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: 2.0)
    monkeypatch.setattr(measure.REPORT, "pattern", "^4-node graphs, batch 128")
    monkeypatch.setattr(micro, "LARGE", 2**19)
    ((_, _, microseconds, *_),) = micro._ragged(GPU, 2, quick=True)
    assert float(microseconds) == 2_000 / 16


def test_a_resident_store_is_timed_against_a_pinned_copy(monkeypatch):
    monkeypatch.setattr(measure.REPORT, "pattern", "^1,024 B rows, resident")
    ((name, kilobytes, *_, peer),) = micro._resident(GPU, 2, 2**18)
    assert (name, kilobytes) == ("1,024 B rows", "16.4") and peer.endswith("x a pinned copy")


def test_the_hosts_time_is_measured_for_every_loop(capsys):
    host.run({"graphs": graphs(128), "rows": random_rows(256)}, GPU, 2)
    assert capsys.readouterr().out.count("x (") == 7


def test_the_sweep_checks_and_times_its_extremes(capsys):
    from benchmarks import sweep

    candidates = sweep.CANDIDATES[0], sweep.CANDIDATES[-1]
    found = sweep.sweep(GPU, candidates, 2**18, 2)
    assert found._replace(measured_on=None) in candidates
    assert torch.cuda.get_device_name() in found.measured_on
    assert "| 8 | 2048 | 4096 |" in capsys.readouterr().out


def test_the_sweep_picks_both_tiles_for_one_number_of_warps():
    from benchmarks.sweep import Tuning, best

    candidates = [Tuning(2, 1, 1), Tuning(4, 2, 2), Tuning(4, 3, 3)]
    times = {"dense_tile": [[1, 2, 9], [1, 2, 9]], "ragged_tile": [[9, 9, 2]]}
    assert best(candidates, times) == Tuning(4, 2, 3)
