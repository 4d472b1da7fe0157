"""A transform gets each PIL image with its mode and its metadata."""

import pickle

import pytest
import torch
from oracle import assert_same, torch_batch
from torch.utils.data import ConcatDataset
from vision import Transformed, dataset, pixels, torchvision, v1, v2

import fastbatch
from fastbatch import Loader, ShardLoader

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("ignore:.*in Python")]
ImageOps = pytest.importorskip("PIL.ImageOps")
FLIP = v1.RandomVerticalFlip(1)


def pictures(channels=3):
    return list(map(v1.ToPILImage(), pixels(3, channels, 12, 12)))


def check(data):
    loader, expected = Loader(data, len(data)), [torch_batch(data, range(len(data)))]
    assert_same([*loader, *loader], expected * 2)
    return loader


@pytest.mark.parametrize("channels", [2, 4])
@pytest.mark.parametrize(
    "step", [v1.Resize(6), v2.RandomRotation((30, 30), v1.InterpolationMode.BILINEAR)]
)
def test_colours_are_weighted_by_their_alpha(channels, step):
    check(Transformed(pictures(channels), v1.Compose([FLIP, step, v1.ToTensor()])))


def test_opaque_images_stay_on_the_fast_path_until_they_are_padded():
    images = [image.convert("RGBA") for image in pictures()]
    Loader(images, 3, transform=v1.Compose([FLIP, v1.Resize(6)]), pad=True)
    check(Transformed(images, v1.Compose([FLIP, v1.Pad(3), v1.Resize(6), v1.ToTensor()])))


@pytest.mark.parametrize("before", [[], [FLIP]], ids=["first", "after a fused step"])
def test_it_sees_the_exif_orientation_of_a_photo(before, tmp_path):
    (tmp_path / "photos").mkdir()
    for image, orientation in zip(images := pictures(), (1, 6, 3), strict=True):
        (exif := image.getexif())[0x0112] = orientation
        image.save(tmp_path / "photos" / f"{orientation}.jpg", exif=exif)
    steps = v1.Compose([*before, v1.Lambda(ImageOps.exif_transpose), v1.ToTensor()])
    photos = torchvision.datasets.ImageFolder(tmp_path, steps)
    store = check(photos).store
    assert_same(store.subset([2, 1]).collate([0, 1]), torch_batch(photos, [2, 1]))
    check(Transformed(images, v1.Compose([ImageOps.exif_transpose, v1.ToTensor()])))


def _dpi(image):
    return image.info["dpi"]


def test_info_goes_with_its_image_through_shards_and_pickles():
    for dpi, image in enumerate(images := pictures()):
        image.info["dpi"] = dpi
    (batch,) = ShardLoader([images[:1], images[1:]], 3, load=list, transform=_dpi)
    store = pickle.loads(pickle.dumps(fastbatch.pack(images, transform=_dpi)[1:]))
    assert (batch.tolist(), store.collate([1, 0]).tolist()) == ([0, 1, 2], [2, 1])


@pytest.mark.parametrize("modes", [("RGB", "L", "CMYK"), ("P", "P", "P"), ("LA", "1", "YCbCr")])
def test_images_of_any_modes_can_be_converted_by_the_transform(modes):
    images = [image.convert(mode) for image, mode in zip(pictures(), modes, strict=True)]
    check(Transformed(images, v1.Compose([FLIP, lambda x: x.convert("RGB"), v1.ToTensor()])))


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_a_step_gets_each_image_of_a_batch_with_its_own_pixels(channels):
    images = list(map(v1.ToPILImage(), pixels(5, channels, 7, 11)))
    check(Transformed(images, v1.Compose([lambda x: x.rotate(20), v1.ToTensor()])))


@pytest.mark.parametrize("mode", ["P", "CMYK", "1", "I", "I;16", "F"])
def test_known_steps_treat_each_mode_as_pillow_does(mode):
    images = [image.convert(mode) for image in pictures()]
    check(Transformed(images, v1.Compose([FLIP, v1.Resize(7), v1.ToTensor()])))


def test_an_edit_of_an_image_does_not_reach_the_store():
    def halved(image):
        image.thumbnail((image.width // 2,) * 2)
        return v1.ToTensor()(image)

    loader = Loader([image.convert("CMYK") for image in pictures()], 3, transform=halved)
    assert [batch.shape for batch in [*loader, *loader]] == [(3, 4, 6, 6)] * 2


def test_a_store_of_pillow_images_gives_them_back_unless_the_steps_take_tensors():
    data = dataset("CIFAR10", 3)
    store, grey = fastbatch.pack(data), lambda image: v1.ToTensor()(image.convert("L"))
    expected = torch.stack([grey(image) for image, _ in data])
    for transform in grey, fastbatch.deterministic(lambda image: grey(image)):
        assert_same(fastbatch.pack(store, transform=transform).collate(range(3))[0], expected)
    images = store.collate(range(3))[0]
    with pytest.raises(ValueError, match=r"v2.ToImage\(\) makes a tensor of that"):
        fastbatch.pack(store, transform=torch.neg)
    for steps in [v2.ToImage(), torch.neg], [torch.neg, v2.ToDtype(torch.uint8)]:
        batch = fastbatch.pack(store, transform=v2.Compose(steps)).collate(range(3))
        assert_same(batch[0], -images)


def test_plain_and_augmented_copies_can_be_concatenated():
    flipped = v1.Compose([FLIP, v1.ToTensor()])
    check(ConcatDataset([Transformed(pictures(), each) for each in (v1.ToTensor(), flipped)]))
    check(ConcatDataset([dataset("CIFAR10", 2, each) for each in (flipped, v1.ToTensor())]))
