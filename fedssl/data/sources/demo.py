"""A small set that needs no download: handwritten digits in random colours, sizes and places.

The digits are the UCI optical digits of E. Alpaydin and C. Kaynak, which scikit-learn ships.
"""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from fedssl.data.sources.listing import Listing, Source
from fedssl.runtime.seeding import stream

_SIDE = 32
_COPIES = 4
_TEST_DIGITS = 500


@functools.cache
def make_demo() -> Source:
    """Returns the demo source: four painted copies of each digit, at 32 x 32 pixels."""
    from sklearn.datasets import load_digits  # slow to import, and only the demo needs it

    digits = load_digits()
    rng = stream(0, "demo")
    order = rng.permutation(len(digits.target))
    splits = {}
    # Each handwritten digit belongs to one split, so that no copy of a test digit is trained on.
    for split, originals in [("train", order[_TEST_DIGITS:]), ("test", order[:_TEST_DIGITS])]:
        copies = originals.repeat(_COPIES)
        pictures = _paint(digits.images[copies] / 16, rng)
        splits[split] = Listing.of(pictures, digits.target[copies], groups=copies)
    return Source(splits, [str(digit) for digit in range(10)])


def _paint(digits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Returns N x 32 x 32 x 3 uint8 pictures of N x 8 x 8 digits, whose ink is from 0 to 1."""
    count = len(digits)
    size = rng.uniform(0.65, 1.0, count)
    placement = np.zeros((count, 2, 3))
    placement[:, 0, 0] = placement[:, 1, 1] = 1 / size
    placement[:, :, 2] = rng.uniform(-1, 1, (count, 2)) * ((1 - size) / size)[:, None]
    grid = F.affine_grid(torch.tensor(placement), [count, 1, _SIDE, _SIDE], align_corners=False)
    stroke = F.grid_sample(torch.tensor(digits)[:, None], grid, align_corners=False)
    coverage = stroke.permute(0, 2, 3, 1).numpy()
    paper = rng.uniform(0.0, 0.5, (count, 1, 1, 3))
    ink = rng.uniform(0.5, 1.0, (count, 1, 1, 3))
    return np.rint(255 * (paper + coverage * (ink - paper))).astype(np.uint8)
