"""Computes and caches the tokens of stored images' patches, for the tasks of masks and defects.

A *token* is the encoder's feature vector for one patch. An image has hundreds, so they are handled
one image at a time, and cached only up to a fixed size.
"""

import hashlib
import os
import re
import shutil
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.data.pixels import digests
from fedssl.errors import Diverged, UsageError
from fedssl.evaluation.features import Features, evaluating
from fedssl.models import Encoder
from fedssl.models.adapters.lora import merged
from fedssl.models.export import describe
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.models.patches import patch_tokens
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.devices import to_device
from fedssl.runtime.products import cpu_has_bf16
from fedssl.runtime.seeding import stream

# The views of an image: as it is, zoomed in a little, and zoomed in and mirrored.
WHOLE, ZOOMED, MIRRORED = range(3)

# The sizes of the caches of tokens.
_MEMORY_BYTES, _DISK_BYTES = 640 * 2**20, 4 * 2**30
# Zooming cuts off these shares of the side: above, below, on the left and on the right. They
# differ, so that the view's patches do not start where the image's do.
_MARGINS = 1 / 24, 1 / 12, 3 / 32, 1 / 32


class Sampling(NamedTuple):
    """Which tokens of an image to compute.

    Attributes:
        depths: The encoder's blocks whose tokens are concatenated, as shares of its depth.
        view: `WHOLE`, `ZOOMED` or `MIRRORED`.
        max_patches: How many patches to take at random, if not all. The same image always gives the
            same ones.
    """

    depths: tuple[float, ...]
    view: int = WHOLE
    max_patches: int | None = None


def apply_view(planes: Tensor, view: int, is_mask: bool = False) -> Tensor:
    """Returns this view of a K x S x S float image or mask. A mask's values are never blended."""
    if view == WHOLE:
        return planes
    side = planes.shape[-1]
    top, bottom, left, right = (round(margin * side) for margin in _MARGINS)
    part = planes[None, :, top : side - bottom, left : side - right]
    zoomed = F.interpolate(part, side, mode="nearest-exact" if is_mask else "bilinear")[0]
    return zoomed.flip(-1) if view == MIRRORED else zoomed


def tokens_of(encoder: Encoder, image: Tensor, depths: Sequence[float]) -> Tensor:
    """Returns the patches x D tokens of one float image in 0..1, in half precision on the CPU.

    An image goes through the encoder alone, so its tokens do not depend on what else there is.
    """
    device = next(encoder.parameters()).device
    in_bf16 = device.type == "cpu" and cpu_has_bf16()
    with evaluating(encoder), torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        tokens = patch_tokens(encoder, to_device(image[None], device), depths)[0]
    if not tokens.isfinite().all():
        raise Diverged("the encoder's features are not finite; try a lower --lr or --server.lr")
    return tokens.half().cpu()


def outputs_for(model: PatchClassifier, image: Tensor) -> dict[str, Tensor]:
    """Returns the model's outputs for one float image, on the CPU.

    The tokens are rounded to half precision, as they were when the head was fitted and scored.
    """
    tokens, device = tokens_of(model.encoder, image, model.token_depths), model.weight.device
    with evaluating(model):
        outputs = model.from_tokens(tokens[None].float().to(device), image[None].to(device))
    return {name: batch[0].cpu() for name, batch in outputs.items()}


class _TensorCache:
    """Keeps the most recently used tensors, up to a fixed number of bytes."""

    def __init__(self) -> None:
        self.tensors, self.bytes = OrderedDict[Hashable, Tensor](), 0

    def clear(self) -> None:
        self.tensors.clear()
        self.bytes = 0

    def get(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the tensor under this key, and computes it first if it is not in the cache."""
        if key not in self.tensors:
            self.tensors[key] = compute()
            self.bytes += self.tensors[key].nbytes
        self.tensors.move_to_end(key)
        tensor = self.tensors[key]
        while self.bytes > _MEMORY_BYTES:
            self.bytes -= self.tensors.popitem(last=False)[1].nbytes
        return tensor


# The whole process shares one cache.
_CACHE = _TensorCache()
cached, clear_cache = _CACHE.get, _CACHE.clear
_PATCHES_BY_FEATURES: WeakKeyDictionary[Features, "Patches"] = WeakKeyDictionary()


class Patches:
    """One encoder's tokens of a data set's images.

    An image's *index* is its position when the training, validation and test images are laid end to
    end. Tokens stay in memory while there is room. If the features are `is_kept` for later runs,
    the tokens also go to the disk, up to a limit for all encoders together.

    Args:
        features: The `Features` whose encoder and data to use.
    """

    def __init__(self, features: Features) -> None:
        self._features, self._keys = proxy(features), dict[int, int]()
        self._disk_bytes = 0

    @staticmethod
    def of(features: Features) -> "Patches":
        """Returns the one `Patches` of these features, which lasts as long as they do."""
        if features not in _PATCHES_BY_FEATURES:
            _PATCHES_BY_FEATURES[features] = Patches(features)
        return _PATCHES_BY_FEATURES[features]

    def image(self, index: int) -> Tensor:
        """Returns an image as C x S x S floats in 0..1, on the CPU."""
        return self._pixels(index)[0].cpu() / 255

    def tokens(self, index: int, sampling: Sampling) -> Tensor:
        """Returns an image's patches x D tokens in float32, for its `sampled_patches` only."""

        def compute() -> Tensor:
            image = apply_view(self.image(index), sampling.view)
            tokens = tokens_of(self._features.encoder, image, sampling.depths)
            return tokens[self.sampled_patches(index, len(tokens), sampling.max_patches)]

        name = hashlib.blake2b(ascii((self._key(index), *sampling)).encode(), digest_size=12)
        key = self._digest, name.hexdigest()
        return cached(key, lambda: self._from_disk(name.hexdigest(), compute)).float()

    def sampled_patches(self, index: int, patches: int, max_patches: int | None) -> Tensor:
        """Returns the sorted indices of a random sample of an image's patches.

        `patches` is how many the image has, and `max_patches` how many to take, or None for all.
        The image's pixels seed the sample, so it is always the same.
        """
        order = stream(self._key(index), "patches").permutation(patches)
        return torch.from_numpy(np.sort(order[:max_patches]))

    def shape(self, depths: tuple[float, ...]) -> tuple[int, int]:
        """Returns how many patches an image has, and how many features each token."""
        blank = torch.zeros(self._features.data.train.pixels.shape[1:])
        key = self._digest, depths, blank.shape
        tokens = cached(key, lambda: tokens_of(self._features.encoder, blank, depths))
        return len(tokens), tokens.shape[1]

    def source_files(self, indices: Tensor) -> Tensor:
        """Returns each image's file as a number from 0. Tiles or slices of a file share one."""
        data = self._features.data
        if not (data.levels.tile or data.is_in_parts):
            return torch.arange(len(indices))
        names = [*data.train.names, *data.val.names, *data.test.names]
        files = [re.sub(r"#\d+$", "", names[index]) for index in indices.tolist()]
        return torch.from_numpy(np.unique(files, return_inverse=True)[1])

    def _pixels(self, index: int) -> Tensor:
        """Returns an image as a 1 x C x S x S uint8 batch."""
        data = self._features.data
        for images in (data.train, data.val, data.test):
            if index < len(images):
                break
            index -= len(images)
        return images.pixels[index : index + 1]

    def _key(self, index: int) -> int:
        """Returns a 64-bit hash of an image's pixels."""
        if index not in self._keys:
            self._keys[index] = int(digests(self._pixels(index), 8).view(">u8")[0])
        return self._keys[index]

    def _from_disk(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        """Returns the tokens in this file, or computes them and stores them if they fit."""
        if not self._folder:
            return compute()
        with suppress(OSError, UsageError):  # a missing or damaged one is computed again
            return load_sealed(self._folder / name)["tokens"]
        tokens = compute()
        with suppress(OSError):  # it is only a cache
            if self._disk_bytes + tokens.nbytes <= _DISK_BYTES:
                save_sealed({"tokens": tokens}, self._folder / name)
                self._disk_bytes += tokens.nbytes
        return tokens

    @cached_property
    def _digest(self) -> str:
        """A hash of the encoder's architecture, weights and precision, which names its tokens."""
        encoder = self._features.encoder
        if not isinstance(encoder, Encoder):
            raise UsageError("a method's own encoder gives no features for patches: use --encoder")
        described = describe(encoder) | {"reading": "", "bf16": str(cpu_has_bf16())}
        digest = hashlib.blake2b(ascii(described).encode(), digest_size=12)
        for _, tensor in sorted(merged(encoder.state_dict()).items()):
            digest.update(tensor.cpu().contiguous().numpy().tobytes())
        return digest.hexdigest()

    @cached_property
    def _folder(self) -> Path | None:
        """The folder for this encoder's tokens, or None if they are not kept on the disk.

        To make room, it deletes other encoders' folders as far as they would fill more than half of
        the disk's limit. The most recently used ones are kept first.
        """
        if not (self._features.is_kept and (root := self._features.data.cache_root)):
            return None
        with suppress(OSError):
            folder = root / "tokens" / self._digest
            folder.mkdir(0o700, parents=True, exist_ok=True)
            os.utime(folder)
            for other in sorted(folder.parent.iterdir(), key=lambda path: -path.stat().st_mtime):
                size = sum(file.stat().st_size for file in other.iterdir())
                if other != folder and self._disk_bytes + size > _DISK_BYTES // 2:
                    shutil.rmtree(other, ignore_errors=True)
                else:
                    self._disk_bytes += size
            return folder
        return None
