"""The parts of the benchmarks that only a GPU reaches. No test here looks at a time."""

import itertools
import os

import pytest
import torch
from gpus import graphs
from oracle import assert_same, pyg_batch

from benchmarks import batches, captured, epochs, host, measure, micro, neighbors, paths, peers
from benchmarks.measure import Timing
from examples.data import InMemory, random_rows
from fastbatch.kernels import reference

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


@pytest.mark.parametrize("case", batches.CASES, ids=lambda case: case.name)
def test_each_path_is_checked_and_timed_against_a_copy(monkeypatch, case):
    if case.needs:
        pytest.importorskip(case.needs)
    times = itertools.cycle([4.0, 2.0, 2.0, 4.0])  # ours and the copy, and then in reverse
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda start, end: next(times))
    name, samples, *_, share = paths._row(case, 2, GPU, 2)
    assert (name, samples, share) == (case.name, "2", "50%")


@pytest.mark.parametrize("case", [batches.rows(3), batches.graphs(3)], ids=["rows", "graphs"])
def test_the_store_grows_with_the_batch_so_that_no_cache_holds_it(case):
    small, large = (paths.large_store(case, size, GPU) for size in (400, 4_000))
    assert large.nbytes > 9 * small.nbytes and large._engine.table.selection is None


@pytest.mark.parametrize("pad", [False, True])
def test_only_the_collate_kernel_is_timed(cudasim, pad):
    case = batches.graphs(3)._replace(pad=pad)
    epoch = paths.checked_epoch(case, paths.large_store(case, 4, GPU), 4)
    with cudasim.record() as record:
        epoch.run()
    assert [launch.name for launch in record.launches] == ["collate_kernel"] * epoch.batches
    assert (record.h2d_copies, record.syncs, record.operators) == (0, 0, [])


def test_a_wrong_batch_is_not_timed(monkeypatch):
    case = batches.rows(3)
    plain = paths.large_store(case, 2, GPU)
    monkeypatch.setattr(reference, "_gathered", lambda column, rows: column.data[rows] + 1)
    with pytest.raises(AssertionError, match="a batch of 2 is wrong"):
        paths.checked_epoch(case, plain, 2)


def test_the_stock_loader_has_workers_and_pinned_memory_if_those_are_faster(monkeypatch):
    monkeypatch.setattr(
        epochs, "race", lambda runs, *_: {n: Timing.of([n != "1"] * 2) for n in runs}
    )
    workers, loader = epochs.best_stock(random_rows(8), 4, GPU)
    assert (workers, loader.num_workers, loader.pin_memory) == (1, 1, True)


def test_a_captured_epoch_is_checked_and_timed(capsys, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 0.5)  # so that the stock loader has no workers
    captured.run(InMemory(graphs(512)), random_rows(1_024), GPU, 2)
    assert capsys.readouterr().out.count("x |") == 6


def test_sampling_is_checked_and_timed_against_the_cpu(capsys, monkeypatch):
    monkeypatch.setattr(neighbors, "BATCH_SIZE", 64)
    neighbors.run(GPU, 2, quick=True, nodes=128)
    assert "| pad=True | Gain on fastbatch on the CPU |" in capsys.readouterr().out


def test_the_sweep_checks_and_times_its_extremes(capsys, monkeypatch):
    from benchmarks import sweep

    monkeypatch.setattr(sweep, "CASES", [batches.graphs(37)._replace(size=4)])
    candidates = sweep.CANDIDATES[0], sweep.CANDIDATES[-1]
    found = sweep.sweep(GPU, candidates, 2**17, 2)
    assert found._replace(measured_on=None) in candidates
    assert torch.cuda.get_device_name() in found.measured_on
    assert "| 8 | 128 |" in capsys.readouterr().out


def test_the_sweep_picks_the_least_geometric_mean():
    from benchmarks.sweep import CANDIDATES, best

    assert best(CANDIDATES[:3], [[1, 2, 9], [900, 400, 100]]) == CANDIDATES[1]
