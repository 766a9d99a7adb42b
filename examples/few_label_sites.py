"""Deal a data set out into skewed sites with very few labels, for docs/guides/adapt.md."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli
from torchvision.transforms.functional import to_pil_image

import fedssl
from fedssl.data import ImageSet


def deal(
    splits: dict[str, ImageSet], classes: int, sites: int, labels: int, seed: int
) -> Iterator[tuple[str, int, int, bool]]:
    """Yields each image's split, row and site, and whether it keeps its label."""
    rng = np.random.default_rng(seed)
    for label in range(classes):
        shares = rng.dirichlet([0.5] * sites)
        for split, held in splits.items():
            rows = rng.permutation(np.flatnonzero(held.labels == label))
            for place, site in enumerate(rng.choice(sites, len(rows), p=shares)):
                yield split, int(rows[place]), int(site), split == "test" or place < labels


def main(
    source: str,
    out: str = "sites",
    sites: int = 5,
    labels: int = 10,
    images: int | None = None,
    seed: int = 0,
    tuning: bool = False,
) -> None:
    """Each class is shared out by Dirichlet(0.5), and its test images in the same proportions.

    Args:
        source: As --data.source. A named set is downloaded.
        out: The folder of the site folders.
        sites: How many sites.
        labels: How many training images of a class keep their label, over all sites.
        images: The most training images, and the most test images.
        seed: Fixes who gets what.
        tuning: Whether a fifth of the training images stands in for the test set, to tune on.
    """
    data = fedssl.ImageData(source, limit=images, val_fraction=0.2 * tuning, download=True)
    splits = {"train": data.train, "test": data.val if tuning else data.test}
    for split, row, site, is_labelled in deal(splits, len(data.classes), sites, labels, seed):
        held = splits[split]
        place = [split, data.classes[held.labels[row]]] if is_labelled else ["unlabelled"]
        (folder := Path(out, f"site{site + 1}", *place)).mkdir(parents=True, exist_ok=True)
        to_pil_image(held.pixels[row : row + 1][0]).save(folder / f"{row}.png")
    print(f"{len(data.train)} training and {len(splits['test'])} test images under {out}")


if __name__ == "__main__":
    auto_cli(main)
