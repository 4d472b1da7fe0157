"""Each script of docs/recipes.md runs as written, and its table of arguments is true."""

import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate

import fastbatch
from fastbatch.kernels.torch_internals import TAKES_MEMORY

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "recipes.md").read_text()
SCRIPTS = {
    section.partition("\n")[0]: found[1]
    for section in PAGE.split("\n## ")
    if (found := re.search(r"```python\n(.*?)```", section, re.DOTALL))
}

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(title):
        exec(SCRIPTS[title], scope := {})
        return scope

    monkeypatch.chdir(tmp_path)
    return run


def test_every_recipe_has_a_test():
    source = Path(__file__).read_text()
    assert len(SCRIPTS) == PAGE.count("```python")
    assert [title for title in SCRIPTS if f'"{title}"' not in source] == []


def test_each_fold_trains_as_with_the_stock_loader(run, monkeypatch):
    loaders, make = [], fastbatch.Loader

    def recorded(*arguments, **options):
        loaders.append(make(*arguments, **options))
        return loaders[-1]

    monkeypatch.setattr(fastbatch, "Loader", recorded)
    scope = run("K-fold validation")
    features, folds = scope["features"], [fold.tolist() for fold in scope["folds"]]
    assert sorted(row for fold in folds for row in fold) == list(range(len(features)))

    def rows(loader):
        return sorted(row for x, _ in loader for row in x.tolist())

    def on_device(samples):
        return [tensor.to(scope["store"].device) for tensor in default_collate(samples)]

    dataset, losses = TensorDataset(features, features.sum(1, keepdim=True)), []
    for k, (fold, *ours) in enumerate(zip(folds, loaders[::2], loaders[1::2], strict=True)):
        rest = [row for other in folds if other is not fold for row in other]
        order = fastbatch.Sampler(len(rest), 32, shuffle=True, seed=k)
        train = DataLoader(Subset(dataset, rest), batch_sampler=order, collate_fn=on_device)
        val = DataLoader(Subset(dataset, fold), 32, collate_fn=on_device)
        losses.append(scope["train_and_validate"](train, val))
        assert list(map(rows, ours)) == [rows(train), rows(val)]
    assert scope["losses"] == losses
    assert len(set(losses)) == 5


@pytest.mark.torchvision
def test_images(run):
    pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")
    x = run("Images with augmentation")["x"]
    assert (x.shape, x.dtype, x.min(), x.max()) == ((104, 3, 32, 32), torch.float32, -2, 2)


@pytest.mark.torchvision
@pytest.mark.parametrize("form", ["array", "PIL"])
def test_images_of_other_forms_in_a_split(run, form):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    scope = run("Images with augmentation")
    images, augment = scope["images"][:20], scope["augment"]
    given = images.permute(0, 2, 3, 1).numpy() if form == "array" else map(v2.ToPILImage(), images)
    train, _ = torch.utils.data.random_split([(image, 0) for image in given], [15, 5])
    ((x, _),) = fastbatch.Loader(train, 15, seed=1, transform=v2.Compose([v2.ToImage(), augment]))
    (expected,) = fastbatch.Loader(images[train.indices], 15, seed=1, transform=augment)
    assert torch.equal(x, expected)


@pytest.mark.torchvision
def test_two_views_train_as_with_the_stock_loader(run, monkeypatch):
    pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")

    def stock(images, size, shuffle, transform, device):
        loader = DataLoader(
            images, size, shuffle, collate_fn=lambda each: default_collate([*map(transform, each)])
        )
        loader.store = images
        return loader

    def learnt():
        torch.manual_seed(0)
        losses = torch.stack(run("Two views")["losses"])
        assert losses[-8:].mean() < 0.9 * losses[0]
        return losses[-8:].mean().item()

    ours = learnt()
    monkeypatch.setattr(fastbatch, "Loader", stock)
    assert ours == pytest.approx(learnt(), rel=0.1)


@pytest.mark.torchvision
def test_segmentation(run):
    pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")
    x, y = map(torch.cat, zip(*run("Segmentation")["loader"], strict=True))
    assert y.dtype == torch.int64 and 0.1 < (padding := y == 255).float().mean() < 0.2
    assert torch.equal((x[:, 0] * 255).round().long().div(64).long()[~padding], y[~padding])
    assert not x.sum(1)[padding].any()


@pytest.mark.torchvision
def test_mixup_equals_the_stock_loaders_and_resumes(run):
    pytest.importorskip("torchvision", reason="needs torchvision: make test-torchvision")
    scope = run("MixUp")
    loader, mixup = scope["loader"], scope["mixup"]
    stock = DataLoader(
        TensorDataset(scope["images"], scope["labels"]),
        batch_sampler=fastbatch.Sampler(500, 64, shuffle=True, seed=loader.state_dict()["seed"]),
        collate_fn=lambda samples: mixup(*default_collate(samples)),
        generator=torch.Generator(),  # or it would draw its workers' seed from the global one
    )
    torch.manual_seed(0)
    expected = list(stock)
    labels = torch.cat([y for _, y in expected])
    torch.testing.assert_close(labels.sum(1), torch.ones(500))
    assert (labels.max(1).values < 0.9).any()

    torch.manual_seed(0)
    loader.set_epoch(0)
    batches = iter(loader)
    served = [next(batches) for _ in range(3)]
    state, generator = loader.state_dict(), torch.get_rng_state()
    loader = fastbatch.Loader(loader.dataset, 64, True, batch_transform=mixup, device="auto")
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    torch.testing.assert_close([*served, *loader], expected, check_device=False)


def test_frame(run):
    x, y = map(torch.cat, zip(*run("A DataFrame")["loader"], strict=True))
    torch.testing.assert_close(x.std(0).cpu(), torch.ones(2))
    assert torch.equal((x[:, 1] > 0).long(), y)  # the taller ones are of the second kind


def test_text(run):
    batch = run("Text")["batch"]
    assert torch.equal(batch["attention_mask"], (batch["input_ids"] != 0).long())
    assert torch.equal(batch["attention_mask"].sum(1) % 2, batch["labels"])


def test_molecules(run):
    scope = run("Molecules")
    given = torch.cat([molecule.pos for molecule in scope["molecules"]])
    served = torch.cat([batch.pos for batch in scope["loader"]]).cpu()
    torch.testing.assert_close(*(pos.norm(dim=1).sort().values for pos in (served, given)))
    assert not torch.allclose(*(pos[:, 0].sort().values for pos in (served, given)))


@pytest.mark.slow
def test_lightning(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPTS["Lightning on several GPUs"])
    paths = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**os.environ, "PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": tmp_path, "env": environment, "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, "train.py"], timeout=300, **options)
    assert result.returncode == 0, result.stderr
    assert sorted(re.findall(r"Rank (\d): loss 0.000", result.stdout)) == ["0", "1"]
    assert [path.name for path in tmp_path.glob("checkpoints/*")] == ["epoch=1-step=50.ckpt"]


def test_shards(run):
    scope = run("A corpus in shards")
    served = torch.cat(list(scope["loader"])).cpu()
    assert (served.shape, served.dtype) == ((2_000, 129), torch.int64)
    assert set(map(tuple, scope["tokens"].tolist())) < set(map(tuple, served.tolist()))
    assert fastbatch.load(scope["paths"][0]).nbytes == 2 * 500 * 129


@pytest.mark.device
def test_data_on_the_host(run):
    scope = run("Data larger than the GPU")
    assert scope["x"].is_cuda == torch.cuda.is_available()
    assert scope["embeddings"].is_pinned() == (scope["x"].is_cuda and TAKES_MEMORY)
    served = torch.cat([x[:, 0] for x, _ in scope["loader"]]).cpu()
    assert torch.equal(served.sort().values, scope["embeddings"][:, 0].sort().values)


@pytest.mark.cuda
def test_cuda_graph(run):
    scope = run("A CUDA graph")
    assert scope["number"] == 41
    torch.testing.assert_close(scope["model"].weight.cpu(), torch.ones(1, 8), atol=0.01, rtol=0)


def test_the_table_has_every_argument_of_dataloader():
    named = {
        name
        for cell in re.findall(r"^\| (.*?) \|", PAGE, re.MULTILINE)
        for name in re.findall(r"`(\w+)", cell)
    }
    assert set(inspect.signature(DataLoader).parameters) <= named


def test_the_advice_of_the_table():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(dataset)

    dataset = TensorDataset(torch.arange(10))

    def epoch(data=dataset, batch_size=4, **options):
        return torch.cat([x for (x,) in fastbatch.Loader(data, batch_size, **options)]).tolist()

    def seeded(seed):
        return epoch(shuffle=True, generator=torch.Generator().manual_seed(seed))

    assert seeded(1) == seeded(1) != seeded(2)
    assert epoch(weights=[0] * 9 + [1], num_samples=3) == [9, 9, 9]
    assert sorted(epoch(Subset(dataset, [7, 2, 5]), shuffle=True)) == [2, 5, 7]
    with pytest.warns(UserWarning, match="num_workers"):
        workers = {"num_workers": 2, "prefetch_factor": 2, "persistent_workers": True, "timeout": 1}
        workers |= {"worker_init_fn": print, "multiprocessing_context": "fork", "in_order": False}
        assert epoch(**workers, pin_memory_device="cpu") == list(range(10))
    for refused in {"batch_size": None}, {"collate_fn": list}, {"data": Stream()}:
        with pytest.raises(TypeError):
            epoch(**refused)


@pytest.mark.device
def test_graphsage_learns_on_one_large_graph(run):
    scope = run("One large graph")
    assert scope["losses"][-1] < 0.8 * scope["losses"][0]
    assert scope["steps"].captured == torch.cuda.is_available()
