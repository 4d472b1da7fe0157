"""Masks, boxes and keypoints move with their image, however they come."""

import collections
import pickle

import pytest
import torch
from oracle import assert_same, torch_batch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset
from vision import Transformed, pixels, torchvision, v1, v2

import fastbatch
from fastbatch import Loader, ShardLoader

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("ignore:.*in Python")]
tv = torchvision.tv_tensors
Pair = collections.namedtuple("Pair", "image mask")
IMAGES, MASKS = pixels(4, 3, 6, 8), pixels(4, 6, 8) % 3 * 100
PAIRS = [(tv.Image(image), tv.Mask(mask)) for image, mask in zip(IMAGES, MASKS, strict=True)]
FLIP = v2.RandomHorizontalFlip(1)
HALVE = v2.Resize((3, 4), v1.InterpolationMode.NEAREST)  # which the kernels do exactly
PREPARE = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.25] * 3)]


def boxes(i, canvas=(6, 8)):
    return tv.BoundingBoxes([[i, 1, 2, 3]], format="XYWH", canvas_size=canvas)


SAMPLES = {
    "tuple": PAIRS,
    "mask first": [pair[::-1] for pair in PAIRS],
    "namedtuple": [Pair(*pair) for pair in PAIRS],
    "dict": [{"name": "a", "image": image, "mask": mask} for image, mask in PAIRS],
    "target": [(x, {"boxes": boxes(i), "n": i, "masks": m}) for i, (x, m) in enumerate(PAIRS)],
    "video": [(tv.Video(IMAGES[:2]), mask, 1) for _, mask in PAIRS],
    "mask alone": [mask for _, mask in PAIRS],
    "boxes alone": list(map(boxes, range(4))),
}
if hasattr(tv, "KeyPoints"):
    SAMPLES["points"] = [(x, tv.KeyPoints([[1, 2]], canvas_size=(6, 8))) for x, _ in PAIRS]


def whole(data, transform):
    (batch,) = Loader(data, 4, transform=transform)
    return batch


MASK_FIRST = {
    "samples": lambda other: list(zip(map(tv.Mask, MASKS), other, strict=True)),
    "columns": lambda other: (tv.Mask(MASKS), other),
    "store": lambda other: fastbatch.pack((tv.Mask(MASKS), other)),
}


@pytest.mark.parametrize("make", MASK_FIRST.values(), ids=MASK_FIRST)
def test_a_plain_image_moves_with_the_mask_before_it_and_a_label_does_not(make):
    labels = torch.arange(8).view(4, 2)
    for other, expected in (IMAGES, IMAGES.flip(-1)), (labels, labels):
        masks, made = whole(make(other), FLIP)
        assert torch.equal(masks, MASKS.flip(-1)) and torch.equal(made, expected)


@pytest.mark.parametrize("make", MASK_FIRST.values(), ids=MASK_FIRST)
def test_an_array_after_a_mask_is_its_image(make):
    data = make(IMAGES.permute(0, 2, 3, 1).contiguous().numpy())
    masks, images = whole(data, v2.Compose([v2.ToImage(), FLIP]))
    assert torch.equal(masks, MASKS.flip(-1)) and torch.equal(images, IMAGES.flip(-1))


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("steps", [[FLIP], [FLIP, HALVE], [HALVE]])
def test_a_sample_is_transformed_as_by_torchvision(kind, steps):
    samples = SAMPLES[kind]
    transform = v2.Compose(steps + PREPARE * ("alone" not in kind))
    expected = torch_batch(list(map(transform, samples)), range(4))
    for data in samples, fastbatch.pack(samples):
        assert_same(whole(data, transform), expected)


def test_so_it_is_from_files_shards_subsets_and_pickles(tmp_path):
    pytest.importorskip("safetensors")
    samples, store = SAMPLES["target"], fastbatch.pack(SAMPLES["target"])
    expected = torch_batch(list(map(FLIP, samples)), range(4))
    paths = tmp_path / "a", tmp_path / "b", tmp_path / "all"
    for part, path in zip((store[:1], store[1:], store), paths, strict=True):
        part.save(path)
    for data in fastbatch.load(paths[2]), store[:], pickle.loads(pickle.dumps(store)):
        assert_same(whole(data, FLIP), expected)
    assert_same(list(ShardLoader(paths[:2], 4, transform=FLIP)), [expected])
    parts = ShardLoader([samples[:1], samples[1:]], 4, load=list, transform=FLIP)
    assert_same(list(parts), [expected])
    assert_same(FLIP(store[1])[1]["boxes"].tolist(), FLIP(samples[1])[1]["boxes"].tolist())


@pytest.mark.parametrize(
    "columns",
    [
        (IMAGES, tv.Mask(MASKS)),
        Subset(TensorDataset(tv.Image(IMAGES), tv.Mask(MASKS)), range(4)),
        (list(IMAGES), SAMPLES["mask alone"]),
        fastbatch.pack((IMAGES, tv.Mask(MASKS))),
        (fastbatch.pack(IMAGES), fastbatch.pack(tv.Mask(MASKS))),
        fastbatch.pack(PAIRS, memory_format=torch.channels_last),
        fastbatch.pack(PAIRS, transform=v2.Pad(0)),
        fastbatch.pack(PAIRS, transform=v2.RandomErasing(0)),
        [(v1.ToPILImage()(image), mask) for image, mask in PAIRS],
        ConcatDataset(
            [TensorDataset(IMAGES[i : i + 2], tv.Mask(MASKS[i : i + 2])) for i in (0, 2)]
        ),
        StackDataset(IMAGES, tv.Mask(MASKS)),
        StackDataset(
            IMAGES, ConcatDataset([tv.Mask(MASKS[:1]), Subset(tv.Mask(MASKS), [1, 2, 3])])
        ),
    ],
    ids=range(12),
)
def test_a_mask_is_flipped_with_its_image(columns):
    assert_same(whole(columns, FLIP), [IMAGES.flip(-1), MASKS.flip(-1)])


def test_a_converted_mask_is_a_mask():
    columns = IMAGES, fastbatch.Convert(tv.Mask(MASKS), torch.int64)
    assert_same(whole(columns, FLIP), [IMAGES.flip(-1), MASKS.flip(-1).long()])


def test_so_is_one_that_the_datasets_own_transform_makes():
    class Own(Transformed):
        def __getitem__(self, index):
            return IMAGES[index], self.transform(self.items[index])

    data = Own(MASKS, lambda mask: tv.Mask(mask))
    assert_same(whole(data, FLIP), [IMAGES.flip(-1), MASKS.flip(-1)])
    with pytest.raises(TypeError, match="Pass transform= with the samples, and not with their"):
        whole(fastbatch.pack(data), FLIP)


def test_the_advice_for_columns_that_are_datasets():
    columns = IMAGES, Transformed(SAMPLES["mask alone"], None)
    with pytest.raises(TypeError, match=r"join datasets by torch.utils.data.StackDataset"):
        whole(columns, FLIP)
    assert_same(whole(StackDataset(*columns), FLIP), [IMAGES.flip(-1), MASKS.flip(-1)])


def test_it_comes_after_the_own_transform_of_the_image():
    data = StackDataset(list(IMAGES), SAMPLES["mask alone"])

    class Own(Transformed):
        def __getitem__(self, index):
            image, mask = self.items[index]
            return self.transform(image), mask

    batch = whole(Own(data, v2.RandomInvert(1)), FLIP)
    assert_same(batch, [255 - IMAGES.flip(-1), MASKS.flip(-1)])


def test_steps_that_move_nothing_stay_fused_and_leave_the_mask():
    transform = v2.Compose(PREPARE)
    (batch,) = Loader(PAIRS, 4, transform=transform, pad=True)
    assert_same(batch.data, torch_batch(list(map(transform, PAIRS)), range(4)))


def test_the_advice_for_a_transform_of_the_image_alone():
    for transform in torch.neg, v1.RandomHorizontalFlip():
        with pytest.raises(ValueError, match=r"2 arguments, since its masks.*v2.Lambda\(f, type"):
            whole(PAIRS, transform)
    assert_same(whole(PAIRS, v2.Lambda(torch.neg, tv.Image)), [-IMAGES, MASKS])
    assert_same(whole(PAIRS, lambda image, mask: (-image, mask + 1)), [-IMAGES, MASKS + 1])


def test_the_advice_for_random_crops_under_two_keys():
    crop, plain = v2.RandomCrop(3), {"image": MASKS[:, None], "mask": MASKS[:, None]}
    with pytest.raises(ValueError, match=r"Wrap each mask in tv_tensors.Mask.*with that store"):
        whole(plain, {"image": crop, "mask": v2.RandomCrop(3)})
    together = whole({**plain, "mask": tv.Mask(plain["mask"])}, crop)
    assert_same(together["image"], together["mask"])
    apart = whole(fastbatch.pack(plain, transform={"image": crop}), {"mask": crop})
    assert apart["image"].shape == apart["mask"].shape and not torch.equal(*apart.values())


def test_transforms_by_key_may_not_leave_a_mask_behind():
    samples = SAMPLES["dict"]
    for data in samples, fastbatch.pack(samples), {"image": IMAGES, "mask": tv.Mask(MASKS)}:
        with pytest.raises(ValueError, match=r"would not move data\['mask'\] as it moves"):
            whole(data, {"image": FLIP})
        batch = whole(data, {"image": FLIP, "mask": v2.Compose([FLIP, v2.Resize(3)])})
        assert_same(batch["mask"], v2.Resize(3)(tv.Mask(MASKS.flip(-1))).as_subclass(torch.Tensor))


def test_the_advice_for_boxes_that_a_store_cannot_make_again():
    samples = [boxes(1, (6, 8 + i)) for i in range(4)]
    with pytest.raises(TypeError, match=r"canvas sizes. Pass transform= with the dataset"):
        whole(fastbatch.pack(samples), FLIP)
    assert_same(whole(samples, FLIP), torch_batch(list(map(FLIP, samples)), range(4)))


def test_the_advice_for_an_image_that_v2_would_pass_over():
    arrays = [(image.permute(1, 2, 0).numpy(), mask) for image, mask in PAIRS]
    label_first = [(torch.arange(3), IMAGES[0], mask) for _, mask in PAIRS]
    for samples in arrays, label_first:
        with pytest.raises(TypeError, match=r"does not find its image.*v2.ToImage\(\) first"):
            whole(samples, FLIP)
    assert_same(whole(arrays, v2.Compose([v2.ToImage(), FLIP])), [IMAGES.flip(-1), MASKS.flip(-1)])
    with pytest.raises(TypeError, match="does not look into a UserDict"):
        whole(list(map(collections.UserDict, SAMPLES["dict"])), FLIP)
