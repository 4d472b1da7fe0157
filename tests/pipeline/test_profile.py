import pickle

import pytest
import torch
from recording import QUIET, model_class

import fastbatch


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("fastbatch.pipeline.profile.perf_counter", lambda: now[0])
    return now


def test_waits_are_told_from_work(clock, capsys):
    class Slow:
        def __iter__(self):
            clock[0] += 2  # starting workers
            for wait in (1, 1, 5):
                clock[0] += wait
                yield wait
            clock[0] += 1

    timed = fastbatch.profile(Slow())
    for _ in range(2):
        clock[0] += 100  # validation, which is not the loop
        for _ in timed:
            clock[0] += 10
        assert (timed.share, timed.median, timed.worst) == (0.25, 3, 5)
    line = (
        "Waited for data 25.0% of 40 s, over 3 batches: median 3e+03 ms, worst 5e+03 ms (batch 2)."
    )
    assert capsys.readouterr().err.splitlines() == [line] * 2


def test_a_loop_that_is_left_early_is_reported(clock, capsys):
    for _ in fastbatch.profile(range(9)):
        clock[0] += 1
        break
    assert "0.0% of 1 s, over 1 batches" in capsys.readouterr().err


def test_it_stands_in_for_the_loader(capsys):
    loader = fastbatch.Loader(torch.arange(5), 2)
    timed = pickle.loads(pickle.dumps(fastbatch.profile(loader, quiet=True)))
    assert (repr(timed), timed.share, len(timed), timed.batch_size) == (
        "No batch has come yet.",
        0,
        3,
        2,
    )
    assert [batch.tolist() for batch in timed] == [[0, 1], [2, 3], [4]]
    assert timed.state_dict()["position"] == 5
    assert not capsys.readouterr().err
    with pytest.raises(TypeError, match="not int"):
        fastbatch.profile(3)


def test_an_old_pass_leaves_the_figures_alone_and_settings_reach_the_loader(clock):
    timed = fastbatch.profile(fastbatch.Loader(torch.arange(2)), quiet=True)
    next(old := iter(timed))
    timed.batch_transform = torch.neg
    assert torch.cat(list(timed)).tolist() == [0, -1]
    clock[0] += 9
    old.close()
    assert timed.elapsed == 0


@pytest.mark.filterwarnings("ignore")
def test_a_dataloader_that_lightning_cannot_shard_now_is_refused(monkeypatch):
    L, rows = pytest.importorskip("lightning.pytorch"), torch.arange(3)
    monkeypatch.setattr("fastbatch.pipeline.profile.group_size", lambda: 2)

    def predict(**options):
        timed = fastbatch.profile(torch.utils.data.DataLoader(rows, **options), quiet=True)
        assert len(list(timed)) == len(timed)  # outside Lightning, it changes nothing
        return L.Trainer(**QUIET).predict(model_class(L)(), timed)

    with pytest.raises(RuntimeError, match="DistributedSampler"):
        predict()
    assert len(predict(sampler=torch.utils.data.DistributedSampler(rows, 2, 0))) == 2
