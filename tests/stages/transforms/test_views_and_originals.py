"""Several views of an image, originals of different sizes, and masks in the kernels."""

import copy
import pickle
import warnings
from unittest import mock

import drawn
import pytest
import torch
from oracle import assert_owned, assert_same, torch_batch
from scipy import stats
from torch.utils.data import DataLoader
from torch_geometric.transforms import RandomJitter
from vision import MEAN, STD, Transformed, both, pixels, torchvision, v1, v2

import fastbatch
from examples.data import random_clouds
from fastbatch import Loader, ShardLoader, Views

pytestmark = [pytest.mark.torchvision, pytest.mark.filterwarnings("error:.*in Python")]
tv, MODES = torchvision.tv_tensors, v1.InterpolationMode
IMAGES = pixels(10, 3, 12, 14)
SIZES = [(9, 30), (41, 17), (5, 5), (1, 60), (70, 33), (12, 12)]
ORIGINALS = [pixels(1, 3, *size)[0] for size in SIZES]
CROP = v2.Compose([v2.RandomCrop(8), v2.RandomHorizontalFlip(), v2.RandomSolarize(100)])


def expected(transform, samples, originals=False):
    each = (
        drawn.image(transform, x, drawn.Key.at(3, 0, i), originals) for i, x in enumerate(samples)
    )
    return torch_batch(list(each), range(len(samples)))


def whole(data, transform, **options):
    (batch,) = Loader(data, 64, seed=3, transform=transform, **options)
    return batch


def distance(ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    return (ours.cpu().double() - theirs).abs().max()


@pytest.mark.parametrize("shared", [[], [v2.RandomVerticalFlip(), v2.RandomInvert()]], ids=len)
def test_each_view_has_draws_of_its_own_after_those_that_all_share(target, shared):
    transform = v2.Compose([*shared, Views(CROP, CROP, v2.Grayscale(), torch.nn.Identity())])
    plain = v2.Compose([*shared, Views(CROP, CROP, v2.Grayscale(), v2.Pad(0))])
    views, labels = whole((IMAGES, torch.arange(10)), transform, **target)
    assert_same([views, labels], [expected(plain, IMAGES), torch.arange(10)])
    assert_owned(views, target["device"])
    assert not torch.equal(views[0], views[1])


def test_the_image_is_stored_once():
    store = fastbatch.pack(IMAGES, copy=True, transform=Views(CROP, CROP, CROP))
    assert len({column.data.data_ptr() for column in store._engine.table.columns}) == 1
    assert store.nbytes < 1.1 * IMAGES.nbytes


def test_views_work_in_a_stock_loader_and_as_a_datasets_own():
    data = Transformed(IMAGES.clone(), Views(lambda x: x.zero_(), v2.CenterCrop(4)))
    (stock,) = DataLoader(data, 10)
    assert_same(stock, [torch.zeros_like(IMAGES), v2.CenterCrop(4)(IMAGES)])
    with pytest.warns(UserWarning, match="<lambda> is no transform"):
        assert_same(list(Loader(data, 10)), [stock])
    assert torch.equal(data.items, IMAGES)


def test_the_advice_for_tensors_and_a_to_tensor_inside_other_steps():
    warnings.simplefilter("ignore")
    own, scaled = v1.ToTensor(), IMAGES / 255
    for steps, batch in (
        ([v1.RandomChoice([own, own])], scaled),
        ([Views(own, v2.ToImage())], [scaled, IMAGES]),
        ([Views(own, own), torch.stack], torch.stack([scaled, scaled], 1)),
    ):
        assert_same(whole(IMAGES, v1.Compose([v1.ToPILImage(), *steps])), batch)


def test_views_in_python_are_independent_too():
    warnings.simplefilter("ignore")

    def noisy(x):
        return x + torch.rand(())

    first, second = whole(IMAGES.float(), Views(noisy, noisy))
    assert not (first == second).any()
    first, second = whole(IMAGES.float(), v2.Compose([noisy, Views(v2.Pad(0), v2.Pad(0))]))
    assert torch.equal(first, second)
    first, second = whole(random_clouds(4, 5), Views(RandomJitter(1), RandomJitter(1)))
    assert first.num_graphs == 4 and not (first.pos == second.pos).any()


def test_views_can_be_padded_refilled_and_pickled():
    loader = Loader(IMAGES, 6, seed=3, transform=Views(CROP, CROP), pad=True)
    again, (full, short) = pickle.loads(pickle.dumps(loader)), loader
    assert_same(list(again), [full, short])
    plain = expected(Views(CROP, CROP), IMAGES)
    assert_same([view[short.mask] for view in short.data], [view[6:] for view in plain])
    before = full.data[1].clone()
    assert not torch.equal(loader.store.collate(range(6), out=full).data[1], before)


@pytest.mark.parametrize("given", [(), (None,), ([CROP, CROP],), (v2.RandomCrop,)])
def test_views_needs_transforms(given):
    with pytest.raises(TypeError, match="one transform for each view"):
        Views(*given)


@pytest.mark.parametrize("size", [7, (40, 35)])
@pytest.mark.parametrize(
    ("mode", "most"), [(MODES.NEAREST, 0), (MODES.BILINEAR, 1), (MODES.BICUBIC, 2)]
)
def test_resized_crops_of_originals(target, size, mode, most):
    crop = v2.Compose([v2.RandomResizedCrop(size, interpolation=mode), v2.RandomHorizontalFlip()])
    batch = whole(ORIGINALS * 3, crop, **target)
    assert distance(batch, expected(crop, ORIGINALS * 3, True)) <= most
    assert_owned(batch, target["device"])


@both
def test_the_recipe_for_imagenet_serves_an_image_folder(tmp_path, target, T):
    for at, image in enumerate(ORIGINALS):
        (tmp_path / str(at // 3)).mkdir(exist_ok=True)
        v1.ToPILImage()(image[: 3 if at else 1]).save(tmp_path / str(at // 3) / f"{at}.png")
    crop, last = [T.RandomResizedCrop(16), T.RandomHorizontalFlip()], T.Normalize(MEAN, STD)
    steps = [*crop, v1.ToTensor(), last]
    if T is v2:
        steps = [
            v2.ToImage(),
            v2.ToDtype(torch.uint8, True),
            *crop,
            v2.ToDtype(torch.float32, True),
            last,
        ]
    folder = torchvision.datasets.ImageFolder(tmp_path, T.Compose(steps))
    ((batch, labels),) = loader = Loader(folder, 6, seed=3, **target)
    plain = [image for image, _ in torchvision.datasets.ImageFolder(tmp_path)]
    assert distance(batch, expected(folder.transform, plain, True)) <= 1.01 / 255 / min(STD)
    assert labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert loader.store.nbytes < sum(image.nbytes for image in ORIGINALS) + 400


@pytest.mark.parametrize("size", [(30, 40), (6, 50)], ids=str)
def test_the_boxes_of_originals_are_distributed_as_torchvisions(size):
    """Each pixel holds its row and its column. Most tries do not fit the second image."""
    image = torch.stack(torch.meshgrid(*map(torch.arange, size), indexing="ij")).byte()
    crop = v2.RandomResizedCrop(50, interpolation=MODES.NEAREST_EXACT)
    (ours,) = Loader([image[:, 1:], *[image] * 2_000], 2_001, seed=0, transform=crop)

    def figures(batch):
        low, high = batch.amin((2, 3)).double(), batch.amax((2, 3)).double()
        sides = high - low + 1
        return torch.cat([low, sides, sides.prod(1, True), sides[:, :1] / sides[:, 1:]], 1)

    theirs = torch.stack([crop(image) for _ in range(2_000)])
    assert stats.ks_2samp(figures(ours[1:]), figures(theirs), method="asymp").pvalue.min() > 1e-4


def test_a_store_of_originals_is_a_store_like_any_other(target):
    crop = Views(*[v2.RandomResizedCrop(6, interpolation=MODES.NEAREST)] * 2)
    store, plain = (
        fastbatch.pack(ORIGINALS, transform=crop, **target),
        expected(crop, ORIGINALS, True),
    )
    for same in store, pickle.loads(pickle.dumps(store)), copy.deepcopy(store), store.to("cpu"):
        assert_same(whole(same, None), plain)
    for part in store.subset([4, 1]), fastbatch.pack(store.subset([4, 1]), copy=True):
        assert_same(whole(part, None), expected(crop, [ORIGINALS[4], ORIGINALS[1]], True))
    (padded,) = Loader(store, 8, seed=3, pad=True)
    assert_same([view[:6] for view in padded.data], plain)
    shards = ShardLoader([ORIGINALS[:4], ORIGINALS[4:]], 6, seed=3, load=list, transform=crop)
    (batch,) = shards  # whose draws are numbered within each shard
    assert_same([view[:4] for view in batch], [view[:4] for view in plain])
    assert batch[0].shape == plain[0].shape


@pytest.mark.parametrize("first", [v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32)])
def test_originals_that_a_step_must_change_first_are_left_to_python(first):
    with pytest.warns(UserWarning, match="differ in shape"):
        assert whole(ORIGINALS, v2.Compose([first, v2.RandomResizedCrop(4)])).shape == (6, 3, 4, 4)


def with_masks(images, dtype=torch.uint8):
    return [(tv.Image(image), tv.Mask((image[0] // 32).to(dtype)), 7) for image in images]


FORMS = {
    "tensor": lambda image: image,
    "Image": tv.Image,
    "PIL": v1.ToPILImage(),
    "grey PIL": lambda image: v1.ToPILImage()(image[:1]),
    "array": lambda image: image.permute(1, 2, 0).numpy(),
    "grey array": lambda image: image[0].numpy(),
}
# No box fits, so it draws nothing and takes the middle.
MIDDLE = v2.RandomResizedCrop((4, 6), scale=(9, 9), interpolation=MODES.NEAREST)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workers", [0, 1])
def test_python_gets_the_originals_that_no_kernel_has_cropped(target, form, workers):
    warnings.simplefilter("ignore")
    data, crop = list(map(FORMS[form], ORIGINALS)), v2.Compose([v2.ToImage(), MIDDLE])
    nested = Views(Views(crop, crop), crop)
    stock = list(DataLoader(Transformed(data, nested), 4))
    assert_same(list(Loader(data, 4, transform=nested, num_workers=workers, **target)), stock)
    store = fastbatch.pack(data, transform=Views(crop, crop), **target).subset([4, 1])
    (batch,) = Loader(store, 4, transform=torch.cat, num_workers=workers)
    assert_same(batch, torch.stack([torch.cat([crop(data[i])] * 2) for i in (4, 1)]))


@pytest.mark.parametrize("arrange", [lambda x, y, _: (x, y), lambda x, y, i: {"x": x, "y": y}])
@pytest.mark.parametrize("shared", [[], [MIDDLE]], ids=len)
def test_views_of_originals_with_masks(target, arrange, shared):
    data = [arrange(*sample) for sample in with_masks(ORIGINALS)]
    transform = v2.Compose([v2.ToImage(), *shared, Views(MIDDLE, MIDDLE)])
    (stock,) = DataLoader([transform(sample) for sample in data], 6)
    with pytest.warns(UserWarning, match="Views cannot be fused here: .* not single images"):
        assert_same(whole(data, transform, **target), stock)


def test_originals_with_masks_that_the_kernels_leave_before_the_crop(target):
    warnings.simplefilter("ignore")
    data = with_masks(ORIGINALS)
    transform = v2.Compose([v2.ToImage(), MIDDLE])
    (stock,) = DataLoader([transform(sample) for sample in data], 6)
    with mock.patch("fastbatch.stages.transforms.columns.is_v2", return_value=False):
        assert_same(whole(data, transform, **target), stock)


def expected_pairs(transform, samples, originals=False):
    columns = list(zip(*samples, strict=True))
    return [expected(transform, column, originals) for column in columns[:2]]


JOINT = {
    "crop": [v2.RandomCrop(13, 2, fill={tv.Image: 9, tv.Mask: 255}), v2.RandomHorizontalFlip()],
    "colours": [v2.RandomSolarize(9), v2.RandomApply([v2.RandomInvert()]), v2.RandomCrop(5)],
    "resize": [v2.RandomResizedCrop((9, 20)), v2.RandomVerticalFlip()],
    "turn": [v2.RandomRotation(40, MODES.BILINEAR, fill={tv.Image: 3, tv.Mask: 200})],
    "types": [
        v2.RandomHorizontalFlip(),
        v2.ToDtype({tv.Image: torch.float32, tv.Mask: torch.int64, "others": None}, scale=True),
        v2.Normalize(MEAN, STD),
        v2.ToPureTensor(),
    ],
}


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64])
@pytest.mark.parametrize("name", JOINT)
def test_an_image_and_its_mask_share_their_draws(target, name, dtype):
    samples, transform = with_masks(IMAGES, dtype), v2.Compose(JOINT[name])
    images, masks, labels = batch = whole(samples, transform, **target)
    theirs = expected_pairs(transform, samples)
    assert distance(images, theirs[0]) <= (name in ("resize", "turn"))
    assert_same([masks, labels], [theirs[1], torch.full((10,), 7)])
    assert_owned(batch, target["device"])
    assert_same(whole(fastbatch.pack(samples), transform, **target), batch)


def test_colours_and_erasing_leave_a_mask_as_it_is(target):
    steps = v2.ColorJitter(1, 1, 1, 0.5), v2.GaussianBlur(3), v2.RandomErasing(1), v2.Grayscale()
    samples, flip = with_masks(IMAGES), v2.RandomHorizontalFlip()
    images, masks, _ = whole(samples, v2.Compose([*steps, flip]), **target)
    flipped = [drawn.Key(drawn.Key.at(3, 0, i).key, 48).passes(0.5) for i in range(10)]
    assert_same(
        list(masks),
        [m.data.flip(1) if f else m.data for (_, m, _), f in zip(samples, flipped, strict=True)],
    )
    assert_same(images, whole(IMAGES, v2.Compose([*steps, flip]), **target))


def test_a_dataset_with_joint_transforms_and_originals(target):
    class Segmentation(torchvision.datasets.VisionDataset):
        def __len__(self):
            return len(samples)

        def __getitem__(self, i):
            return self.transforms(v1.ToPILImage()(samples[i][0]), samples[i][1])

    samples, crop = with_masks(ORIGINALS), v2.Compose([v2.ToImage(), v2.RandomResizedCrop(9)])
    images, masks = whole(Segmentation(transforms=crop), None, **target)
    theirs = expected_pairs(crop, samples, True)
    assert distance(images, theirs[0]) <= 1
    assert_same(masks, theirs[1])


class Pairs(torch.utils.data.Dataset):
    def __init__(self, transforms, arrange):
        self.samples, self.transforms, self.arrange = with_masks(IMAGES), transforms, arrange

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, i):
        image, mask = self.transforms(*self.samples[i][:2])
        return self.arrange(image, mask, i)


@pytest.mark.parametrize(
    "arrange", [lambda x, y, i: (x, y), lambda x, y, i: {"id": i, "both": [x, y]}], ids=["", "dict"]
)
def test_a_dataset_may_arrange_the_results_of_its_joint_transform(arrange):
    data = Pairs(CROP, arrange)
    theirs = arrange(*expected_pairs(CROP, data.samples), torch.arange(10))
    assert_same(whole(data, None), list(theirs) if type(theirs) is tuple else theirs)
    loader = Loader(data, 10)
    data.samples = with_masks(IMAGES * 0)
    assert not any(each.any() for each in torch.utils._pytree.tree_leaves(list(loader))[-2:])


@pytest.mark.parametrize(
    "arrange",
    [
        lambda x, y, i: (x, y.long()),
        lambda x, y, i: (y, x),
        lambda x, y, i: (x, x),
        lambda x, y, i: (x, y, torch.eye(9)),
    ],
    ids=range(4),
)
def test_a_dataset_that_does_more_with_them_is_refused(arrange):
    with pytest.raises(ValueError, match="does more with it"):
        Loader(Pairs(CROP, arrange))


def test_the_advice_for_a_refused_joint_dataset_keeps_the_masks_on_their_images():
    flip = v2.RandomHorizontalFlip()
    with pytest.raises(ValueError, match=r"transform=t.*return that as a tv_tensors\.Mask"):
        Loader(Pairs(flip, lambda x, y, i: (x, y.long())))
    data = [(x, torchvision.tv_tensors.Mask(y.long())) for x, y, _ in with_masks(IMAGES)]
    images, masks = whole(data, flip)
    assert torch.equal(images[:, 0] // 32, masks) and not torch.equal(images, IMAGES)


def test_a_joint_transform_of_ones_own_runs_in_python():
    def flipped(image, mask):
        return (image.flip(2), mask.flip(1)) if torch.rand(()) < 0.5 else (image.data, mask.data)

    with pytest.warns(UserWarning, match="flipped is no transform"):
        images, masks = whole(Pairs(flipped, lambda x, y, i: (x, y)), None)
    assert torch.equal(images[:, 0] // 32, masks)
    assert 0 < (images == IMAGES).flatten(1).all(1).sum() < 10


def test_a_dataset_may_pass_a_dict_with_a_mask():
    samples = with_masks(IMAGES)
    batch = whole(Transformed([{"x": x, "y": y} for x, y, _ in samples], CROP), None)
    assert_same([batch["x"], batch["y"]], expected_pairs(CROP, samples))


def test_an_unknown_step_gets_both_after_the_kernels():
    def swapped(image, mask, label):
        assert (type(image), type(mask), label) == (tv.Image, tv.Mask, 7)
        return mask, image

    samples, crop = with_masks(IMAGES), v2.RandomCrop(5)
    with pytest.warns(UserWarning, match="swapped is no transform"):
        batch = whole(samples, v2.Compose([crop, swapped]))
    assert_same(batch, expected_pairs(crop, samples)[::-1])


def test_a_policy_refuses_a_mask_as_in_torchvision():
    with pytest.raises(ValueError, match="Mask are not supported by RandAugment"):
        whole(with_masks(IMAGES), v2.RandAugment())
