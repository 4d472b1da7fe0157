"""A torchvision dataset's own transform is picked up, and its pixels stay uint8."""

import contextlib
import pickle
from unittest import mock

import drawn
import pytest
import torch
from oracle import assert_same, torch_batch
from torch.utils.data import ConcatDataset, DataLoader, Subset, random_split
from vision import MEAN, STD, both, cifar_transform, dataset, pixels, torchvision, v1, v2

import fastbatch
from fastbatch import Loader, ShardLoader
from fastbatch.integrations.lightning.datamodule import DataModule

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("error::UserWarning")]


def given_our_draws(plain, transform, seed):
    """`plain` is the dataset with no transform."""
    each = (plain[i] for i in range(len(plain)))
    samples = [
        (drawn.image(transform, x, drawn.Key.at(seed, 0, i)).as_subclass(torch.Tensor), y)
        for i, (x, y) in enumerate(each)
    ]
    return torch_batch(samples, range(len(samples)))


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST", "CIFAR10", "CIFAR100", "SVHN"])
def test_arrays_are_read_whole_and_stay_uint8(name, target):
    data = dataset(name, 9, v1.Compose([v1.ToTensor(), v1.Normalize(0.13, 0.3)]))
    with mock.patch("PIL.Image.fromarray", side_effect=AssertionError):
        store, wide = (fastbatch.pack(data, compact=each, **target) for each in (True, False))
    assert (store.nbytes, wide.nbytes) == (data.data.nbytes + 9, data.data.nbytes + 8 * 9)
    assert_same(store.collate([8, 0, 3]), torch_batch(data, [8, 0, 3]))


WRAPPERS = {
    "whole": lambda make: make(6),
    "subset": lambda make: Subset(make(9), [7, 2, 2]),
    "split": lambda make: random_split(make(9), [5, 4], torch.Generator().manual_seed(0))[0],
    "joined": lambda make: Subset(ConcatDataset([make(3), make(4)]), [6, 0, 3, 1]),
}


@both
@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("labels", [None, lambda y: y + 1], ids=["", "target_transform"])
def test_its_own_transform_is_picked_up(T, wrapper, labels):
    transform = cifar_transform(T)
    data = WRAPPERS[wrapper](lambda n: dataset("CIFAR10", n, transform, labels))
    plain = WRAPPERS[wrapper](lambda n: dataset("CIFAR10", n, None, labels))
    with pytest.warns(UserWarning, match="<lambda> is no") if labels else contextlib.nullcontext():
        loader = Loader(data, 9, seed=1)
    assert_same(list(loader), [given_our_draws(plain, transform, 1)])
    list(loader)  # and it is not taken for a dataset that changes


def test_a_folder_of_images_is_resized_once(tmp_path):
    for i, image in enumerate(pixels(4, 3, 20, 20)):
        (tmp_path / str(i % 2)).mkdir(exist_ok=True)
        v1.ToPILImage()(image[:, i:]).save(tmp_path / str(i % 2) / f"{i}.png")
    transform = v1.Compose([v1.Resize(36), v1.CenterCrop(34), cifar_transform()])
    loader = Loader(torchvision.datasets.ImageFolder(tmp_path, transform), 4, seed=2)
    plain = torchvision.datasets.ImageFolder(tmp_path)
    assert_same(list(loader), [given_our_draws(plain, transform, 2)])
    assert loader.store.nbytes == 4 * (3 * 34 * 34 + 1)  # a label takes one byte


def test_so_is_that_of_a_dataset_of_ones_own():
    class Own:
        def __init__(self, transform):
            self.pixels, self.transform = pixels(5, 32, 32, 3).numpy(), transform

        def __len__(self):
            return 5

        def __getitem__(self, i):
            image = v1.ToPILImage()(self.pixels[i])
            return self.transform(image) if self.transform else image, i

    loader = Loader(Own(cifar_transform()), 5, seed=2)
    assert_same(list(loader), [given_our_draws(Own(None), cifar_transform(), 2)])


def test_transform_comes_after_its_own():
    own, more = v1.Compose([v1.RandomHorizontalFlip(), v1.ToTensor()]), v1.RandomErasing(1)
    expected = [given_our_draws(dataset("SVHN", 4), v1.Compose([own, more]), 3)]
    data = dataset("SVHN", 4, own)
    for source in data, fastbatch.pack(data):
        assert_same(list(Loader(source, 4, seed=3, transform=more)), expected)


def test_a_replaced_transform_takes_effect():
    data = dataset("MNIST", 4, v1.Compose([v1.RandomHorizontalFlip(0), v1.ToTensor()]))
    loader = Loader(data, 4)
    data.transform.transforms[0].p = 1
    assert_same(list(loader), [torch_batch(data, range(4))])


def test_a_saved_store_holds_what_a_deterministic_transform_gives(tmp_path):
    data = dataset("CIFAR10", 5, v1.Compose([v1.CenterCrop(9), v1.ToTensor()]))
    store = fastbatch.pack(data, memory_format=torch.channels_last).subset([4, 1])
    store.save(tmp_path / "store")
    for copied in fastbatch.load(tmp_path / "store"), pickle.loads(pickle.dumps(store)):
        assert_same(copied.collate([0, 1]), torch_batch(data, [4, 1]))


def test_the_advice_for_saving_a_store_with_a_random_transform(tmp_path):
    transform = cifar_transform()
    loader = Loader(dataset("CIFAR10", 7, transform), 3, seed=1)
    with pytest.raises(ValueError, match="Pack the data without it and save that; then pass"):
        loader.store.save(tmp_path / "store")
    assert not list(tmp_path.iterdir())
    store = fastbatch.pack(dataset("CIFAR10", 7))
    store.save(tmp_path / "store")
    expected = list(loader)
    again = Loader(fastbatch.load(tmp_path / "store"), 3, seed=1, transform=transform)
    assert_same(list(again), expected)
    shards = ShardLoader(store.save_shards(tmp_path / "shards"), 3, seed=1, transform=transform)
    assert_same(list(shards), expected)


def test_the_advice_for_a_data_module():
    train, val, plain = dataset("CIFAR10", 4), dataset("CIFAR10", 3), dataset("CIFAR10", 3)
    with pytest.raises(ValueError, match=r"do not get its Normalize. Pass eval_transform="):
        DataModule(train, val, batch_size=4, transform=cifar_transform()).val_dataloader()
    plain.transform = v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])
    transforms = {"transform": cifar_transform(), "eval_transform": plain.transform}
    module = DataModule(train, val, batch_size=4, **transforms)
    assert_same(list(module.val_dataloader()), [torch_batch(plain, range(3))])


@pytest.mark.parametrize(
    ("data", "transform", "error", "message"),
    [
        (pixels(2, 3, 8, 8), v1.RandomCrop(11, 1), ValueError, "crops 11x11 .* has 10x10"),
        (pixels(2, 2, 8, 8) / 255, v2.Normalize(MEAN, STD), ValueError, "3 means.* 2 channels"),
        (pixels(2, 3, 8, 8), v1.Normalize(MEAN, STD), ValueError, "Normalize fails.*uint8"),
        (pixels(2, 3, 8, 8) / 255, v1.Normalize(0, 0), ValueError, "Normalize.*zero"),
        (pixels(2, 2, 8, 8), v2.Pad(1, (1, 2, 3)), ValueError, "3 values.* 2 channels"),
        (pixels(2, 3, 8, 8), v2.Pad(1, 300), ValueError, "uint8 cannot hold"),
        (pixels(2, 3, 4, 4), v2.Pad(4, padding_mode="reflect"), ValueError, "Pad fails"),
        (pixels(2, 8), v2.RandomCrop(2), ValueError, "RandomCrop fails"),
        (pixels(2, 3, 8, 8) / 255, v1.ToTensor(), TypeError, "leave ToTensor out"),
        (pixels(2, 8, 8, 3).numpy(), v2.RandomCrop(2), TypeError, "NumPy arrays"),
        (pixels(2, 8, 8), v2.RandomCrop, TypeError, r"Pass RandomCrop\(...\)"),
        (pixels(2, 8, 8), [v2.RandomCrop(2)], TypeError, "in a Compose"),
        (pixels(2, 8, 8), {"x": v2.RandomCrop(2)}, TypeError, "Pass one transform"),
        ({"x": pixels(2, 8, 8)}, v2.RandomCrop(2), TypeError, "transform={'x': t}"),
        ({"x": pixels(2, 8, 8)}, {"y": v2.RandomCrop(2)}, ValueError, r"'y'.*only \['x'\]"),
    ],
)
def test_what_does_not_fit_is_refused_when_the_loader_is_made(data, transform, error, message):
    with pytest.raises(error, match=message):
        Loader(data, transform=transform)


def test_the_example_resumes_on_a_folder_of_cifars_files(tmp_path, monkeypatch, capsys):
    from examples import cifar

    real, folder = torchvision.datasets.CIFAR10, tmp_path / "cifar-10-batches-py"
    folder.mkdir()
    for name, _ in real.train_list + real.test_list:
        images, labels = cifar.generated(100)
        entry = {"data": images.flatten(1).numpy(), "labels": labels.tolist()}
        (folder / name).write_bytes(pickle.dumps(entry))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)  # so that it is put back
    cifar.main(tmp_path, epochs=2)
    assert "The weights are identical." in capsys.readouterr().out


def test_to_tensor_of_v2_scales_the_pixels_of_a_store_too():
    with pytest.warns(UserWarning, match="deprecated"):
        data, transform = dataset("CIFAR10", 4), v2.Compose([v2.CenterCrop(16), v2.ToTensor()])
    expected = torch.stack([transform(image) for image, _ in data])
    for given in data, fastbatch.pack(data):
        assert_same(fastbatch.pack(given, transform=transform).collate(range(4))[0], expected)


@pytest.mark.parametrize("name", ["MNIST", "CIFAR10", "SVHN"])
def test_a_store_keeps_its_samples_when_the_dataset_is_edited(name):
    data = dataset(name, 4, v1.ToTensor())
    expected, store = next(iter(DataLoader(data, 4))), fastbatch.pack(data)
    data.data[:] = 0
    getattr(data, "labels" if name == "SVHN" else "targets")[:] = [0] * 4 if name != "MNIST" else 0
    assert_same(store.collate(range(4)), expected)


@pytest.mark.filterwarnings("error")
def test_deterministic_steps_that_the_kernel_cannot_do_run_once(tmp_path):
    per_pixel = v1.Normalize(torch.rand(3, 32, 32), 1.0)
    data = dataset("CIFAR10", 4, v1.Compose([v1.ToTensor(), per_pixel]))
    fastbatch.pack(data).save(tmp_path / "file")
    expected = next(iter(DataLoader(data, 4)))
    assert_same(fastbatch.load(tmp_path / "file").collate(range(4)), expected)
    assert_same(next(iter(fastbatch.Loader(data, 4, pad=True))).data, expected)


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (v1.ColorJitter(hue=(0.1, 0.1)), (3, 8, 8)),
        (v2.ColorJitter(hue=(-0.3, -0.3)), (3, 8, 8)),
        (v1.Grayscale(3), (1, 8, 8)),
        (v2.Grayscale(3), (1, 8, 8)),
    ],
)
def test_colours_of_normalized_images_are_torchvisions(step, shape):
    images, transform = torch.randn(4, *shape), v2.Compose([v2.RandomHorizontalFlip(1), step])
    ours = fastbatch.pack(images, transform=transform).collate(range(4))
    torch.testing.assert_close(ours, torch.stack(list(map(transform, images))), atol=1e-4, rtol=0)


def test_images_of_several_sizes_are_tried_when_the_loader_is_made():
    images = [pixels(3, 40, 40), pixels(3, 36, 50), pixels(3, 50, 20)]
    transform = v1.Compose([v1.RandomCrop(32), v1.ToTensor()])
    with pytest.raises(ValueError, match="RandomCrop fails"):
        fastbatch.Loader(images, 2, transform=transform)
    with pytest.warns(UserWarning, match=r"Start with Resize\(\(h, w\)\)"):
        (batch,) = fastbatch.Loader(images[:2], 2, transform=transform)
    assert (batch.shape, batch.dtype) == ((2, 3, 32, 32), torch.float32)
