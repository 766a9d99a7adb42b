"""Deal a data set out into site folders of mostly unlabelled JPEGs, for docs/guides/sites.md."""

from pathlib import Path

from jsonargparse import auto_cli
from torchvision.transforms.functional import to_pil_image

import fedssl


def main(source: str, out: str = "sites", sites: int = 5, images: int = 5000) -> None:
    """Each site has its own mix of classes, and a third of its images in class folders.

    Args:
        source: As --data.source. A named set is downloaded.
        out: The folder of the site folders.
        sites: How many sites.
        images: How many images in all.
    """
    data = fedssl.ImageData(source, limit=images, download=True)
    members = fedssl.LabelSkew(clients=sites, alpha=10)(data.train).members
    for site, rows in enumerate(members, start=1):
        for row, pixels in zip(rows, data.train.pixels[rows], strict=True):
            label = data.classes[data.train.labels[row]] if row % 3 == 0 else "unlabelled"
            folder = Path(out, f"site{site}", label)
            folder.mkdir(parents=True, exist_ok=True)
            to_pil_image(pixels).save(folder / f"{row}.jpg", quality=95)
    print(f"{len(data.train)} images in {sites} folders under {out}")


if __name__ == "__main__":
    auto_cli(main)
