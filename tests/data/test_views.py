import numpy as np
import pytest
import torch
from helpers import long
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as tv

from fedssl import Views
from fedssl.data import Batches, colour, geometry

seeds = st.integers(0, 10_000)


def images(seed, count=5, side=20):
    batch = torch.rand(count, 3, side, side, generator=torch.Generator().manual_seed(seed))
    batch[:, :, 0, :8] = torch.cartesian_prod(
        *[torch.tensor([0.0, 1.0])] * 3
    ).T  # ties and extremes
    return batch


def assert_matches(ours, expected, tolerance=1e-5):
    torch.testing.assert_close(ours, torch.stack(list(expected)), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    ("ours", "theirs", "low", "high"),
    [
        (lambda x, f: colour.mix(x, f, 0 * f, 0 * f), tv.adjust_brightness, 0, 2),
        (lambda x, f: colour.mix(x, f, 0 * f, 1 - f), tv.adjust_contrast, 0, 2),
        (lambda x, f: colour.mix(x, f, 1 - f, 0 * f), tv.adjust_saturation, 0, 2),
        (colour.hue, tv.adjust_hue, -0.5, 0.5),
    ],
)
@given(seed=seeds)
def test_colour_changes_match_torchvision(ours, theirs, low, high, seed):
    batch = images(seed)
    amounts = torch.tensor(np.random.default_rng(seed).uniform(low, high, 5)).float()
    assert_matches(ours(batch, amounts), map(theirs, batch, amounts.tolist()))


def test_grey_matches_torchvision():
    assert_matches(colour.grey(images(0)), map(tv.rgb_to_grayscale, images(0)))


@given(seeds)
def test_crop_and_flip_match_torchvision(seed):
    batch, flips = images(seed), torch.tensor([True, False, True, False, False])
    boxes = Views(crop_min=0.01).draw_boxes(5, 20, np.random.default_rng(seed))
    crops = [
        tv.resized_crop(i, *map(int, box), [20, 20]) for i, box in zip(batch, boxes, strict=True)
    ]
    expected = [crop.flip(-1) if flip else crop for crop, flip in zip(crops, flips, strict=True)]
    assert_matches(geometry.resized_crop(batch, torch.tensor(boxes).float(), flips), expected)


def test_rotation_and_blur_match_torchvision():
    batch, angles, sigmas = images(0), [0, 17.5, 90, 200, 359], [0.1, 0.5, 1, 1.5, 2]
    turned = (
        tv.rotate(i, a, v2.InterpolationMode.BILINEAR) for i, a in zip(batch, angles, strict=True)
    )
    assert_matches(geometry.rotate(batch, torch.tensor(angles)), turned, 1e-4)
    blurred = (tv.gaussian_blur(i, 5, s) for i, s in zip(batch, sigmas, strict=True))
    assert_matches(geometry.blur(batch, torch.tensor(sigmas), radius=2), blurred)


def assert_same_distribution(ours, theirs):
    for first, second in zip(np.asarray(ours).T, np.asarray(theirs).T, strict=True):
        assert ks_2samp(first.round(4), second.round(4)).pvalue > 1e-3


@pytest.mark.parametrize("scale", [(0.08, 1.0), (0.95, 1.0), (0.2, 0.4)])
def test_boxes_are_distributed_as_torchvisions(scale):
    image = torch.zeros(3, 32, 32)
    theirs = [v2.RandomResizedCrop.get_params(image, scale, (3 / 4, 4 / 3)) for _ in range(4000)]
    views = Views(crop_min=scale[0], crop_max=scale[1])
    assert_same_distribution(views.draw_boxes(4000, 32, np.random.default_rng(0)), theirs)


@pytest.mark.slow
@pytest.mark.parametrize("strength", [0.9, *long(0.4)])
def test_whole_views_are_distributed_as_torchvisions(strength):
    ramp = torch.linspace(0, 1, 16)
    image = torch.stack(
        [ramp.expand(16, 16), ramp[:, None].expand(16, 16) ** 2, torch.rand(16, 16) / 2]
    )
    pixels = (image * 255).byte()
    reference = v2.Compose(
        [
            v2.RandomResizedCrop(16, (0.2, 1)),
            v2.RandomHorizontalFlip(),
            v2.RandomApply([v2.ColorJitter(strength, strength, strength, strength / 4)], 0.8),
            v2.RandomGrayscale(0.2),
            v2.RandomApply([v2.GaussianBlur(3)], 0.5),
        ]
    )
    views = Views(
        brightness=strength, contrast=strength, saturation=strength, hue=strength / 4, blur=0.5
    )

    def statistics(batch):
        means, spreads = batch.mean(dim=(2, 3)), batch.std(dim=(2, 3))
        tilt = (batch[..., :8] - batch[..., 8:]).mean(dim=(1, 2, 3))
        roughness, colourfulness = (
            batch.diff().abs().mean(dim=(1, 2, 3)),
            batch.std(dim=1).mean(dim=(1, 2)),
        )
        return torch.column_stack([means, spreads, tilt, roughness, colourfulness]).numpy()

    ours = views(pixels.expand(3000, -1, -1, -1), np.random.default_rng(0))
    theirs = torch.stack([reference(pixels / 255) for _ in range(3000)])
    assert_same_distribution(statistics(ours), statistics(theirs))


def test_every_image_and_view_has_its_own_draw():
    pixels = (images(0, count=1) * 255).byte().expand(50, -1, -1, -1)
    before = pixels.clone()
    (batch,) = Batches(pixels, [np.arange(50)], Views(jitter=1, blur=1), np.random.default_rng(0))
    assert len(batch.views.flatten(0, 1).flatten(1).unique(dim=0)) == 100
    assert 0 <= batch.views.min() <= batch.views.max() <= 1
    assert torch.equal(pixels, before)


@pytest.mark.parametrize("side", [8, 256])  # all steps in one pass, and two in each
def test_both_views_belong_to_the_image_that_the_batch_names(side):
    shades = torch.arange(11, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 3, side, side) * 20
    steps = np.split(np.random.default_rng(0).permutation(11), [4, 8])
    batches = Batches(shades, steps, Views(jitter=0, grey=0), np.random.default_rng(0))
    for rows, batch in zip(steps, batches, strict=True):
        assert batch.indices.tolist() == rows.tolist()
        assert_matches(batch.views, [shades[rows] / 255] * 2)


@pytest.mark.parametrize("size", [5, 12, 40])
def test_a_crop_to_another_size_is_torchvisions(size):
    images, boxes = torch.rand(2, 3, 32, 32), torch.tensor([[3.0, 5, 20, 9], [0, 0, 32, 32]])
    ours = geometry.resized_crop(images, boxes, torch.tensor([False, False]), size)
    for image, box, crop in zip(images, boxes.int().tolist(), ours, strict=True):
        theirs = tv.resized_crop(image, *box, [size, size], antialias=True)
        torch.testing.assert_close(crop, theirs, atol=1e-5, rtol=0)
