"""The policies, their operations alone, blurs and choices: torchvision's results for our draws."""

import collections
from unittest import mock

import drawn
import pytest
import torch
from oracle import assert_owned, assert_same
from scipy.stats import chi2_contingency
from vision import MEAN, STD, both, dataset, pixels, v1, v2

from fastbatch import Loader

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("error:.*in Python")]
BILINEAR = v1.InterpolationMode.BILINEAR
DTYPES = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
MOVES = "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate"


def images(count, channels=3, dtype=torch.uint8, size=(21, 26)):
    """Each has a range of its own. The first is flat."""
    spans = torch.linspace(0, 1, count).view(-1, 1, 1, 1)
    made = (pixels(count, channels, *size) * spans + 40 * (1 - spans)).to(torch.uint8)
    return made if dtype == torch.uint8 else (made / 255).to(dtype)


def errors(transform, data, target):
    """Of each value, in levels of 255."""
    (ours,) = Loader(data, len(data), seed=3, transform=transform, **target)
    each = (drawn.image(transform, x, drawn.Key.at(3, 0, i)) for i, x in enumerate(data))
    theirs = torch.stack(list(each))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert_owned(ours, target["device"])
    return (ours.cpu().double() - theirs).abs() * (1 if ours.dtype == torch.uint8 else 255)


ALONE = {
    "invert": (lambda T, top: T.RandomInvert(0.7), 0),
    "solarize": (lambda T, top: T.RandomSolarize(0.4 * top, 0.7), 0),
    "posterize": (lambda T, top: T.RandomPosterize(3, 0.7), 0),
    "no bits": (lambda T, top: T.RandomPosterize(0, 0.7), 0),
    "equalize": (lambda T, top: T.RandomEqualize(0.7), 0),
    "autocontrast": (lambda T, top: T.RandomAutocontrast(0.7), 1),
    "sharpen": (lambda T, top: T.RandomAdjustSharpness(2.5, 0.7), 1),
    "soften": (lambda T, top: T.RandomAdjustSharpness(0, 0.7), 1),
    "blur": (lambda T, top: T.GaussianBlur((3, 9)), 1),
    "wide blur": (lambda T, top: T.GaussianBlur(41, 6), 1),
}


@both
@DTYPES
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ALONE)
def test_each_operation_alone(target, T, dtype, channels, name):
    make, most = ALONE[name]
    transform, data = make(T, 255 if dtype == torch.uint8 else 1), images(12, channels, dtype)
    if T is v1 and dtype != torch.uint8 and name in ("posterize", "no bits", "equalize"):
        with pytest.raises(ValueError, match=r"Only torch\.uint8"):
            transform.p = 1
            Loader(data, transform=transform, **target)
        return
    found = errors(transform, data, target)
    assert found.max() <= (most if dtype == torch.uint8 else 0.01)
    assert found.mean() <= 0.05


@pytest.mark.parametrize("name", ["equalize", "autocontrast", "sharpen", "blur"])
@pytest.mark.parametrize("size", [(1, 1), (2, 40), (47, 53)], ids=str)
def test_images_of_odd_sizes(target, name, size):
    transform = v2.GaussianBlur(min(size) | 1) if name == "blur" else ALONE[name][0](v2, 255)
    assert errors(transform, images(5, size=size), target).max() <= ALONE[name][1]


@pytest.mark.parametrize(("dtype", "most"), [(torch.float64, 0.01), (torch.bfloat16, 4)])
def test_other_floats(target, dtype, most):
    steps = v2.RandomResizedCrop(9), v2.GaussianBlur(3), v2.RandomAdjustSharpness(1.5)
    assert errors(v2.Compose(steps), images(6, dtype=dtype), target).max() <= most


def least_errors(policy, ours, image, name, magnitude):
    """A pixel that comes from exactly between two may take either, so the map is nudged too."""
    nudges = (1, 1 - 1e-5, 1 + 1e-5) if name in MOVES[:2] + MOVES[4:] else (1,)
    each = (drawn.operated(policy, image, name, magnitude * nudge) for nudge in nudges)
    found = torch.stack([(ours.double() - own).abs() for own in each]).amin(0)
    return found * (1 if ours.dtype == torch.uint8 else 255)


@pytest.mark.parametrize(
    ("T", "dtype"), [(v1, torch.uint8), (v2, torch.uint8), (v2, torch.float32)], ids=str
)
@pytest.mark.parametrize("options", [{}, {"interpolation": BILINEAR, "fill": [1, 0, 1]}], ids=len)
@pytest.mark.parametrize("kind", ["RandAugment", "TrivialAugmentWide"])
def test_each_operation_of_a_policy(target, T, dtype, options, kind):
    policy = getattr(T, kind)(*[1, 17] * (kind == "RandAugment"), **options)
    data, seen = images(96, dtype=dtype), set()
    (batch,) = Loader(data, 96, seed=3, transform=policy, **target)
    for i, (ours, image) in enumerate(zip(batch.cpu(), data, strict=True)):
        ((name, magnitude),) = drawn.operations(policy, image.shape[1:], drawn.Key.at(3, 0, i))
        found = least_errors(policy, ours, image, name, magnitude)
        if name in MOVES and not options:
            assert (found > 0).double().mean() <= 0.002, name
        else:
            is_exact = name in ("Identity", "Posterize", "Solarize", "Equalize")
            assert found.max() <= (0.01 if dtype == torch.float32 else 1 - is_exact), name
        seen.add(name)
    assert len(seen) == 14


POLICIES = {
    "RandAugment": lambda T, **more: T.RandAugment(3, 7, 12, **more),
    "TrivialAugmentWide": lambda T, **more: T.TrivialAugmentWide(5, **more),
    **{
        each.name: lambda T, each=each, **more: T.AutoAugment(each, **more)
        for each in v1.AutoAugmentPolicy
    },
}


@both
@pytest.mark.parametrize("name", POLICIES)
def test_a_policy_applies_its_operations_in_turn(target, T, name):
    """A later operation can magnify a level's difference in an earlier one, in a few pixels."""
    policy = POLICIES[name](T, interpolation=BILINEAR)
    found = errors(T.Compose([T.RandomHorizontalFlip(), policy]), images(80)[40:], target)
    assert (found > 0).double().mean() < 0.01
    assert (found > 2).double().mean((1, 2, 3)).max() < 0.05


@both
@pytest.mark.parametrize("name", POLICIES)
def test_operations_magnitudes_and_signs_are_as_likely_as_in_torchvision(T, name):
    """The tests above show that `drawn.operations` is what the kernels apply."""
    policy, image, count, calls = POLICIES[name](T), pixels(1, 3, 8, 10)[0], 6_000, []

    def note(image, operation, magnitude, **_):
        magnitude /= 255 if operation == "Solarize" and T is v1 else 1
        calls[-1].append((operation, round(magnitude, 3) + 0.0))
        return image

    owner, function = (v1.autoaugment, "_apply_op")
    if T is v2:
        owner, function = policy, "_apply_image_or_video_transform"
    with mock.patch.object(owner, function, note):
        for _ in range(count):
            calls.append([])
            policy(image)
    each = (drawn.operations(policy, (8, 10), drawn.Key.at(0, 0, i)) for i in range(count))
    ours = [[(operation, round(value, 3) + 0.0) for operation, value in own] for own in each]
    figures = [lambda own: tuple(own[:1]), lambda own: tuple(own[-1:])]
    figures += [lambda own: tuple(operation for operation, _ in own[:2])]
    figures += [lambda own: tuple(value < 0 for _, value in own)]
    for figure in figures:
        counts = [collections.Counter(map(figure, own)) for own in (ours, calls)]
        kinds = [kind for kind, both in (counts[0] + counts[1]).items() if both >= 10]
        assert chi2_contingency([[own[kind] for kind in kinds] for own in counts]).pvalue > 1e-4


CHOICES = {
    "colours": lambda T: [T.RandomInvert(1), T.RandomPosterize(2), T.Pad(0)],
    "crops": lambda T: [T.RandomCrop((21, 26), 3), T.RandomVerticalFlip(), T.RandomSolarize(99)],
    "nested": lambda T: (
        [T.RandomApply([T.RandomChoice([T.RandomInvert(1), T.RandomEqualize(1)])])] * 3
    ),
    "sizes": lambda T: [
        T.CenterCrop(9),
        T.RandomCrop(9),
        T.Compose([T.RandomInvert(), T.RandomCrop(9)]),
    ],
    "between": lambda T: [T.Compose([T.Pad(2), T.RandomInvert(1), T.CenterCrop((21, 26))])] * 3,
}


@both
@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("chances", [None, [3, 0, 1]], ids=str)
def test_a_random_choice(target, T, name, chances):
    choice = T.RandomChoice(CHOICES[name](T), chances)
    assert errors(T.Compose([choice, T.RandomHorizontalFlip()]), images(24), target).max() == 0


def test_a_choice_of_sizes_is_left_to_python():
    choice = v2.RandomChoice([v2.CenterCrop(9), v2.CenterCrop(12)])
    with pytest.warns(UserWarning, match="RandomChoice cannot be fused here: it changes the size"):
        (batch,) = Loader(images(4), 4, transform=v2.Compose([choice, v2.CenterCrop(4)]))
    assert batch.shape == (4, 3, 4, 4)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (v2.RandAugment(magnitude=31), "its magnitude is 31, but it has only 31 bins"),
        (v2.RandAugment(fill=[1, 2]), "it fills with 2 values"),
        (v2.GaussianBlur(43), "reaches past the reflected image"),
        (v1.RandomChoice([v1.RandomInvert()], [0]), "one above 0"),
    ],
)
def test_a_step_that_does_not_fit_is_refused_when_packing(step, message):
    with pytest.raises(ValueError, match=message):
        Loader(images(2), transform=step)


def test_a_policy_whose_operations_were_replaced_runs_in_python():
    policy = v2.RandAugment(1)
    policy._AUGMENTATION_SPACE = {"Invert": (lambda *_: None, False)}
    with pytest.warns(UserWarning, match="RandAugment is no transform"):
        assert_same(list(Loader(images(4), 4, transform=policy)), [255 - images(4)])


def test_a_datasets_own_recipe_has_the_same_batches_on_every_backend(target):
    first = (
        v1.RandomCrop(32, 4),
        v1.RandomHorizontalFlip(),
        v1.AutoAugment(v1.AutoAugmentPolicy.CIFAR10),
    )
    last = v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomErasing()
    data = dataset("CIFAR10", 30, v1.Compose([*first, *last]))
    expected = list(Loader(data, 30, True, seed=1, backend="torch"))
    assert_same(list(Loader(data, 30, True, seed=1, **target)), expected)
    assert_same(
        [torch.cat(each) for each in zip(*Loader(data, 7, True, seed=1, **target), strict=True)],
        expected[0],
    )
