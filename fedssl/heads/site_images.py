"""Tells a site which images and labels it has for fitting a head.

An image is known by its *index*: its position when the training, validation and test images of a
data set are laid end to end. Simulated sites share one data set, and so one numbering.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedssl.data import UNLABELLED, Assignment, ImageData
from fedssl.data.masks import MaskSet
from fedssl.data.pixels import digests
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.evaluation.patches import Patches

# Self-training and the spectral map use at most this many of one client's unlabelled images.
MAX_UNLABELLED = 10_000
# It stands in for a client index where an image belongs to no client, as in a shared test set.
NO_SITE = -1
_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class SiteImages:
    """One site's images, their labels, and ways to get their features.

    The tensors cover every index of the data set. Only `splits` says which images are this site's.

    Attributes:
        features: A function from N indices to N x D features. It may compute them only when called.
        annotations: For each index, the image's class, its mask's code, or its row of findings and
            numbers.
        groups: For each index, an integer that the images of one patient, slide or scene share.
        splits: The site's indices. `train`, `val` and `test` are its labelled images, `unlabelled`
            are those for self-training, and `all` is every image in ascending order.
        keys: A function from indices to 64-bit hashes of those images' pixels.
        names: For each index, the file or row that the image came from.
        columns: The name of each column of the annotations. All classes share one column.
        views: A function from N indices to the N x V x D features of their `fixed_views`.
        sites: For each index, the client that holds the image. It is needed where this object
            stands for several clients.
        patches: The patch tokens of the images.
        masks: The segmentation masks that the codes in `annotations` refer to, if there are any.
    """

    features: Callable[[Tensor], Tensor]
    annotations: Tensor
    groups: Tensor
    splits: dict[str, Tensor]
    keys: Callable[[Tensor], Tensor]
    names: Sequence[str] = ()
    columns: Sequence[str] = ()
    views: Callable[[Tensor], Tensor] | None = None
    sites: Tensor | None = None
    patches: Patches | None = None
    masks: MaskSet | None = None


@dataclass
class Catalogue:
    """Numbers the images of a data set, and makes the `SiteImages` of any of its clients.

    Attributes:
        data: The images and labels.
        assignment: Which training images each client holds.
        visible: Which training labels may be used, if --data.label_fraction hides some.
        limit: How many of those labels are used. A value up to 1 is a fraction.
        is_allowed: Whether the images may be used for a head at all. A real site's policy can
            forbid that, and the site then has none.
    """

    data: ImageData
    assignment: Assignment
    visible: Tensor | None = None
    limit: float | None = None
    is_allowed: bool = True

    def site_images(self, features: Features, client_indices: Sequence[int]) -> SiteImages:
        """Returns the images of these clients together. `NO_SITE` adds those of no client."""
        is_held = torch.from_numpy(np.isin(self._owners, client_indices) & self.is_allowed)
        splits = {split: indices[is_held[indices]] for split, indices in self._labelled.items()}
        unlabelled = [
            self._unlabelled(client_index)
            for client_index in client_indices
            if client_index != NO_SITE and self.is_allowed
        ]
        splits["unlabelled"] = torch.cat([splits["train"][:0], *unlabelled])
        splits["all"] = is_held.nonzero()[:, 0]
        target_names = [target.name for target in self.data.targets]
        return SiteImages(
            features=self.feature_reader(features),
            annotations=self._annotations,
            groups=self._groups,
            splits=splits,
            keys=self._keys_at,
            names=self._names,
            columns=target_names or self.data.columns or ["label:classes"],
            views=partial(self._gather, features.of_views),
            sites=torch.from_numpy(self._owners),
            patches=Patches.of(features),
            masks=self.data.masks,
        )

    def feature_reader(self, features: Features) -> Callable[[Tensor], Tensor]:
        """Returns a function from N indices to the N x D features of those images, on the CPU."""
        return partial(self._gather, features.of)

    def indices(self, split: str, rows: Tensor) -> Tensor:
        """Returns the indices of these rows of the `train`, `val` or `test` split."""
        earlier_splits = _SPLITS[: _SPLITS.index(split)]
        return rows + sum(len(getattr(self.data, name)) for name in earlier_splits)

    def _gather(self, read: Callable[[str, Tensor], Tensor], indices: Tensor) -> Tensor:
        """Calls `read(split, rows)` on each split, and orders the results as the indices."""
        parts, positions, start = [], [], 0
        for split in _SPLITS:
            end = start + len(getattr(self.data, split))
            in_split = ((indices >= start) & (indices < end)).nonzero()[:, 0]
            # One split is always read, so that even an empty result has the right width.
            if len(in_split) or split == "train":
                parts.append(read(split, indices[in_split] - start).cpu())
                positions.append(in_split)
            start = end
        return torch.cat(parts)[torch.cat(positions).argsort()]

    def _keys_at(self, indices: Tensor) -> Tensor:
        """Returns these images' hashes. The first call hashes the whole data set."""
        return self._keys[indices]

    def _unlabelled(self, client_index: int) -> Tensor:
        """Returns up to `MAX_UNLABELLED` indices of a client's images in unlabelled groups."""
        indices = torch.from_numpy(self.assignment.members[client_index])
        indices = indices[self._is_in_unlabelled_group[indices]]
        stride = 1 + max(len(indices) - 1, 0) // MAX_UNLABELLED
        return indices[::stride]

    @cached_property
    def _is_in_unlabelled_group(self) -> Tensor:
        return ~torch.isin(self._groups, self._groups[self._labelled["train"]])

    @cached_property
    def _labelled(self) -> dict[str, Tensor]:
        """The indices of each split's labelled images, over all clients."""
        rows = {split: labelled_rows(self.data, split) for split in ("val", "test")}
        rows["train"] = labelled_rows(self.data, "train", self.visible, self.limit)
        indices = {split: self.indices(split, rows[split]) for split in rows}
        if self.data.has_good_class:  # a defect is never fitted, so it can always validate
            is_good = self._annotations[indices["train"]] == 0
            indices["val"] = torch.cat([indices["val"], indices["train"][~is_good]])
            indices["train"] = indices["train"][is_good]
        return indices

    @cached_property
    def _annotations(self) -> Tensor:
        """Each image's class, its mask's code, or its row of findings and numbers."""
        image_sets = (getattr(self.data, split) for split in _SPLITS)
        annotations = torch.cat([s.labels if s.values is None else s.values for s in image_sets])
        if self.data.has_masks:  # the only column of values holds each mask's code
            return annotations[:, 0].nan_to_num(UNLABELLED).long()
        return annotations

    @cached_property
    def _groups(self) -> Tensor:
        """Each image's group. In a split without groups, each gets a negative number of its own."""
        parts = []
        for split in _SPLITS:
            images = getattr(self.data, split)
            if images.groups is None:
                parts.append(-1 - self.indices(split, torch.arange(len(images))))
            else:
                parts.append(torch.from_numpy(images.groups).long())
        return torch.cat(parts)

    @cached_property
    def _names(self) -> list[str]:
        return [name for split in _SPLITS for name in getattr(self.data, split).names]

    @cached_property
    def _keys(self) -> Tensor:
        """A 64-bit hash of each image's pixels."""
        pixel_sets = (getattr(self.data, split).pixels for split in _SPLITS)
        hashes = [digests(pixels, 8).view(">i8") for pixels in pixel_sets if len(pixels)]
        return torch.from_numpy(np.concatenate(hashes).astype(np.int64))

    @cached_property
    def _owners(self) -> np.ndarray:
        """The client index of each image, or `NO_SITE`."""
        parts = []
        for split in _SPLITS:
            images = getattr(self.data, split)
            owners = images.sites if self.assignment.is_natural else None
            if owners is None:
                owners = np.full(len(images), NO_SITE)
                if split == "train":  # a partition deals out only the training images
                    for client_index, rows in enumerate(self.assignment.members):
                        owners[rows] = client_index
            parts.append(owners)
        return np.concatenate(parts)
