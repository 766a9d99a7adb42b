"""A site's half of a head. Features never leave it, and every answer is made here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.alignment import alignment_shifts
from fedssl.heads.examples import Examples, MasksAt, equal_groups
from fedssl.heads.fitted import Head
from fedssl.heads.gate.gate import GATE_QUESTIONS, HELD_OUT, KINDS, Gate, Step
from fedssl.heads.gate.rules import SLOTS
from fedssl.heads.queries import BadQuery, Split, check_arguments, splits_of
from fedssl.heads.site_images import SiteImages
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.tallies import effective_sample_size, group_sizes
from fedssl.heads.task import Task
from fedssl.site.messages import nest, unnest

# Every question has these under this name. The census settles them.
TERMS = "terms"
_TERMS = {"share": "", "with_val": "", "revision": ""} | {f"{kind}/whole": "S" for kind in KINDS}
# A chunk has about so many values in its features or its targets, whichever are wider. With
# too few rows, adding up the chunks' Gram matrices would take longer than making them.
_CHUNK_VALUES, _FEWEST_ROWS = 2**20, 1024


@dataclass
class HeadSite:
    """Answers the questions that its task declares, one chunk of whole groups at a time.

    Attributes:
        gate: What decides which images may be in a sum, if the server is not trusted with them.
        may_use_share: Whether the run has a limit on the labels, which the server shares out.
    """

    task: Task
    images: SiteImages
    gate: Gate | None = None
    may_use_share: bool = False

    def answer(self, name: str, given: Sums) -> Sums:
        terms = unnest(TERMS, given)
        given = {key: value for key, value in given.items() if not key.startswith(f"{TERMS}/")}
        check_arguments(terms, _TERMS, {"S": SLOTS})
        if name == "census" or (self.gate and name in GATE_QUESTIONS):
            return self._about_images(name, given, terms)
        splits, sizes = splits_of(self.task, name), {"C": len(self.task.outputs.names)}
        check_arguments(given, self.task.allowed_arguments(), sizes | {"D": self.width})
        if self.gate:
            self.gate.release(terms)
        answer = getattr(self.task, name)
        sums: Sums = {}
        for split in splits:
            own = add_up(answer(chunk, given) for chunk in self.chunks(split, terms, given))
            if self.gate and split in HELD_OUT:
                for key in own.keys() & self.task.tallies_of_numbers:
                    own[key] = self.gate.blurred(own[key], self.places(split, terms), split)
            sums |= nest(split, own) if len(splits) > 1 else own
        return sums

    def chunks(self, split: Split, terms: Sums, given: Sums | None = None) -> Iterator[Examples]:
        """Yields the examples of a split: at least one chunk, which may be empty.

        Args:
            given: The question's arguments. With a `step`, it is one of a series of like questions,
                and gets jitter of its own, which also follows its `weight` and `bias`.
        """
        places, task = self.places(split, terms), self.task
        places = places[self.images.groups[places].argsort(stable=True)]
        rows = max(_CHUNK_VALUES // max(self.width, len(task.outputs.names)), _FEWEST_ROWS)
        labelled = self.images.groups[self.places("train", terms)]
        pieces = _cut_between_groups(places, self.images.groups[places], rows)
        for own, shifts in zip(pieces, self._shifts(pieces, given or {}), strict=True):
            features, groups = self._features(own), self.images.groups[own]
            if split == "unlabelled":
                truths = torch.isin(groups, labelled).double()[:, None]
                targets = truths.new_zeros(len(own), len(task.outputs.names))
            else:
                truths = targets = self.encoded(self._annotations(split, own))
            features = F.normalize(features.double())
            images = Examples(features, targets, equal_groups(groups), groups, truths, own)
            images = images._replace(views=self.images.views, shifts=shifts)
            images = images._replace(patches=self.images.patches)
            if split != "unlabelled":
                images = images._replace(masks=self._masks(split, own))
            if self.gate and split in HELD_OUT:
                images = images._replace(weights=self.gate.held_out_weights(own, split))
            elif self.gate:
                images = self.gate.jittered(images, split, _step_of(images, given or {}), terms)
            yield task.examples(images)

    def places(self, split: Split, terms: Sums) -> Tensor:
        """Returns the images that are in this split's sums."""
        places = self.images.splits[split]
        if split == "val" and terms.get("with_val"):
            return places[:0]
        if self.gate:
            return self.gate.admitted(split, terms, self.width)
        if split == "train":
            return self._to_fit(terms)
        return places[:0] if split == "unlabelled" and not self._guesses else places

    def encoded(self, annotations: Tensor) -> Tensor:
        """Returns findings and numbers as they are, and classes as one-hot rows."""
        if self.task.outputs.targets:
            return annotations.double()
        return (annotations[:, None] == torch.arange(len(self.task.outputs.classes))).double()

    @cached_property
    def width(self) -> int:
        return self._features(self.images.splits["train"][:0]).shape[1]

    @property
    def _guesses(self) -> bool:
        settings = self.task.settings
        return bool((settings.self_training or settings.spectral) and not self.task.outputs.targets)

    def _shifts(self, pieces: Sequence[Tensor], given: Sums) -> Sequence[Tensor | None]:
        """Returns each piece's `alignment_shifts`, which depend on all of its site's images."""
        if "even_shares" not in given:
            return [None] * len(pieces)
        head, places = Head(given["weight"], given["bias"]), torch.cat(list(pieces))
        logits = torch.cat([head(self.images.features(own)) for own in pieces])
        sites = torch.zeros_like(places) if self.images.sites is None else self.images.sites[places]
        weights = equal_groups(self.images.groups[places])
        shifts = alignment_shifts(logits, weights, sites, given["even_shares"])
        return shifts.split(list(map(len, pieces)))

    def _annotations(self, split: Split, places: Tensor) -> Tensor:
        if self.gate:
            return self.gate.annotations(places, split)
        return self.images.annotations[places]

    def _features(self, places: Tensor) -> Tensor:
        is_pooled = self.task.reads == "pooled"
        return self.images.features(places) if is_pooled else torch.zeros(len(places), 0)

    def _masks(self, split: Split, places: Tensor) -> MasksAt | None:
        if not (masks := self.images.masks):
            return None
        codes = dict(zip(places.tolist(), self._annotations(split, places).tolist(), strict=True))
        return MasksAt(masks.with_earlier(self.gate.masks(split)) if self.gate else masks, codes)

    def _to_fit(self, terms: Sums) -> Tensor:
        """Returns the labelled images that the terms would have it fit on."""
        share, places = float(terms.get("share", 1)), self.images.splits["train"]
        if not 0 < share <= 1 or (share < 1 and not self.may_use_share):
            raise BadQuery("the run's terms do not allow that share of the labels")
        count = int(share * len(places) + 0.5)
        places = places[: max(count, self.gate.fewest_of(places) if self.gate else 0)]
        return torch.cat([places, self.images.splits["val"]]) if terms.get("with_val") else places

    def _about_images(self, name: str, given: Sums, terms: Sums) -> Sums:
        """Answers the questions that come before any sum of features."""
        sums: Sums = {}
        if self.gate:
            pool = self.images.splits["unlabelled"] if self._guesses else None
            sums = self.gate.answer(name, given, terms, self._to_fit(terms), pool, self.width)
        if name not in ("census", "admit"):
            return sums
        for split in ("train", "val", "test", "unlabelled"):
            groups = self.images.groups[self.places(split, terms)]
            sums |= nest(split, {"images": _count(groups), "groups": _count(groups.unique())})
        val = self.images.splits["val"]
        held_out = self.images.groups[self.gate.never_fitted(val) if self.gate else val]
        worth = torch.tensor(effective_sample_size(group_sizes(held_out)), dtype=torch.float64)
        return sums | {"offered": _count(self.images.splits["train"]), "val/worth": worth}


def _step_of(images: Examples, given: Sums) -> Step | None:
    if "step" not in given or not images.features.shape[1]:  # patches take their own jitter
        return None
    if "weight" not in given:
        return Step(int(given["step"]), torch.zeros_like(images.targets))
    logits = F.linear(images.features, given["weight"], given.get("bias"))
    return Step(int(given["step"]), logits if images.shifts is None else logits + images.shifts)


def _count(values: Tensor) -> Tensor:
    return torch.tensor(len(values), dtype=torch.float64)


def _cut_between_groups(places: Tensor, groups: Tensor, rows: int) -> tuple[Tensor, ...]:
    """Cuts places that are sorted by group into pieces of about that many rows."""
    starts = (groups[1:] != groups[:-1]).nonzero()[:, 0] + 1
    first_after = torch.searchsorted(starts, torch.arange(0, len(places), rows)[1:]).unique()
    return places.tensor_split(starts[first_after[first_after < len(starts)]])
