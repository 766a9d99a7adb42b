"""Time and memory at 224 pixels and ten times the images: `python -m benchmarks.large_images`."""

import io
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from jsonargparse import auto_cli
from PIL import Image

from benchmarks.processes import print_table, run_watched
from fedssl.storage import RunFolder

_FLAGS = [
    *("--config=configs/parts/large_images.yaml", "--encoder=small_cnn", "--rounds=3"),
    *("--clients_per_round=2", "--local_steps=1", "--probe.labels=500", "--rank.images=500"),
    *("--batch_size=16", "--data.val_fraction=0", "--wandb.mode=disabled", "--report=false"),
]
_TEST_IMAGES = 200


def write_images(folder: Path, count: int) -> None:
    """JPEGs of 320 x 240 in ten classes. Each is a file of its own, with one of 100 pictures."""
    rng, contents = np.random.default_rng(0), []
    for _ in range(100):
        blobs = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        blobs.resize((320, 240), Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
        contents.append(file.getvalue())
    for number in range(count):
        (own := folder / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
        (own / f"{number}.jpg").write_bytes(contents[number % 100])


def main(sizes: tuple[int, ...] = (10_000, 100_000), folder: str | None = None) -> None:
    """Train twice at each size: the first run decodes, and the second finds the cache.

    Args:
        sizes: Numbers of training images. Each takes 165 KB of disk while it runs.
        folder: Where to put them; by default the temporary folder.
    """
    table = []
    for count in sizes:
        with tempfile.TemporaryDirectory(dir=folder) as root:
            write_images(Path(root, "images/train"), count)
            write_images(Path(root, "images/test"), _TEST_IMAGES)
            for name in ("first", "again"):
                out = Path(root, name)
                flags = [f"--data.source={root}/images", f"--data.root={root}", f"--out={out}"]
                finished = run_watched([sys.executable, "train.py", *_FLAGS, *flags])
                seconds = time.time() - finished.started
                rounds = [row["time/round_s"] for row in RunFolder(out).metrics.read()[1:]]
                cells = f"{seconds:.0f}", f"{statistics.median(rounds):.2f}"
                table.append([f"{count:,}", name, *cells, f"{finished.private_mib:.0f}"])
    print_table(["Images", "Run", "s in all", "s a round", "Peak private MiB"], table)


if __name__ == "__main__":
    auto_cli(main)
