"""The benchmarks' recipes for images on a device: their launches, waits and streams."""

import pytest
import torch
from gpus import LAST_GPU, alternately, assert_on
from vision import v2

from benchmarks import recipes
from benchmarks.batches import tensors_of
from fastbatch import Loader

pytestmark = pytest.mark.cuda
each_recipe = pytest.mark.parametrize("recipe", recipes.RECIPES, ids=lambda recipe: recipe.name)


def loader(recipe, **options):
    torch.manual_seed(0)
    dataset = recipes.Samples(recipe.samples(4), recipe.transform)
    return Loader(dataset, 2, shuffle=True, seed=0, **options)


@each_recipe
def test_a_view_takes_at_most_six_launches_and_nothing_waits(cudasim, recipe):
    batches = iter(loader(recipe, device="cuda"))
    next(batches)
    with cudasim.record() as record:
        next(batches)
    assert 0 < len(record.launches) <= 6 * recipe.views
    assert (record.aten_kernels, record.syncs, record.h2d_copies, record.d2d_copies) == (0,) * 4


@each_recipe
@pytest.mark.parametrize("resident", ["device", "host"])
def test_any_gpu_and_any_stream_give_the_hosts_batches(recipe, resident):
    streams = [torch.cuda.Stream(LAST_GPU) for _ in range(2)]
    batches = alternately(loader(recipe, device=LAST_GPU, resident=resident), streams)
    torch.cuda.synchronize(LAST_GPU)
    assert_on(batches, LAST_GPU)
    for ours, plain in zip(tensors_of(batches), tensors_of(list(loader(recipe))), strict=True):
        levels = (ours.cpu().double() - plain).abs() * 255 * min(recipes.STD)
        assert (levels > 0.01).double().mean() < 0.02


@pytest.mark.filterwarnings("ignore:.*in Python")
def test_a_worker_gets_samples_of_the_host_between_two_kernels():
    def on_host(image):
        assert image.is_cpu
        return ~image

    steps = v2.Compose([v2.RandomCrop(9), on_host, v2.RandomSolarize(99), v2.RandomCrop(5)])
    options = {"data_or_store": recipes.small(6), "batch_size": 4, "seed": 0, "transform": steps}
    batches = list(Loader(**options, device="cuda", num_workers=1))
    assert_on(batches, "cuda:0")
    assert torch.equal(torch.cat(batches).cpu(), torch.cat(list(Loader(**options))))


def test_the_benchmark_times_a_recipe(capsys, monkeypatch):
    monkeypatch.setattr(recipes, "RECIPES", [recipes.RECIPES[-1]._replace(share=0.02, kornia=None)])
    recipes.run(torch.device("cuda", 0), 2, quick=True)
    assert "| Crop and flip, with masks | 5 |" in capsys.readouterr().out
