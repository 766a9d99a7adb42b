"""Computes an encoder's features of a data set's images, without augmentation or gradients.

`embed` computes them afresh. `Features` computes each image's only once, and shares the work among
the processes (ranks) of a run on several devices.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from fedssl.data import UNLABELLED, ImageData
from fedssl.data.pixels import Pixels, as_inputs, digests, subset
from fedssl.errors import Diverged
from fedssl.evaluation.feature_store import FeatureStore
from fedssl.evaluation.fixed_views import KINDS, LONGEST_SIDE, fixed_views
from fedssl.models import Encoder
from fedssl.options.limits import how_many
from fedssl.options.sizes import as_size, longer_side, scaled
from fedssl.runtime.devices import to_device
from fedssl.runtime.products import cpu_has_bf16, quick_products, without_tf32
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.ranks import Ranks

_CHUNK_PIXELS = 256 * 32 * 32


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Runs the block with the model in eval mode, in float32 and without gradients.

    Afterwards each layer has its own mode back.
    """
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        device = next(model.parameters()).device
        in_float32 = torch.autocast(device.type, enabled=False)
        with torch.no_grad(), in_float32, without_tf32(), quick_products():
            yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def embed(
    encoder: nn.Module,
    pixels: Pixels,
    rows: Tensor | np.ndarray | None = None,
    in_bf16: bool = False,
) -> Tensor:
    """Returns the N x D float32 features of stored examples, on the encoder's device.

    Args:
        encoder: The encoder. It is put in eval mode for the call.
        pixels: The N x C x H x W examples of a split, such as `data.test.pixels`.
        rows: The indices of the examples to embed; by default all.
        in_bf16: Whether the encoder runs in bfloat16, if it is on a CPU.

    Example:
        >>> import fedssl
        >>> data = fedssl.ImageData("demo", limit=100)
        >>> encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        >>> embed(encoder, data.test.pixels, rows=torch.arange(5)).shape
        torch.Size([5, 8])
    """
    device = next(encoder.parameters()).device
    chunk = _chunk_size(pixels.shape[2:].numel(), device)
    chosen = torch.arange(len(pixels)) if rows is None else torch.as_tensor(rows)
    if isinstance(pixels, Tensor):
        chosen = to_device(chosen, pixels.device)
    with evaluating(encoder), torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
        if not len(chosen):  # a ViT cannot take an empty batch
            return encoder(torch.zeros(1, *pixels.shape[1:], device=device))[:0].float()
        parts = []
        with progress_bar("Computing features", len(chosen), "images") as bar:
            for part in chosen.split(chunk):
                parts.append(encoder(as_inputs(to_device(pixels[part], device))).float())
                bar.update(len(part))
        return torch.cat(parts)


def embed_views(encoder: nn.Module, pixels: Pixels, rows: Tensor, in_bf16: bool = False) -> Tensor:
    """Returns the N x V x D float32 features of the `fixed_views` of at least one image."""
    device, parts = next(encoder.parameters()).device, []
    size = as_size(pixels.shape[-2:])
    size = scaled(size, min(LONGEST_SIDE / longer_side(size), 1))
    size = encoder.size_near(size) if isinstance(encoder, Encoder) else size
    with evaluating(encoder), progress_bar("Computing views", len(rows), "images") as bar:
        for part in rows.split(_chunk_size(len(KINDS) * longer_side(size) ** 2, device)):
            views = fixed_views(to_device(subset(pixels, part.numpy())[:], device), size)
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                parts.append(encoder(views.flatten(0, 1)).float().unflatten(0, views.shape[:2]))
            bar.update(len(part))
    return torch.cat(parts)


def _chunk_size(area: int, device: torch.device) -> int:
    """Returns how many images of `area` pixels to embed at a time."""
    # Small chunks stay in a CPU's cache; a GPU needs large ones to be busy.
    return max(_CHUNK_PIXELS // area, 1) * (8 if device.type == "cuda" else 1)


def suits_bf16(encoder: nn.Module) -> bool:
    """Returns whether to compute this encoder's features in bfloat16.

    That suits a ViT whose features concatenate several blocks, on a CPU that has bf16. Its features
    then take two thirds of the time, and a head on them scores the same.
    """
    is_joined = bool(getattr(encoder, "joined_blocks", None))
    return is_joined and next(encoder.parameters()).is_cpu and cpu_has_bf16()


class Features:
    """An encoder's features of a data set's images, each computed once, when it is first needed.

    The encoder must not change while this is in use. With several ranks, each computes a share of
    what is asked for, so all of them must make the same calls.

    Args:
        encoder: The encoder.
        data: The data set.
        ranks: The processes that share the work; by default this one alone.
        is_kept: Whether the features are also kept on the disk for later runs, if the data has a
            cache folder.

    Attributes:
        in_bf16: Whether the encoder runs in bfloat16.
        known: For each split, a pair: N booleans that say which images' features are computed, and
            the N x D table that holds them.
    """

    def __init__(
        self, encoder: nn.Module, data: ImageData, ranks: Ranks | None = None, is_kept: bool = False
    ) -> None:
        self.data, self.ranks = data, ranks or Ranks()
        # The user's code may change its features while its weights stay the same.
        self.is_kept = is_kept and type(encoder) is Encoder
        self.known: dict[str, tuple[Tensor, Tensor]] = {}
        self._views: dict[tuple[str, int], Tensor] = {}
        self.in_bf16 = suits_bf16(encoder)
        self.use(encoder)

    def use(self, encoder: nn.Module) -> None:
        """Switches to another copy of the encoder, and keeps the features computed so far.

        The copy must have the weights that those came from. This serves when the original has been
        trained further.
        """
        self.encoder = encoder
        self._stores: dict[str, FeatureStore] = {}

    def of(self, split: str, rows: Tensor) -> Tensor:
        """Returns the N x D features of these rows of the split."""
        missing = rows
        if split in self.known:
            is_known, _ = self.known[split]
            missing = rows[~is_known[rows]]
        if len(missing) or split not in self.known:
            pixels = getattr(self.data, split).pixels
            share = self._embed(pixels, missing[self.ranks.share(len(missing))])
            self.fill(split, missing, self.ranks.gather_rows(share, len(missing)))
        _, table = self.known[split]
        return table[rows]

    def of_views(self, split: str, rows: Tensor) -> Tensor:
        """Returns the N x V x D features of the `fixed_views` of these rows of the split."""
        pixels, no_features = getattr(self.data, split).pixels, self.of(split, rows[:0])
        empty = no_features.new_zeros(0, len(KINDS), no_features.shape[1])

        def compute(new: Tensor) -> Tensor:
            return embed_views(self.encoder, pixels, new, self.in_bf16) if len(new) else empty

        if missing := [row for row in rows.tolist() if (split, row) not in self._views]:
            own_rows = torch.tensor(missing)[self.ranks.share(len(missing))]
            share = self._stored(pixels, own_rows, compute, "-views")
            gathered = self.ranks.gather_rows(share, len(missing))
            for row, features in zip(missing, gathered, strict=True):
                self._views[split, row] = features
        return torch.cat([empty, *(self._views[split, row][None] for row in rows.tolist())])

    def labelled(self, split: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the features of these rows with their labels, or their findings and numbers."""
        features, images = self.of(split, rows), getattr(self.data, split)
        truths = images.labels if images.values is None else images.values
        return features, truths[rows].to(features.device)

    def fill(self, split: str, rows: Tensor, features: Tensor) -> None:
        """Caches these N x D features for the split's rows, or raises `Diverged` if not finite."""
        if not features.isfinite().all():
            raise Diverged("the encoder's features are not finite; try a lower --lr or --server.lr")
        if split not in self.known:
            count = len(getattr(self.data, split))
            blank = features.new_empty(count, features.shape[1])
            self.known[split] = torch.zeros(count, dtype=torch.bool), blank
        is_known, table = self.known[split]
        is_known[rows], table[rows] = True, features

    def _embed(self, pixels: Pixels, rows: Tensor) -> Tensor:
        return self._stored(
            pixels, rows, lambda new: embed(self.encoder, pixels, new, self.in_bf16)
        )

    def _stored(
        self, pixels: Pixels, rows: Tensor, compute: Callable[[Tensor], Tensor], kind: str = ""
    ) -> Tensor:
        """Returns `compute(rows)`, but reads and writes the disk's cache if features are kept.

        `kind` is the suffix of the `FeatureStore`'s folder.
        """
        if not (self.is_kept and self.data.cache_root and len(rows)):
            return compute(rows)
        kind += "-bf16" if self.in_bf16 else ""
        if kind not in self._stores:
            self._stores[kind] = FeatureStore(self.data.cache_root, self.encoder, kind)
        store = self._stores[kind]
        keys = digests(subset(pixels, rows.numpy()), 8).view(">i8").tolist()
        if missing := [index for index, key in enumerate(keys) if key not in store.known]:
            store.add([keys[index] for index in missing], compute(rows[missing]))
        device = next(self.encoder.parameters()).device
        return to_device(torch.stack([store.known[key] for key in keys]), device)


def labelled_rows(
    data: ImageData, split: str, visible: Tensor | None = None, limit: float | None = None
) -> Tensor:
    """Returns the indices of a split's images that have a label, a finding or a number.

    Args:
        data: The data set.
        split: `train`, `val` or `test`.
        visible: The training labels that `--data.label_fraction` leaves visible, with `UNLABELLED`
            for the rest. Without it, the hidden labels count too.
        limit: How many of the first such images to take; by default all. A value up to 1 is a
            fraction.
    """
    labels, values = getattr(data, split).labels, getattr(data, split).values
    if split == "train" and data.label_fraction and visible is not None:
        labels = visible
    has_label = labels != UNLABELLED if values is None else (~values.isnan()).any(1)
    rows = has_label.nonzero()[:, 0]
    return rows[: how_many(limit, len(rows))]
