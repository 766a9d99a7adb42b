"""How many altered copies the audit finds: `python -m benchmarks.planted_copies SOURCE`."""

import io
import random
from collections.abc import Callable

import torch
from jsonargparse import auto_cli
from PIL import Image, ImageEnhance, ImageOps
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import fedssl
from benchmarks.processes import print_table
from fedssl.evaluation.cropped_copies import THRESHOLD, nearest_crops, thumbnails
from fedssl.evaluation.duplicates import nearest, perceptual_hashes


def recompressed(image: Image.Image, quality: int) -> Image.Image:
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def cropped(image: Image.Image) -> Image.Image:
    """Anywhere, keeping three quarters or more of each side."""
    width, height = (round(side * random.uniform(0.75, 1)) for side in image.size)
    left, top = random.randint(0, image.width - width), random.randint(0, image.height - height)
    return image.crop((left, top, left + width, top + height)).resize(image.size)


CHANGES: dict[str, Callable[[Image.Image], Image.Image]] = {
    "JPEG at quality 75": lambda image: recompressed(image, 75),
    "JPEG at quality 30": lambda image: recompressed(image, 30),
    "Halved in size": lambda image: image.reduce(2).resize(image.size),
    "30% brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.3),
    "A sixteenth cut off each side": lambda i: ImageOps.crop(i, i.width // 16).resize(i.size),
    "Mirrored": ImageOps.mirror,
    "Up to a quarter cut off": cropped,
    "That, mirrored and JPEG": lambda image: recompressed(ImageOps.mirror(cropped(image)), 75),
}


def main(source: str, copies: int = 1000, threshold: float = 0.8) -> None:
    """A copy counts as found if its nearest training image is its original, and near enough.

    Args:
        source: As for --data.source.
        copies: How many training images are copied in each way.
        threshold: That of the hash, as for fedssl audit.
    """
    pixels = fedssl.ImageData(source, val_fraction=0).train.pixels
    random.seed(0)
    originals = list(map(to_pil_image, pixels[:copies]))
    planted = torch.stack(
        [pil_to_tensor(f(image)) for f in CHANGES.values() for image in originals]
    )
    sources = torch.arange(len(originals)).repeat(len(CHANGES))
    cosines, rows = nearest(perceptual_hashes(planted), perceptual_hashes(pixels))
    detail, wholes = nearest_crops(thumbnails(planted), thumbnails(pixels))
    by_hash = (cosines >= threshold) & (rows == sources)
    by_both = torch.where((detail >= THRESHOLD) & (detail > cosines), wholes == sources, by_hash)
    shares = torch.stack([by_hash, by_both]).view(2, len(CHANGES), -1).float().mean(dim=2).T
    table = [[name, *(f"{s:.1%}" for s in own)] for name, own in zip(CHANGES, shares, strict=True)]
    print_table(["Change", "The hash alone", "With the search for crops"], table)


if __name__ == "__main__":
    auto_cli(main)
