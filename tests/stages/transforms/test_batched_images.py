"""The transforms that run on a whole batch, with the tolerances of docs/transforms.md."""

import drawn
import pytest
import torch
from oracle import assert_owned
from vision import MEAN, STD, both, pixels, v1, v2

import fastbatch

pytestmark = [
    pytest.mark.torchvision,
    pytest.mark.filterwarnings("error:.*in Python"),
]
MODES = v1.InterpolationMode
DTYPES = pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])


@pytest.fixture
def errors(target):
    def errors(transform, dtype, channels=3, pillow=False):
        """Of each value, in levels of 255."""
        data = pixels(24, channels, 20, 26)
        data = data if dtype == torch.uint8 else data / 255
        if pillow:
            data, transform = (
                list(map(v1.ToPILImage(), data)),
                v2.Compose([transform, v2.ToImage()]),
            )
        (ours,) = fastbatch.Loader(data, 24, seed=3, transform=transform, **target)
        each = (drawn.image(transform, x, drawn.Key.at(3, 0, i)) for i, x in enumerate(data))
        theirs = torch.stack(list(each))
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert_owned(ours, target["device"])
        return (ours.cpu().double() - theirs).abs() * (1 if ours.dtype == torch.uint8 else 255)

    return errors


@DTYPES
@pytest.mark.parametrize("size", [8, (24, 31)])
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("mode", [MODES.BILINEAR, MODES.BICUBIC])
def test_resized_crops(errors, dtype, size, antialias, mode):
    crop = v2.RandomResizedCrop(size, interpolation=mode, antialias=antialias)
    most = 0.01 if dtype == torch.float32 else 1 if mode == MODES.BILINEAR else 2
    assert errors(crop, dtype).max() <= most


@pytest.mark.parametrize("mode", [MODES.NEAREST, MODES.NEAREST_EXACT])
def test_nearest_resized_crops(errors, mode):
    assert errors(v2.RandomResizedCrop((9, 30), interpolation=mode), torch.uint8).max() == 0


@both
def test_resized_crops_of_pillow_images(errors, T):
    assert errors(T.RandomResizedCrop(16), torch.uint8, pillow=True).max() <= 1


def test_a_box_that_never_fits_is_the_middle():
    data, crop = pixels(4, 3, 8, 40) / 255, v2.RandomResizedCrop(8, scale=(0.9, 1))
    ours = fastbatch.pack(data, transform=crop).collate(range(4))
    torch.testing.assert_close(ours, torch.stack(list(map(crop, data))))


@both
@DTYPES
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    "amounts", [(0.4, 0.4, 0.4, 0.1), (0.8, 0, 0, 0), (0, 0.5, 0.9, 0), (0, 0, 0, 0.5)]
)
def test_color_jitter(errors, T, dtype, channels, amounts):
    found = errors(T.ColorJitter(*amounts), dtype, channels)
    assert found.max() <= (0.01 if dtype == torch.float32 else 3)
    assert found.mean() <= 0.1


@both
@DTYPES
def test_grayscale(errors, T, dtype):
    transform = T.Compose([T.RandomGrayscale(0.5), T.RandomHorizontalFlip(), T.Grayscale()])
    assert errors(T.RandomGrayscale(0.5), dtype).max() <= 0.01
    assert errors(transform, dtype).max() <= 0.01


AFFINE = {
    "rotation": lambda T, **more: T.RandomRotation(60, **more),
    "off_center": lambda T, **more: T.RandomRotation((10, 100), center=(4, 7), fill=1, **more),
    "all": lambda T, **more: T.RandomAffine(30, (0.2, 0.1), (0.7, 1.3), (-9, 20, 5, 15), **more),
    "shear": lambda T, **more: T.RandomAffine(0, shear=25, center=(3, 9), fill=(1, 0, 1), **more),
}


@both
@DTYPES
@pytest.mark.parametrize("name", AFFINE)
def test_affine_maps(errors, T, dtype, name):
    smooth = errors(AFFINE[name](T, interpolation=MODES.BILINEAR), dtype)
    assert smooth.max() <= (0.01 if dtype == torch.float32 else 1)
    assert (errors(AFFINE[name](T), dtype) > 0).double().mean() <= 0.001


def test_the_kernel_goes_on_after_the_others(target):
    jitter = v2.RandomApply([v2.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.8)
    first = v2.RandomCrop(18, 2), v2.RandomResizedCrop(12), v2.RandomHorizontalFlip()
    last = v2.RandomGrayscale(0.2), v2.Resize(9), v2.Normalize(MEAN, STD), v2.RandomErasing()
    transform = v2.Compose([*first, jitter, *last])
    data, layout = pixels(6, 3, 20, 20) / 255, torch.channels_last
    (ours,) = fastbatch.Loader(data, 6, seed=3, transform=transform, memory_format=layout, **target)
    theirs = [drawn.image(transform, x, drawn.Key.at(3, 0, i)) for i, x in enumerate(data)]
    torch.testing.assert_close(ours.cpu(), torch.stack(theirs), rtol=0, atol=1e-4)
    assert ours.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("channels", [1, 2, 5])
def test_any_number_of_channels_is_resized_and_moved(errors, channels):
    assert errors(v2.RandomResizedCrop((33, 70)), torch.uint8, channels).max() <= 1
    assert errors(v2.RandomRotation(60, MODES.BILINEAR), torch.uint8, channels).max() <= 1
