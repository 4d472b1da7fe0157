"""Given our draws, the kernels give torchvision's images."""

import random

import drawn
import pytest
import torch
from oracle import assert_owned, assert_same
from vision import MEAN, STD, both, pixels, v1, v2

import fastbatch
from fastbatch.store.store import engine_of

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("error:.*in Python")]


def check(data, transform, target, samples=None, atol=0, **options):
    loader = fastbatch.Loader(data, 4, seed=5, transform=transform, **target, **options)
    loader.set_epoch(2)
    batches = list(loader)
    expected = [
        drawn.image(transform, sample, drawn.Key.at(5, 2, position)).as_subclass(torch.Tensor)
        for position, sample in enumerate(data if samples is None else samples)
    ]
    torch.testing.assert_close(torch.cat(batches).cpu(), torch.stack(expected), rtol=0, atol=atol)
    return batches[0]


def as_pillow(images):
    return list(map(v1.ToPILImage(), images))


@both
@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_crops_with_every_padding(T, mode, target):
    crop = T.RandomCrop((8, 9), [1, 2, 3, 4], fill=7, padding_mode=mode)
    transform = T.Compose([crop, T.RandomHorizontalFlip(), T.RandomVerticalFlip(0.3)])
    assert_owned(check(pixels(7, 3, 9, 7), transform, target), target["device"])


GEOMETRY = {
    "pad_if_needed": lambda T: [T.RandomCrop((12, 9), 1, pad_if_needed=True)],
    "edge_if_needed": lambda T: [T.RandomCrop(11, (1, 0), True, padding_mode="reflect")],
    "center": lambda T: [T.RandomHorizontalFlip(), T.CenterCrop((4, 10)), T.CenterCrop(3)],
    "pad": lambda T: [T.Pad((2, 1), 9), T.RandomCrop(8), T.Pad(2, padding_mode="symmetric")],
    "negative": lambda T: [T.Pad([-1, 2, 1, -2]), T.RandomVerticalFlip()],
    "erase": lambda T: [T.RandomErasing(0.8, value=3), T.RandomCrop(7, 2), T.RandomErasing(1)],
    "apply": lambda T: [
        T.RandomApply([T.RandomCrop((9, 7), 2), T.RandomApply([T.RandomHorizontalFlip(1)])], 0.7)
    ],
}


@both
@pytest.mark.parametrize("name", GEOMETRY)
def test_geometry(T, name, target):
    check(pixels(7, 2, 9, 7), T.Compose(GEOMETRY[name](T)), target)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.int16, torch.float16, torch.float32, torch.int64, torch.float64]
)
def test_any_dtype_is_moved_as_it_is(dtype, target):
    data = (pixels(5, 1, 6, 6) % 100).to(dtype)
    check(data, v2.Compose([v2.RandomCrop(6, 2, fill=1), v2.RandomHorizontalFlip()]), target)


@pytest.mark.parametrize("shape", [(6, 5), (2, 3, 6, 5), (3, 40, 41)])
def test_masks_videos_and_images_of_several_tiles(shape, target):
    transform = v1.Compose([v1.RandomCrop(shape[-2:], 2), v1.RandomHorizontalFlip()])
    check(pixels(3, *shape), transform, target)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("value", [0, (1, 2, 3), "random"])
def test_the_usual_pipeline_on_pillow_images(value, memory_format, target):
    steps = v1.RandomCrop(8, 2, fill=(1, 2, 3)), v1.RandomHorizontalFlip(), v1.ToTensor()
    transform = v1.Compose([*steps, v1.Normalize(MEAN, STD), v1.RandomErasing(0.7, value=value)])
    images = as_pillow(pixels(6, 3, 8, 8))
    batch = check(images, transform, target, memory_format=memory_format)
    assert batch.is_contiguous(memory_format=memory_format)


VALUES = {
    "to_dtype": (torch.uint8, [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]),
    "unscaled": (torch.uint8, [v2.ToDtype(torch.float64)]),
    "convert": (torch.uint8, [v1.ConvertImageDtype(torch.float16)]),
    "int16": (torch.int16, [v2.ToDtype(torch.float32, scale=True)]),
    "int32": (torch.int32, [v2.ToDtype(torch.float32)]),
    "floats": (torch.float32, []),
    "twice": (torch.float32, [v1.Normalize(0.5, 2)]),
    "doubles": (torch.float64, [v2.ToDtype(torch.float32)]),
    "gated": (torch.float32, [v2.RandomApply([v2.Normalize([1], [2]), v2.RandomVerticalFlip()])]),
}


@pytest.mark.parametrize("name", VALUES)
def test_padding_before_and_after_the_values_change(name, target):
    dtype, steps = VALUES[name]
    after = v2.Normalize(MEAN, STD), v2.RandomCrop(6, 1, fill=2)
    transform = v2.Compose([v2.RandomCrop(6, 1, fill=3), *steps, *after])
    check(pixels(5, 3, 6, 6).to(dtype), transform, target)


@pytest.mark.parametrize("shape", [(7, 6, 3), (7, 6)])
@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v1.RandomCrop(5, 1), v1.Normalize(0.5, 0.25), v1.RandomErasing()],
        [v1.ToPILImage(), v1.RandomCrop(5, 1), v1.PILToTensor()],
        [v2.ToImage(), v2.RandomHorizontalFlip()],
    ],
)
def test_numpy_arrays_have_their_channels_last(shape, steps, target):
    check(pixels(5, *shape).numpy(), v2.Compose(steps), target)


def test_a_transform_for_pillow_takes_the_pixels_of_a_tensor(target):
    data, transform = pixels(5, 3, 6, 6), v1.Compose([v1.RandomCrop(6, 1), v1.ToTensor()])
    check(data, transform, target, as_pillow(data))


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 6, 6)])
def test_after_convert(shape, target):
    data, mean, std = pixels(5, 3, 6, 6), torch.rand(shape), torch.rand(shape) + 1
    column = fastbatch.Convert(data, torch.float32, mean, std)
    transform = v2.Compose([v2.RandomCrop(6, 2), v2.RandomHorizontalFlip()])
    check(column, transform, target, (data - mean) / std)


def _any_step(rng, T):
    mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
    sides, size = [rng.randrange(3) for _ in range(4)], [rng.randint(5, 9) for _ in range(2)]
    return rng.choice(
        [
            T.RandomCrop(size, sides, True, rng.randrange(9), mode),
            T.Pad(sides, rng.randrange(9), mode),
            T.CenterCrop(size),
            T.RandomHorizontalFlip(rng.random()),
            T.RandomApply([T.RandomVerticalFlip(), T.RandomErasing(value=5)]),
            T.RandomErasing(0.9, value=rng.randrange(9)),
        ]
    )


@both
@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_random_pipelines(T, backend):
    rng = random.Random(0)
    for _ in range(60):
        transform = T.Compose([_any_step(rng, T) for _ in range(rng.randint(1, 5))])
        layout = rng.choice([torch.channels_last, torch.contiguous_format])
        data = pixels(6, rng.randint(1, 3), 8, 7)
        check(data, transform, {"backend": backend}, memory_format=layout)


def test_the_first_of_a_tuple_and_the_named_of_a_dict(target):
    x, flip = pixels(4, 1, 3, 3), v2.RandomHorizontalFlip(1)
    store = fastbatch.pack((x, x), transform=flip, **target)
    assert_same(store.collate(range(4)), [x.flip(3), x])
    for data in ({"a": x, "b": x}, [{"a": row, "b": row} for row in x]):
        store = fastbatch.pack(data, transform={"b": flip}, **target)
        assert_same(store.collate(range(4)), {"a": x, "b": x.flip(3)})
        assert_same(store.collate(torch.tensor([[3], [1]]))["b"], x.flip(3)[[3, 1], None])


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(3, 32, 32), (2, 7, 19), (1, 5, 71)])
def test_rows_that_are_wide_enough_for_vector_instructions(shape, dtype, memory_format):
    geometry = [v2.RandomCrop(shape[1:], 2), v2.RandomHorizontalFlip(), v2.RandomErasing()]
    data, converted = pixels(9, *shape), v2.ToDtype(dtype, scale=True)
    options = {"target": {"backend": "cpu"}, "memory_format": memory_format}
    check(data, v2.Compose([*geometry, converted]), **options)
    check(converted(data), v2.Compose(geometry), **options)


@pytest.mark.parametrize(
    ("steps", "is_computed"),
    [
        ([v1.ToTensor(), v1.Normalize(MEAN, STD)], True),
        ([v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)], True),
        ([v2.ToDtype(torch.float32), v2.Normalize([120], [60])], True),
        ([v1.ToTensor(), v1.Normalize(MEAN, STD), v1.Normalize(STD, MEAN)], False),
    ],
)
def test_values_are_computed_only_where_that_gives_the_same_bits(steps, is_computed):
    data = pixels(12, 3, 9, 21)
    data.view(3, -1)[:, :256] = torch.arange(256)
    crop = v1.RandomCrop((9, 19), 3, padding_mode="reflect")
    transform = v1.Compose([crop, v1.RandomHorizontalFlip(), *steps])
    (column,) = engine_of(fastbatch.pack(data, transform=transform)).table.columns
    assert bool(column.augment.formulas) == is_computed
    images = list(map(v1.ToPILImage(), data)) if isinstance(steps[0], v1.ToTensor) else data
    check(images, transform, {"backend": "cpu"})


@pytest.mark.parametrize("shape", [(6, 11), (2, 3, 6, 11)])
def test_values_are_computed_with_any_number_of_dimensions(shape):
    steps = [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    normalize = [v2.Normalize(MEAN, STD)] * (len(shape) > 2)
    check(pixels(5, *shape), v2.Compose(steps + normalize), {"backend": "cpu"})
