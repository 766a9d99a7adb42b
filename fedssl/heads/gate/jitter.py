"""Draws the gate's secret noise, which is the same whenever the same image and purpose recur.

The *gate* is a site's privacy filter, and adds this noise to labels before they are summed. A
*group* is the images of one patient, slide or scene.

Fresh noise could be averaged away by asking again. So each value is a keyed hash of the site's
secret, the image's or group's hash, and a *purpose*: any Python value that names the draw. A
purpose enters by its `ascii` form, so changing how one is written changes its noise.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def jitter(secret: bytes, keys: Tensor, group_keys: Tensor, purposes: Sequence[object]) -> Tensor:
    """Returns Gaussian noise with a row for each image and a column for each purpose.

    Each value has two parts. The first has variance 1 and is shared by a group's images. It hides
    the label that they have in common, which independent draws would not, as they average out. The
    second differs between the images and adds up to 0 over the group. It hides the label of one
    image among the group's others.

    Args:
        secret: The site's secret key.
        keys: The hash of each image.
        group_keys: A hash for each image, which the images of one group share.
        purposes: What each column is for.
    """
    groups, group_of_row, sizes = group_keys.unique(return_inverse=True, return_counts=True)
    noise = _normal(secret, groups, [("group", purpose) for purpose in purposes])[group_of_row]
    if len(groups) < len(keys):
        draws = _normal(secret, keys, [("image", purpose) for purpose in purposes])
        sums = draws.new_zeros(len(groups), len(purposes)).index_add(0, group_of_row, draws)
        means = sums / sizes[:, None]
        noise += (draws - means[group_of_row]) / sizes[group_of_row, None].sqrt()
    return noise


def rotated_jitter(
    secret: bytes, keys: Tensor, group_keys: Tensor, purposes: Sequence[object], logits: Tensor
) -> Tensor:
    """Returns noise like that of `jitter`, which also changes smoothly with a head's N x C logits.

    Two heads that are nearly the same may disagree about a single image. With the same noise, the
    difference of their sums would be that image. So this noise rotates between two draws, by an
    angle that follows each group's logits. Any change of the head then moves the noise by more than
    it moves one image's probabilities, while a rounding error stays as small as it is.
    """
    groups, group_of_row, sizes = group_keys.unique(return_inverse=True, return_counts=True)
    mean_logits = logits.new_zeros(len(groups), logits.shape[1]).index_add(0, group_of_row, logits)
    mean_logits /= sizes[:, None]
    directions = _normal(secret, groups, [("direction", purpose) for purpose in purposes])
    angles = ((mean_logits * directions).sum(1, keepdim=True) / len(purposes) ** 0.5)[group_of_row]
    first = jitter(secret, keys, group_keys, purposes)
    second = jitter(secret, keys, group_keys, [("turned", purpose) for purpose in purposes])
    return first * angles.cos() + second * angles.sin()


def _normal(secret: bytes, keys: Tensor, purposes: Sequence[object]) -> Tensor:
    """Returns keys x purposes standard normal values, each set by its own key and purpose alone."""
    rows, columns = _keyed_hashes(secret, keys.tolist())[:, None], _keyed_hashes(secret, purposes)
    bits = _mix(_mix(rows + columns) ^ rows)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return torch.special.ndtri(torch.from_numpy(uniform))


def _keyed_hashes(secret: bytes, values: Sequence[object]) -> np.ndarray:
    """Returns a 64-bit hash of each value, which cannot be computed without the secret."""
    hashes = (
        hashlib.blake2b(ascii(v).encode(), key=secret, digest_size=8).digest() for v in values
    )
    return np.frombuffer(b"".join(hashes), "<u8")


def _mix(bits: np.ndarray) -> np.ndarray:
    """Applies SplitMix64's last step, which makes each output bit depend on all input bits."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
