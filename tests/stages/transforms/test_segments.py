"""Only the unknown steps run in Python, and the known ones around them on the batch."""

import itertools
import random
from unittest import mock

import drawn
import numpy as np
import pytest
import torch
from oracle import assert_same
from vision import MEAN, STD, dataset, pixels, v1, v2

from fastbatch import Loader, Views, pack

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


@pytest.mark.parametrize("by_key", [False, True])
def test_no_two_steps_share_their_draws_after_an_unknown_one(by_key):
    images = torch.arange(4, dtype=torch.uint8).view(1, 1, 2, 2).repeat(2_000, 1, 1, 1)
    steps = [v2.RandomSolarize(2), v2.RandomInvert(), v2.RandomPosterize(7)]
    own = [lambda image: image + (torch.rand(()) < 0.5) * torch.tensor(8, dtype=torch.uint8)]
    view = v2.Compose([*own, *steps])
    if by_key:
        (batch,) = Loader(dict.fromkeys("abc", images), 2_000, transform=dict.fromkeys("abc", view))
    else:
        (batch,) = Loader(images, 2_000, transform=Views(view, view, view))
    first, *others = batch.values() if by_key else batch
    kinds = [view.flatten(1).unique(dim=0, return_inverse=True)[1] for view in (first, *others)]
    for a, b in itertools.combinations(kinds, 2):
        pairs = torch.stack([a, b]).unique(dim=1).shape[1]
        assert pairs == len(a.unique()) * len(b.unique()) > 16  # every result meets every other


def test_an_unknown_step_draws_the_same_whichever_way_the_batch_has_gone():
    images = [pixels(1, 3, 9 + i, 9)[0] for i in range(4)]
    steps = [torch.clone, FLIP, lambda image: torch.rand(())]
    assert_same(epoch(images, steps, 1), epoch(images, steps, 4))


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("last", [[v1.ToTensor()], PREPARE], ids=["for PIL", "for tensors"])
def test_views_get_images_in_the_form_that_their_transform_would(last, stored):
    data = pack(list(map(v1.ToPILImage(), IMAGES)), transform=v1.Resize(4)) if stored else IMAGES
    view = v2.Compose([FLIP, *last])
    (batch,) = Loader(data, 12, transform=Views(view, view))
    assert_same(batch, [*Loader(data, 12, transform=view)] * 2)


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


@pytest.mark.parametrize(
    "steps",
    [
        [torch.neg, v2.ToImage()],
        [torch.neg, v2.ToImage(), v2.RandomInvert(1)],
        [v2.RandomInvert(1), v2.ToImage()],
        [torch.neg, v2.RandomInvert(1), v2.ToImage(), lambda x: x[0]],
        [lambda x: np.asarray(x).astype("f4"), v1.ToTensor(), lambda x: torch.cat([x, x, x])],
        [lambda x: x.numpy()[..., None], v2.ToImage()],
        [torch.neg, v2.ToPILImage(), v2.PILToTensor()],
    ],
    ids=range(7),
)
def test_a_grey_image_gains_its_channel_though_no_pixel_changes(steps):
    grey = IMAGES[:, 0].contiguous()
    expected = torch.stack([v2.Compose(steps)(image) for image in grey])
    assert torch.equal(epoch(grey, steps), expected)


@pytest.mark.parametrize("step", [FLIP, v2.CenterCrop(4), v2.RandomInvert(1)])
def test_an_array_that_a_step_makes_is_passed_over_as_by_torchvision(step):
    steps = [lambda x: x.permute(1, 2, 0).numpy(), step, v2.ToImage()]
    assert torch.equal(epoch(IMAGES, steps), IMAGES)
