"""Only the unknown steps run in Python, and the known ones around them on the batch."""

import random
from unittest import mock

import drawn
import numpy as np
import pytest
import torch
from oracle import assert_same
from vision import MEAN, STD, dataset, pixels, v1, v2

from fastbatch import Loader, Views

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("ignore:.*in Python")]
IMAGES = pixels(12, 3, 6, 8)
PREPARE = [v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
FLIP = v2.RandomHorizontalFlip(1)


def epoch(data, steps, size=5, **options):
    return torch.cat(list(Loader(data, size, seed=0, transform=v2.Compose(steps), **options)))


@pytest.mark.parametrize(
    "steps",
    [
        [torch.bitwise_not, FLIP, *PREPARE],
        [FLIP, lambda x: x[:, 1:].float(), v2.Pad(1), torch.neg, FLIP, v2.CenterCrop(4)],
        [
            v2.ToDtype(torch.uint8),
            lambda x: x.permute(1, 2, 0).numpy(),
            v1.ToTensor(),
            FLIP,
            torch.neg,
        ],
        [v1.ToPILImage(), lambda x: x.rotate(180), FLIP, v1.ToTensor()],
        [torch.bitwise_not, v2.Grayscale(), lambda x: x[0], FLIP],
    ],
    ids=range(5),
)
def test_known_steps_after_an_unknown_one_are_not_called_for_each_sample(target, steps):
    expected = torch.stack([v2.Compose(steps)(image) for image in IMAGES])
    loader = Loader(IMAGES, 5, transform=v2.Compose(steps), **target)
    with mock.patch.object(type(FLIP), "forward", side_effect=AssertionError):
        assert_same(torch.cat(list(loader)), expected)


def test_the_draws_after_it_are_each_samples_own(target):
    steps = [torch.clone, v2.RandomCrop(3), torch.clone, v2.RandomSolarize(0)]
    same = IMAGES[:1].expand(12, -1, -1, -1)
    made = epoch(same, steps, **target)
    assert len(made.unique(dim=0)) > 8
    assert_same(made, epoch(same, steps, size=12, backend="torch"))


def test_channels_last_follows_it():
    loader = Loader(
        IMAGES, 12, transform=v2.Compose([torch.clone, FLIP]), memory_format=torch.channels_last
    )
    (batch,) = loader
    assert batch.is_contiguous(memory_format=torch.channels_last) and torch.equal(
        batch, IMAGES.flip(3)
    )


@pytest.mark.parametrize("last", [[], [torch.clone]], ids=len)
def test_only_a_batch_with_another_size_takes_the_steps_in_python(target, last):
    data = IMAGES.clone()
    data[7] = 0
    steps = [lambda x: x if x.any() else x[:, :5] + 1, v2.RandomCrop(4), *last]
    made = epoch(data, steps, **target)
    assert made.shape == (12, 3, 4, 4) and (made[7] == 1).all()
    assert_same(made[:5], epoch(IMAGES, steps, size=1)[:5])


def test_a_step_sees_only_real_samples_and_may_change_its_size_before_a_resume():
    class Growing:
        def __init__(self, side):
            self.side = side

        def __call__(self, image):
            assert (image == IMAGES).flatten(1).all(1).any()
            return image[:, : self.side]

    def make(step):
        return Loader(IMAGES, 4, seed=0, transform=v2.Compose([step, v2.ColorJitter(0.5)]))

    loader, resumed = make(step := Growing(3)), make(Growing(5))
    list(loader)
    step.side = 5
    resumed.load_state_dict(loader.state_dict())
    with mock.patch.object(v2.ColorJitter, "forward", side_effect=AssertionError):
        assert_same(list(loader), list(resumed))


@pytest.mark.parametrize("ragged", [False, True])
def test_each_view_goes_back_to_the_kernels(target, ragged):
    images = [pixels(1, 3, 9 + i * ragged, 9)[0] for i in range(6)]
    first = v2.Compose([v2.Pad(1), v2.CenterCrop(8), FLIP])
    views = Views(first, v2.Compose([v2.CenterCrop(5), torch.neg, FLIP]), torch.numel)
    transform = v2.Compose([torch.bitwise_not, views])
    expected = torch.utils.data.default_collate(list(map(transform, images)))
    with mock.patch.object(type(FLIP), "forward", side_effect=AssertionError):
        assert_same(list(Loader(images, 6, transform=transform, **target)), [expected])


def test_views_after_an_unknown_step_draw_apart():
    crop = v2.RandomCrop(2)
    (views,) = Loader(IMAGES, 12, transform=v2.Compose([torch.clone, Views(crop, crop)]))
    assert (views[0] != views[1]).flatten(1).any(1).sum() > 6


def test_images_of_many_sizes_go_on_as_a_batch_once_they_have_one():
    images = [pixels(1, 3, 9 + i, 9)[0] for i in range(6)]
    steps = [torch.bitwise_not, v2.CenterCrop(8), FLIP, *PREPARE]
    loader = Loader(images, 6, transform=v2.Compose(steps))
    with mock.patch.object(type(FLIP), "forward", side_effect=AssertionError):
        (batch,) = loader
    assert_same(batch, torch.stack(list(map(v2.Compose(steps), images))))


def test_a_dataset_gives_its_step_pillow_images():
    steps = v1.Compose([lambda image: image.rotate(90), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    data = dataset("CIFAR10", 4, steps)
    assert_same(list(Loader(data, 4)), list(torch.utils.data.DataLoader(data, 4)))


@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_a_generator_that_only_a_late_sample_uses_is_seeded_for_it(draw):
    def step(row):
        return row.add_(draw()) if row > 8 else row

    def rows(size, seed):
        random.seed(seed), np.random.seed(seed)
        made = epoch(torch.arange(12.0)[:, None], [step], size).view(-1)
        assert draw() == (random.seed(seed), np.random.seed(seed), draw())[2]
        return made

    assert_same(made := rows(5, 0), rows(12, 1))
    assert made.floor().tolist() == list(range(12)) and len(made.frac().unique()) == 4


def test_steps_in_one_lambda_are_seeded_once_as_the_first_release_seeded_them():
    steps = v2.Compose([v2.RandAugment(), v2.RandomCrop(4)])
    for i, ours in enumerate(epoch(IMAGES, [lambda image: steps(image)])):
        torch.manual_seed(drawn.Key.at(0, 0, i).word(0))
        assert torch.equal(ours, steps(IMAGES[i]))
