"""Features of stored images."""

import hashlib
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fedssl.data import UNLABELLED, ImageData
from fedssl.data.pixels import Pixels, as_inputs, digests, subset
from fedssl.errors import Diverged, UsageError
from fedssl.evaluation.fixed_views import KINDS, LONGEST_SIDE, fixed_views
from fedssl.models import Encoder
from fedssl.models.adapters.lora import merged
from fedssl.models.export import describe
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.options.limits import how_many
from fedssl.options.sizes import as_size, longer_side, scaled
from fedssl.runtime.devices import to_device
from fedssl.runtime.products import cpu_has_bf16, quick_products, without_tf32
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.ranks import Ranks

_CHUNK_PIXELS = 256 * 32 * 32


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Eval mode in float32 without gradients; afterwards each layer has its own mode back."""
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
    """N x D float32 features of stored examples, or of some rows, on the encoder's device."""
    device = next(encoder.parameters()).device
    chunk = _images_a_chunk(pixels.shape[2:].numel(), device)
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
        for part in rows.split(_images_a_chunk(len(KINDS) * longer_side(size) ** 2, device)):
            views = fixed_views(to_device(subset(pixels, part.numpy())[:], device), size)
            with torch.autocast("cpu", torch.bfloat16, enabled=in_bf16):
                parts.append(encoder(views.flatten(0, 1)).float().unflatten(0, views.shape[:2]))
            bar.update(len(part))
    return torch.cat(parts)


def _images_a_chunk(area: int, device: torch.device) -> int:
    """Small chunks stay in a CPU's cache; a GPU needs large ones to be busy."""
    return max(_CHUNK_PIXELS // area, 1) * (8 if device.type == "cuda" else 1)


def suits_bf16(encoder: nn.Module) -> bool:
    """Returns whether this is a ViT with joined blocks, on a CPU that has bf16.

    Its features then take two thirds of the time, and a head on them scores the same.
    """
    is_joined = bool(getattr(encoder, "joined_blocks", None))
    return is_joined and next(encoder.parameters()).is_cpu and cpu_has_bf16()


def digest_of(encoder: nn.Module) -> str:
    """Returns a name that only encoders with the same architecture and weights share."""
    described = {key: text for key, text in describe(encoder).items() if key != "reading"}
    digest = hashlib.blake2b(ascii(described).encode(), digest_size=12)
    for _, tensor in sorted(merged(encoder.state_dict()).items()):
        digest.update(tensor.cpu().contiguous().numpy().tobytes())
    return digest.hexdigest()


class FeatureStore:
    """A trained encoder's features on the disk, by the images' pixels, for a refit in seconds.

    Each batch is a file of its own, so any number of processes can add to it.

    Args:
        kind: What sets these features apart from the encoder's plain ones, if anything does.
    """

    def __init__(self, root: Path, encoder: nn.Module, kind: str = "") -> None:
        self.folder = root / "features" / (digest_of(encoder) + kind)
        self.known: dict[int, Tensor] = {}
        for file in self.folder.glob("*.safetensors"):
            with suppress(UsageError):  # a damaged one is computed again
                stored = load_sealed(file)
                self.known |= zip(stored["keys"].tolist(), stored["features"], strict=True)

    def add(self, keys: list[int], features: Tensor) -> None:
        self.known |= zip(keys, features.cpu(), strict=True)
        with suppress(OSError):  # it is only a cache
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            tensors = {"keys": torch.tensor(keys), "features": features.cpu()}
            save_sealed(tensors, self.folder / f"{secrets.token_hex(8)}.safetensors")


class Features:
    """An encoder's features of a data set's images, each computed once, when it is first needed.

    Args:
        is_kept: Whether they are also kept on the disk for later runs, if the data has a cache.

    Attributes:
        in_bf16: Whether the encoder runs in bf16.
        known: For each split, which rows are filled, and the features.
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
        """Another copy of the same encoder."""
        self.encoder = encoder
        self._stores: dict[str, FeatureStore] = {}

    def of(self, split: str, rows: Tensor) -> Tensor:
        """Ranks share out the work, so every rank must ask."""
        new = rows[~self.known[split][0][rows]] if split in self.known else rows
        if len(new) or split not in self.known:
            mine = self._embed(getattr(self.data, split).pixels, new[self.ranks.share(len(new))])
            self.fill(split, new, self.ranks.gather_rows(mine, len(new)))
        return self.known[split][1][rows]

    def of_views(self, split: str, rows: Tensor) -> Tensor:
        """Returns the N x V x D features of these images' `fixed_views`. Every rank must ask."""
        pixels, blank = getattr(self.data, split).pixels, self.of(split, rows[:0])
        blank = blank.new_zeros(0, len(KINDS), blank.shape[1])

        def compute(own: Tensor) -> Tensor:
            return embed_views(self.encoder, pixels, own, self.in_bf16) if len(own) else blank

        if new := [row for row in rows.tolist() if (split, row) not in self._views]:
            mine = torch.tensor(new)[self.ranks.share(len(new))]
            found = self.ranks.gather_rows(self._stored(pixels, mine, compute, "-views"), len(new))
            self._views |= {(split, row): own for row, own in zip(new, found, strict=True)}
        return torch.cat([blank, *(self._views[split, row][None] for row in rows.tolist())])

    def labelled(self, split: str, rows: Tensor) -> tuple[Tensor, Tensor]:
        """With their labels, or their rows of findings and numbers."""
        features, images = self.of(split, rows), getattr(self.data, split)
        truths = images.labels if images.values is None else images.values
        return features, truths[rows].to(features.device)

    def fill(self, split: str, rows: Tensor, features: Tensor) -> None:
        if not features.isfinite().all():
            raise Diverged("the encoder's features are not finite; try a lower --lr or --server.lr")
        if split not in self.known:
            count = len(getattr(self.data, split))
            blank = features.new_empty(count, features.shape[1])
            self.known[split] = torch.zeros(count, dtype=torch.bool), blank
        self.known[split][0][rows], self.known[split][1][rows] = True, features

    def _embed(self, pixels: Pixels, rows: Tensor) -> Tensor:
        return self._stored(
            pixels, rows, lambda new: embed(self.encoder, pixels, new, self.in_bf16)
        )

    def _stored(
        self, pixels: Pixels, rows: Tensor, compute: Callable[[Tensor], Tensor], kind: str = ""
    ) -> Tensor:
        """Returns what `compute` gives for these rows, from the disk as far as it is there."""
        if not (self.is_kept and self.data.cache_root and len(rows)):
            return compute(rows)
        if (kind := kind + "-bf16" * self.in_bf16) not in self._stores:
            self._stores[kind] = FeatureStore(self.data.cache_root, self.encoder, kind)
        store, keys = self._stores[kind], digests(subset(pixels, rows.numpy()), 8).view(">i8")
        keys = keys.tolist()
        if new := [place for place, key in enumerate(keys) if key not in store.known]:
            store.add([keys[place] for place in new], compute(rows[new]))
        device = next(self.encoder.parameters()).device
        return to_device(torch.stack([store.known[key] for key in keys]), device)


def labelled_rows(
    data: ImageData, split: str, visible: Tensor | None = None, limit: float | None = None
) -> Tensor:
    """The first that have a label. Where training sees some labels, only `visible` ones count."""
    labels, values = getattr(data, split).labels, getattr(data, split).values
    if split == "train" and data.label_fraction and visible is not None:
        labels = visible
    rows = (labels != UNLABELLED if values is None else (~values.isnan()).any(1)).nonzero()[:, 0]
    return rows[: how_many(limit, len(rows))]
