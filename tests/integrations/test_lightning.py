"""Lightning in one process. A resumed run must equal the unbroken one, whatever the checkpoint."""

import inspect
import logging
import pickle

import pytest
import torch
from oracle import DEVICE
from recording import QUIET, model_class, saver
from torch_geometric.data import Data

import fastbatch
from fastbatch.integrations.lightning import resume as lightning_resume

L = pytest.importorskip("lightning.pytorch")
DataModule = fastbatch.lightning.DataModule

pytestmark = pytest.mark.filterwarnings("ignore")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
ROWS, VAL = torch.arange(11), torch.arange(5)
LIMITS = [{"max_epochs": 3}, {"max_steps": 11}]
HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_train_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
]


def fit(data, path=None, one_cycle=False, package=L, **options):
    model, trainer = model_class(package)(one_cycle), package.Trainer(**{**QUIET, **options})
    takes = "weights_only" in inspect.signature(trainer.fit).parameters  # from Lightning 2.6 on
    trainer.fit(model, data, ckpt_path=path, **({"weights_only": True} if takes else {}))
    return model


def assert_resumes(make, folder, hooks, **options):
    """Resume from every checkpoint. Return the unbroken run."""
    callback = saver(options.get("package", L), folder, hooks)
    whole = fit(make(), callbacks=[callback], **options)
    assert callback.saved
    for path, done in callback.saved:
        resumed = fit(make(), path, **options)
        assert resumed.seen == whole.seen[done:], path
        assert torch.equal(resumed.weight, whole.weight), path
    return whole


@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"val": VAL},
        {"val": VAL, "val_check_interval": 2},
        {"one_cycle": True},
        {"limit_train_batches": 3},
        {"reload_dataloaders_every_n_epochs": 1},
    ],
    ids=lambda options: "+".join(options),
)
def test_the_datamodule_resumes_from_every_checkpoint(tmp_path, limit, options):
    options = {**options, **limit}
    val = options.pop("val", None)
    whole = assert_resumes(lambda: DataModule(ROWS, val, batch_size=3), tmp_path, HOOKS, **options)
    epochs = [[i for e, batch in whole.seen if e == epoch for i in batch] for epoch in (0, 1)]
    assert epochs[0] != epochs[1]
    assert len(set(epochs[0])) == (9 if "limit_train_batches" in options else 11)


@pytest.mark.parametrize("limit", LIMITS, ids=str)
def test_a_resumed_run_resumes_again(tmp_path, limit):
    first = saver(L, tmp_path, HOOKS[2:])
    whole = fit(DataModule(ROWS, VAL, batch_size=3), callbacks=[first], **limit)
    for i, (path, done) in enumerate(first.saved[4:10]):
        second = saver(L, tmp_path / str(i), ["on_train_batch_end"])
        fit(DataModule(ROWS, VAL, batch_size=3), path, callbacks=[second], **limit)
        for path, more in second.saved[:6]:
            resumed = fit(DataModule(ROWS, VAL, batch_size=3), path, **limit)
            assert resumed.seen == whole.seen[done + more :]
            assert torch.equal(resumed.weight, whole.weight)
            assert resumed.evaluated[-5:] == whole.evaluated[-5:] or len(resumed.seen) < 4


@pytest.mark.parametrize("limit", LIMITS, ids=str)
@pytest.mark.parametrize("steps", [4, 6])
def test_a_run_that_max_steps_ended_goes_on_where_it_stopped(tmp_path, limit, steps):
    def make():
        return DataModule(ROWS, batch_size=3, seed=1)

    whole, callback = (
        fit(make(), **limit),
        saver(L, tmp_path, ["on_train_epoch_end", "on_train_end"]),
    )
    fit(make(), max_steps=steps, callbacks=[callback])
    for path, _ in callback.saved[-2:]:
        assert fit(make(), path, **limit).seen == whole.seen[steps:]


@pytest.mark.parametrize("hook", ["on_before_batch_transfer", "on_before_backward"])
@pytest.mark.parametrize("step", [4, 5, 7])
def test_a_step_that_raises_is_done_again(tmp_path, hook, step):
    def make():
        return DataModule(ROWS, VAL, batch_size=3, seed=1)

    def fail(self, value, *rest):
        if self.trainer.training and self.global_step == step:
            raise ZeroDivisionError
        return value

    whole, model = fit(make(), max_epochs=3), type("Failing", (model_class(L),), {hook: fail})()
    options = {**QUIET, "enable_checkpointing": True, "default_root_dir": tmp_path}
    trainer = L.Trainer(
        **options, max_epochs=3, callbacks=[L.callbacks.OnExceptionCheckpoint(tmp_path)]
    )
    with pytest.raises(ZeroDivisionError):
        trainer.fit(model, make())
    resumed = fit(make(), tmp_path / "on_exception.ckpt", max_epochs=3)
    assert resumed.seen == whole.seen[step:]
    assert torch.equal(resumed.weight, whole.weight)


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 6}], ids=str)
@pytest.mark.parametrize("when", [{"every_n_train_steps": 1}, {}], ids=str)
def test_lightnings_own_checkpoints_resume_under_accumulation(tmp_path, limit, when):
    options = {**limit, "accumulate_grad_batches": 2}
    callback = L.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    data = DataModule(ROWS, VAL, batch_size=3)
    whole = fit(data, callbacks=[callback], enable_checkpointing=True, **options)
    for step in range(1, 6) if when else (2, 4):
        resumed = fit(
            DataModule(ROWS, VAL, batch_size=3), tmp_path / f"step={step}.ckpt", **options
        )
        assert resumed.seen == whole.seen[2 * step :]
        assert torch.equal(resumed.weight, whole.weight)


@pytest.mark.parametrize("batch_size", [1, 2, 5, 20])
def test_at_another_batch_size_the_epoch_is_finished_and_validated(tmp_path, batch_size):
    callback = saver(L, tmp_path, HOOKS[3:])
    whole = fit(DataModule(ROWS, VAL, batch_size=3), callbacks=[callback], max_epochs=2)

    def samples(seen):
        return [(epoch, i) for epoch, batch in seen for i in batch]

    for path, done in callback.saved[:6]:
        resumed = fit(DataModule(ROWS, VAL, batch_size=batch_size), path, max_epochs=2)
        assert samples(resumed.seen) == samples(whole.seen[done:]), path
        assert resumed.evaluated == VAL.tolist() * (2 if done < 4 else 1)


@pytest.mark.parametrize("limit", LIMITS, ids=str)
def test_a_plain_loader_resumes_from_any_step(tmp_path, limit):
    def make():
        return fastbatch.Loader(ROWS, 3, shuffle=True)

    assert_resumes(make, tmp_path, ["on_train_batch_end"], **limit)


@pytest.mark.parametrize(
    "options", [{"max_epochs": 2}, {"max_steps": 5, "one_cycle": True}], ids=str
)
@pytest.mark.parametrize("kind", ["shuffled", "sampler", "shards"])
def test_a_plain_loader_resumes_between_epochs_and_inside_a_step(tmp_path, kind, options):
    def make():
        if kind == "shards":  # of no length, so that Lightning fetches ahead
            return fastbatch.ShardLoader(range(2), 4, True, load=ROWS.split(6).__getitem__)
        if kind == "shuffled":
            return fastbatch.Loader(ROWS, 4, shuffle=True)
        sampler = torch.utils.data.RandomSampler(ROWS, generator=torch.Generator())
        return fastbatch.Loader(ROWS, 4, sampler=sampler)

    hooks = ["on_train_epoch_end", *["on_train_batch_start"] * (kind == "shuffled")]
    assert_resumes(make, tmp_path, hooks, **options)


def test_a_plain_loader_finishes_the_epoch_that_max_steps_ended_at_another_batch_size(tmp_path):
    callback = saver(L, tmp_path, ["on_train_end"])
    first = fit(fastbatch.Loader(ROWS, 2, True), max_steps=3, callbacks=[callback])
    second = fit(fastbatch.Loader(ROWS, 4, True), callback.saved[0][0], max_epochs=1)
    assert sorted(i for _, batch in first.seen + second.seen for i in batch) == ROWS.tolist()


def shards(**options):
    parts = ROWS.split([4, 1, 6])
    return fastbatch.ShardLoader(range(3), 3, True, load=parts.__getitem__, **options)


@pytest.mark.parametrize("limit", LIMITS, ids=str)
def test_shards_resume_from_every_checkpoint_in_the_datamodule(tmp_path, limit):
    def make():
        return DataModule(shards(lengths=[4, 1, 6]), lambda: shards(seed=0))

    whole = assert_resumes(make, tmp_path, HOOKS, **limit)
    assert sorted(i for _, batch in whole.seen[4:8] for i in batch) == ROWS.tolist()
    assert sorted(whole.evaluated[:11]) == ROWS.tolist()


def test_shards_under_a_budget_resume_from_every_checkpoint_too(tmp_path):
    def load(at):
        return fastbatch.Graphs([{"z": [1] * (1 + i % 3), "y": i} for i in range(at, at + 4)], "z")

    def make():
        options = {"load": load, "max_nodes": 6, "batch_transform": lambda batch: batch["y"]}
        return DataModule(fastbatch.ShardLoader([0, 4, 8], 4, True, **options))

    whole = assert_resumes(make, tmp_path, HOOKS, max_epochs=2)
    assert sorted(i for _, batch in whole.seen for i in batch) == sorted([*range(12)] * 2)


@pytest.mark.parametrize("lengths", [[4, 1, 6], None])
def test_a_plain_shard_loader_resumes_from_any_step(tmp_path, lengths):
    """With no length, Lightning reads a batch ahead."""
    assert_resumes(lambda: shards(lengths=lengths), tmp_path, ["on_train_batch_end"], max_epochs=3)


def test_the_datamodule_counts_the_shards_for_training():
    (data := DataModule(shards())).setup("fit")
    assert len(data.train_dataloader()) == len(shards(lengths=[4, 1, 6]))


def test_the_datamodule_refuses_what_it_cannot_do_for_shards():
    with pytest.raises(ValueError, match="its own batch_transform"):
        DataModule(shards(lengths=[4, 1, 6]), train_transform=torch.neg).setup("fit")
    for name, value in {"shuffle": False, "batch_size": 4, "drop_last": True, "seed": 1}.items():
        with pytest.raises(ValueError, match=f"its own {name}"):
            DataModule(shards(lengths=[4, 1, 6]), **{name: value}).setup("fit")
    DataModule(shards(lengths=[4, 1, 6]), shuffle=True, batch_size=3).setup("fit")
    for name, value in {"exclude_keys": ["y"], "device": "cpu"}.items():
        with pytest.raises(ValueError, match=f"its own {name}"):
            DataModule(shards(lengths=[4, 1, 6]), **{name: value}).setup("fit")
    DataModule(shards(lengths=[4, 1, 6], device="cpu"), device="cpu").setup("fit")
    with pytest.raises(TypeError, match="needs batch_size= for its val"):
        DataModule(shards(lengths=[4, 1, 6]), VAL).setup("fit")


def test_padded_batches_under_a_budget_resume(tmp_path):
    graphs = [Data(num_nodes=1 + i % 4, y=i) for i in range(11)]

    def make():
        real = lambda batch: batch.y[batch.graph_mask]  # noqa: E731
        return DataModule(graphs, graphs, batch_size=4, max_nodes=9, pad=True, batch_transform=real)

    whole = assert_resumes(make, tmp_path, HOOKS[2:], max_epochs=3)
    assert sorted(i for epoch, batch in whole.seen if epoch == 1 for i in batch) == list(range(11))


def test_an_epoch_that_lightning_would_cut_short_under_a_new_budget_is_refused(monkeypatch):
    loader = fastbatch.Loader([Data(num_nodes=n) for n in (3, 1, 3, 1, 3, 1)], max_nodes=4)
    monkeypatch.setattr(type(loader.__epoch__()), "steps_left", lambda *_: len(loader) + 1)
    with pytest.raises(ValueError, match="still takes 4 batches"):
        lightning_resume.align(loader, loader.state_dict(), {}, 1.0)


def test_a_budget_needs_no_batch_size():
    data = DataModule(*[[Data(num_nodes=3)] * 8] * 2, max_nodes=12)
    for loader in data.train_dataloader(), data.val_dataloader():
        assert [batch.num_graphs for batch in loader] == [4, 4]
    assert data.train_dataloader() is data.train_dataloader()


@pytest.mark.parametrize("prepare", [lambda x: x * 2, lambda x: x.float() + torch.rand(())])
def test_a_transform_that_prepares_the_training_set_alone_is_refused(prepare):
    def val(**options):
        return torch.cat(list(DataModule(ROWS, VAL, batch_size=2, **options).val_dataloader()))

    with pytest.raises(ValueError, match=r"Pass eval_transform=.*torch.nn.Sequential\(\)"):
        val(transform=prepare)
    assert val(transform=prepare, eval_transform=torch.neg).equal(-VAL)
    assert val(transform=prepare, eval_transform=torch.nn.Sequential()).equal(VAL)
    assert val(transform=lambda x: x + torch.randint(9, ())).equal(VAL)


@pytest.mark.parametrize(
    ("options", "steps"),
    [({"eval_batch_size": 2}, 2), ({"eval_uneven": "pad"}, 3), ({"eval_uneven": "keep"}, 2)],
)
def test_evaluation_repeats_no_sample_unless_it_is_told_to(monkeypatch, options, steps):
    monkeypatch.setattr(DataModule, "_place", lambda self: {"rank": 1, "world_size": 2})
    with pytest.raises(ValueError, match=r"eval_batch_size=2.*eval_uneven"):
        DataModule(ROWS, VAL, batch_size=1).val_dataloader()
    assert len(DataModule(ROWS, VAL, batch_size=1, **options).val_dataloader()) == steps
    assert len(DataModule(ROWS, predict=VAL, batch_size=1).predict_dataloader()) == 2


def test_it_serves_pytorch_lightning_too(tmp_path):
    package = pytest.importorskip("pytorch_lightning")
    options = {"package": package, "max_epochs": 2}
    assert_resumes(lambda: DataModule(ROWS, VAL, batch_size=6), tmp_path, HOOKS[3:], **options)


@pytest.mark.device
def test_each_split_is_made_once_when_it_is_needed_on_the_trainers_device():
    calls = []

    def maker(name):
        return lambda: calls.append(name) or VAL

    data = DataModule(
        *map(maker, ["train", "val", "test", "predict"]), batch_size=2, eval_batch_size=3
    )
    model, trainer = (
        model_class(L)(),
        L.Trainer(**{**QUIET, "accelerator": DEVICE}, devices=1, max_epochs=2),
    )
    trainer.fit(model, data)
    trainer.validate(model, data, verbose=False)
    assert calls == ["train", "val"]
    trainer.test(model, data, verbose=False)
    assert [batch.tolist() for batch in trainer.predict(model, data)] == [[0, 1, 2], [3, 4]]
    assert calls == ["train", "val", "test", "predict"]
    assert model.evaluated == VAL.tolist() * 4
    assert data.train_dataloader().store.device == trainer.strategy.root_device


def test_transforms_reach_their_splits_and_pickle():
    data = DataModule(
        VAL,
        VAL,
        batch_size=5,
        shuffle=False,
        train_transform=torch.square,
        batch_transform=torch.neg,
    )
    data = pickle.loads(pickle.dumps(data))
    assert next(iter(data.train_dataloader())).tolist() == [0, -1, -4, -9, -16]
    assert next(iter(data.val_dataloader())).tolist() == [0, -1, -2, -3, -4]


@pytest.mark.parametrize(
    "make", [lambda: DataModule(ROWS, VAL, batch_size=3), lambda: fastbatch.Loader(ROWS, 3)]
)
def test_overfit_batches_repeats_one_batch(make):
    assert fit(make(), overfit_batches=1, max_epochs=2).seen == [[0, [0, 1, 2]], [1, [0, 1, 2]]]


def test_the_tuner_may_change_the_batch_size(tmp_path):
    calls = []
    data = DataModule(lambda: calls.append(1) or torch.arange(100), VAL, batch_size=1)
    model, trainer = model_class(L)(), L.Trainer(**QUIET, max_epochs=1, default_root_dir=tmp_path)
    size = L.tuner.Tuner(trainer).scale_batch_size(model, datamodule=data, max_trials=3)
    model.seen.clear()
    trainer.fit(model, data)
    assert len(model.seen[0][1]) == size > 2
    assert sorted(i for _, batch in model.seen for i in batch) == list(range(100))
    assert calls == [1]


def test_bad_input(tmp_path):
    with pytest.raises(ValueError, match="no test data"):
        L.Trainer(**QUIET).test(model_class(L)(), DataModule(ROWS, batch_size=2))
    with pytest.raises(TypeError, match="unexpected arguments: shufle"):
        DataModule(ROWS, batch_size=2, shufle=True)
    callback = saver(L, tmp_path, ["on_train_batch_end"])
    fit(DataModule(ROWS, batch_size=2), max_steps=1, callbacks=[callback])
    with pytest.raises(ValueError, match="length of the dataset is 11"):
        fit(DataModule(VAL, batch_size=2), callback.saved[0][0], max_epochs=1)


def test_the_datamodule_makes_its_data_anew_when_the_trainer_reloads():
    chunks = iter([ROWS[:4], ROWS[4:6], ROWS[6:]])
    module = DataModule(lambda: next(chunks), batch_size=5, shuffle=False)
    seen = fit(module, max_epochs=5, reload_dataloaders_every_n_epochs=2).seen
    assert [batch for _, batch in seen] == [[0, 1, 2, 3]] * 2 + [[4, 5]] * 2 + [[6, 7, 8, 9, 10]]


class Edit(L.Callback):
    def __init__(self, edit):
        self.edit = edit

    def on_train_epoch_end(self, trainer, model):
        self.edit()


@pytest.mark.parametrize("make", [DataModule, fastbatch.Loader])
def test_each_epoch_takes_the_data_as_they_are_then(make):
    data = make(pool := [0], batch_size=5, shuffle=False)
    model = fit(data, max_epochs=3, callbacks=[Edit(lambda: pool.append(len(pool)))])
    assert [batch for _, batch in model.seen] == [[0], [0, 1], [0, 1, 2]]


def test_more_batches_than_the_trainer_has_counted_need_a_reload():
    def run(**options):
        module = DataModule(pool := [0], batch_size=1, shuffle=False)
        return fit(module, max_epochs=2, callbacks=[Edit(lambda: pool.append(7))], **options).seen

    with pytest.raises(RuntimeError, match=r"2 batches.*reload_dataloaders_every_n_epochs=1"):
        run()
    assert run(reload_dataloaders_every_n_epochs=1) == [[0, [0]], [1, [0]], [1, [7]]]


def test_an_empty_validation_split_is_skipped():
    model = fit(DataModule(ROWS, ROWS[:0], batch_size=3), max_epochs=1)
    assert (len(model.seen), model.evaluated) == (4, [])


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"sampler": [4, 1, 2]}, None], ids=str)
def test_a_prediction_writer_gets_the_indices_of_its_batches(options):
    class Writer(L.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, *rest):
            each.append(indices)

        def write_on_epoch_end(self, trainer, model, predictions, indices):
            whole.extend(indices)

    each, whole = [], []
    data = DataModule(ROWS, predict=VAL, batch_size=2)
    data = data if options is None else fastbatch.Loader(VAL, 2, **options)
    trainer = L.Trainer(**QUIET, callbacks=[Writer("batch_and_epoch")])
    batches = [batch.tolist() for batch in trainer.predict(model_class(L)(), data)]
    assert each == batches and whole == [batches] and len(batches) > 1


def test_a_short_loader_that_is_cycled_has_a_new_order_each_time_and_resumes(tmp_path):
    class Model(model_class(L)):
        def training_step(self, batch):
            return super().training_step(torch.cat(batch))

    def run(path=None, **options):
        loaders = [fastbatch.Loader(torch.arange(n), 8, True, seed=n) for n in (48, 16)]
        combined, model = L.utilities.CombinedLoader(loaders, "max_size_cycle"), Model()
        L.Trainer(**QUIET, max_epochs=2, **options).fit(model, combined, ckpt_path=path)
        return [batch for _, batch in model.seen]

    callback = saver(L, tmp_path, ["on_train_batch_end", "on_train_epoch_end"])
    whole = run(callbacks=[callback])
    passes = [(*a[8:], *b[8:]) for a, b in zip(whole[::2], whole[1::2], strict=True)]
    assert len(set(passes)) == 6 and all(sorted(each) == list(range(16)) for each in passes)
    for path, done in callback.saved:
        assert run(path) == whole[done:], path


@pytest.mark.parametrize("made", [False, True])
def test_each_fit_takes_the_data_as_they_are_then(made):
    pool = [0]
    module = DataModule(
        (lambda: [*pool]) if made else pool, predict=pool, batch_size=5, shuffle=False
    )
    for size in 2, 3:
        pool.append(size - 1)
        model = fit(module, max_epochs=1, reload_dataloaders_every_n_epochs=int(made))
        assert model.seen == [[0, list(range(size))]]
        assert len(L.Trainer(**QUIET).predict(model, module)[0]) == size
    with pytest.raises(RuntimeError, match="reload_dataloaders_every_n_epochs"):
        module.train_dataloader().refresh()


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_padded_dicts_can_be_unpadded_in_a_step(precision):
    class Model(model_class(L)):
        def validation_step(self, batch):
            self.evaluated += fastbatch.unpad(batch)["y"].tolist()

    graphs = fastbatch.Graphs([{"z": [1.0] * i, "y": i} for i in range(5)], "z")
    data, model = DataModule(graphs, graphs, batch_size=2, pad=True), Model()
    L.Trainer(precision=precision, **QUIET).validate(model, data, verbose=False)
    assert model.evaluated == list(range(5))
