"""Which images and labels a site has for its head."""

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

MAX_UNLABELLED = 10_000  # of one site
NO_SITE = -1
_SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class SiteImages:
    """An image is known by its place in `annotations` and `groups`, which other sites may share.

    Attributes:
        features: Returns those of the images at some places. They may be computed only then.
        annotations: Each image's class, its mask's code, or its row of findings and numbers.
        groups: A number for each image, which those of one patient share.
        splits: The places of its labelled `train`, `val` and `test` images, of the `unlabelled`
            ones to guess at, and of `all` its images.
        keys: Returns a number for each of some images, which depends only on its pixels.
        names: Where each image came from.
        columns: The name of each column of the annotations.
        views: Returns the N x V x D features of the `fixed_views` of the images at some places.
        sites: The number of each image's site, if it stands for several.
        patches: The tokens of the image at each place.
        masks: Those that the annotations name, if the data has masks.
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
    """The images of a data set's three splits in one row, and which client holds each.

    Attributes:
        visible: The training labels that may be used, if --data.label_fraction hides some.
        limit: How many of those are used, or what share.
        is_allowed: Whether any of the images may be used.
    """

    data: ImageData
    assignment: Assignment
    visible: Tensor | None = None
    limit: float | None = None
    is_allowed: bool = True

    def site_images(self, features: Features, members: Sequence[int]) -> SiteImages:
        """Returns what these clients hold together. `NO_SITE` stands for the images of none."""
        is_held = torch.from_numpy(np.isin(self._owners, members) & self.is_allowed)
        splits = {split: places[is_held[places]] for split, places in self._labelled.items()}
        pools = [self._unlabelled(m) for m in members if m != NO_SITE and self.is_allowed]
        splits["unlabelled"] = torch.cat([splits["train"][:0], *pools])
        splits["all"] = is_held.nonzero()[:, 0]
        return SiteImages(
            self.feature_reader(features),
            self._annotations,
            self._groups,
            splits,
            self._keys_at,
            self._names,
            [target.name for target in self.data.targets] or self.data.columns or ["label:classes"],
            partial(self._gathered, features.of_views),
            torch.from_numpy(self._owners),
            Patches.of(features),
            self.data.masks,
        )

    def feature_reader(self, features: Features) -> Callable[[Tensor], Tensor]:
        """Returns a function from places to the features of the images there."""
        return partial(self._gathered, features.of)

    def indices(self, split: str, rows: Tensor) -> Tensor:
        """Returns the places of these rows of a split."""
        return rows + sum(len(getattr(self.data, s)) for s in _SPLITS[: _SPLITS.index(split)])

    def _gathered(self, of: Callable[[str, Tensor], Tensor], places: Tensor) -> Tensor:
        """Returns what `of` gives for each place, from the split that has it."""
        parts, order, first = [], [], 0
        for split in _SPLITS:
            last = first + len(getattr(self.data, split))
            own = ((places >= first) & (places < last)).nonzero()[:, 0]
            if len(own) or split == "train":
                parts.append(of(split, places[own] - first).cpu())
                order.append(own)
            first = last
        return torch.cat(parts)[torch.cat(order).argsort()]

    def _keys_at(self, places: Tensor) -> Tensor:
        return self._keys[places]

    def _unlabelled(self, member: int) -> Tensor:
        """Returns the client's images in groups without a label, or evenly spaced ones of many."""
        own = torch.from_numpy(self.assignment.members[member])
        own = own[self._lacks_labels[own]]
        return own[:: 1 + max(len(own) - 1, 0) // MAX_UNLABELLED]

    @cached_property
    def _lacks_labels(self) -> Tensor:
        return ~torch.isin(self._groups, self._groups[self._labelled["train"]])

    @cached_property
    def _labelled(self) -> dict[str, Tensor]:
        rows = {split: labelled_rows(self.data, split) for split in ("val", "test")}
        rows["train"] = labelled_rows(self.data, "train", self.visible, self.limit)
        places = {split: self.indices(split, own) for split, own in rows.items()}
        if self.data.has_good_class:  # a defect is never fitted, so it can always validate
            is_good = self._annotations[places["train"]] == 0
            places["val"] = torch.cat([places["val"], places["train"][~is_good]])
            places["train"] = places["train"][is_good]
        return places

    @cached_property
    def _annotations(self) -> Tensor:
        sets = (getattr(self.data, split) for split in _SPLITS)
        found = torch.cat([own.labels if own.values is None else own.values for own in sets])
        return found[:, 0].nan_to_num(UNLABELLED).long() if self.data.has_masks else found

    @cached_property
    def _groups(self) -> Tensor:
        parts = []
        for split in _SPLITS:
            images = getattr(self.data, split)
            alone = -1 - self.indices(split, torch.arange(len(images)))
            parts.append(alone if images.groups is None else torch.from_numpy(images.groups).long())
        return torch.cat(parts)

    @cached_property
    def _names(self) -> list[str]:
        return [name for split in _SPLITS for name in getattr(self.data, split).names]

    @cached_property
    def _keys(self) -> Tensor:
        sets = (getattr(self.data, split).pixels for split in _SPLITS)
        found = [digests(own, 8).view(">i8") for own in sets if len(own)]
        return torch.from_numpy(np.concatenate(found).astype(np.int64))

    @cached_property
    def _owners(self) -> np.ndarray:
        parts = []
        for split in _SPLITS:
            images = getattr(self.data, split)
            owners = images.sites if self.assignment.is_natural else None
            if owners is None:
                owners = np.full(len(images), NO_SITE)
                for member, held in enumerate(self.assignment.members if split == "train" else ()):
                    owners[held] = member
            parts.append(owners)
        return np.concatenate(parts)
