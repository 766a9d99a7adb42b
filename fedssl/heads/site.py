"""Answers the server's queries at a site, while a head is fitted.

Every answer is made here, and is a sum over the site's images. Features never leave the site.

Beside its own arguments, each query carries the *terms* that the census has settled (see
`census.py`). They say which images are in the sums:

- `share` is the share of its labels that each site uses.
- `with_val` says whether the validation labels are fitted too.
- `KIND/whole`, as in `labels/whole`, tells a gate which intakes are complete at all sites.
- `revision` counts what all gates have admitted.

A *gate* admits images to the sums only in batches, called *intakes*, and adds noise, called
*jitter*, to their targets (see `fedssl.heads.gate`). A *group* is the images of one patient, slide
or scene.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from fedssl.heads.alignment import alignment_shifts
from fedssl.heads.examples import Examples, ImageMasks, equal_group_weights
from fedssl.heads.fitted import Head
from fedssl.heads.gate.gate import GATE_QUERIES, Gate
from fedssl.heads.gate.rules import HELD_OUT, LEDGER_KINDS, SLOTS
from fedssl.heads.gate.target_jitter import Step
from fedssl.heads.queries import BadQuery, Split, check_arguments, declared_splits
from fedssl.heads.site_images import SiteImages
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.tallies import effective_sample_size, group_sizes
from fedssl.heads.task import Task
from fedssl.site.messages import nest, unnest

# The keys of the terms start with this, among a query's arguments.
TERMS = "terms"
_TERM_SHAPES = {"share": "", "with_val": "", "revision": ""}
_TERM_SHAPES |= {f"{kind}/whole": "S" for kind in LEDGER_KINDS}

# A chunk has about this many values in its features or its targets, whichever are wider.
_CHUNK_VALUES = 2**20
# With fewer rows, adding up the chunks' Gram matrices would take longer than computing them.
_MIN_CHUNK_ROWS = 1024


@dataclass
class HeadSite:
    """Answers the queries that its task declares, by summing over chunks of whole groups.

    Only one chunk is in memory at a time, so memory does not grow with the number of images.

    Attributes:
        task: What is fitted. It declares the queries and computes their sums.
        images: The site's images and labels.
        gate: What decides which images may be in a sum, if the server is not trusted.
        may_use_share: Whether the run has a limit on the labels. Only then may the server ask for a
            share of them.
    """

    task: Task
    images: SiteImages
    gate: Gate | None = None
    may_use_share: bool = False

    def answer(self, name: str, args: Sums) -> Sums:
        """Returns the site's sums for the named query, whose `args` include the terms.

        Raises:
            BadQuery: If the task does not declare the query or one of its arguments.
        """
        terms = unnest(TERMS, args)
        args = {key: value for key, value in args.items() if not key.startswith(f"{TERMS}/")}
        check_arguments(terms, _TERM_SHAPES, {"S": SLOTS})
        if name == "census" or (self.gate and name in GATE_QUERIES):
            return self._answer_census(name, args, terms)

        splits = declared_splits(self.task, name)
        sizes = {"C": len(self.task.outputs.names), "D": self.width}
        check_arguments(args, self.task.allowed_arguments(), sizes)
        if self.gate:
            self.gate.mark_released(terms)
        compute = getattr(self.task, name)
        answer: Sums = {}
        for split in splits:
            sums = add_up(compute(chunk, args) for chunk in self.chunks(split, terms, args))
            if self.gate and split in HELD_OUT:
                for key in sums.keys() & self.task.tallies_of_numbers:
                    sums[key] = self.gate.blur_totals(sums[key], self.indices(split, terms), split)
            answer |= nest(split, sums) if len(splits) > 1 else sums
        return answer

    def chunks(self, split: Split, terms: Sums, args: Sums | None = None) -> Iterator[Examples]:
        """Yields a split's examples in chunks of whole groups. An empty split gives one chunk.

        Args:
            split: Which images to yield.
            terms: The tensors that tell a site which of its images to use. They are
                `Census.terms`, without `terms/` in their keys.
            args: The query's arguments. With a `step`, the query is one of a series, and a gate
                adds jitter for that step. With `even_shares`, the examples get alignment `shifts`.
        """
        args, groups = args or {}, self.images.groups
        indices = self.indices(split, terms)
        indices = indices[groups[indices].argsort(stable=True)]
        row_width = max(self.width, len(self.task.outputs.names))
        rows = max(_CHUNK_VALUES // row_width, _MIN_CHUNK_ROWS)
        pieces = _split_between_groups(indices, groups[indices], rows)
        labelled_groups = groups[self.indices("train", terms)]

        for piece, shifts in zip(pieces, self._alignment_shifts(pieces, args), strict=True):
            examples = self._examples(split, piece, labelled_groups)._replace(shifts=shifts)
            if self.gate and split in HELD_OUT:
                examples = examples._replace(weights=self.gate.held_out_weights(piece, split))
            elif self.gate:
                examples = self.gate.add_jitter(examples, split, _step_of(examples, args), terms)
            yield self.task.examples(examples)

    def indices(self, split: Split, terms: Sums) -> Tensor:
        """Returns the indices of the images that are in this split's sums, under these terms."""
        indices = self.images.splits[split]
        if split == "val" and terms.get("with_val"):  # they count as training images then
            return indices[:0]
        if self.gate:
            return self.gate.admitted(split, terms, self.width)
        if split == "train":
            return self._labels_to_fit(terms)
        if split == "unlabelled" and not self._uses_unlabelled:
            return indices[:0]
        return indices

    @cached_property
    def width(self) -> int:
        """The number of features, D. It is 0 for a task that reads patches."""
        return self._features(self.images.splits["train"][:0]).shape[1]

    @property
    def _uses_unlabelled(self) -> bool:
        settings = self.task.settings
        return bool((settings.self_training or settings.spectral) and not self.task.outputs.targets)

    def _examples(self, split: Split, indices: Tensor, labelled_groups: Tensor) -> Examples:
        """Returns the examples of these images, without any jitter.

        `labelled_groups` are the groups of the training labels, which unlabelled images may share.
        """
        features, groups = (
            F.normalize(self._features(indices).double()),
            self.images.groups[indices],
        )
        if split == "unlabelled":
            truths = torch.isin(groups, labelled_groups).double()[:, None]
            targets, masks = truths.new_zeros(len(indices), len(self.task.outputs.names)), None
        else:
            annotations = self._annotations(split, indices)
            truths = targets = self._as_targets(annotations)
            masks = self._masks(split, indices, annotations)
        return Examples(
            features,
            targets,
            equal_group_weights(groups),
            groups,
            truths,
            indices,
            views=self.images.views,
            patches=self.images.patches,
            masks=masks,
        )

    def _features(self, indices: Tensor) -> Tensor:
        if self.task.reads == "pooled":
            return self.images.features(indices)
        return torch.zeros(len(indices), 0)

    def _annotations(self, split: Split, indices: Tensor) -> Tensor:
        """Returns the images' labels. Behind a gate they lack any change that is still waiting."""
        if self.gate:
            return self.gate.annotations(indices, split)
        return self.images.annotations[indices]

    def _as_targets(self, annotations: Tensor) -> Tensor:
        """Returns N x C floats: findings and numbers as they are, and classes as one-hot rows."""
        if self.task.outputs.targets:
            return annotations.double()
        return (annotations[:, None] == torch.arange(len(self.task.outputs.classes))).double()

    def _masks(self, split: Split, indices: Tensor, codes: Tensor) -> ImageMasks | None:
        """Returns the images' segmentation masks, given each one's code, or None without masks."""
        mask_set = self.images.masks
        if not mask_set:
            return None
        if self.gate:  # it has kept the earlier version of a mask whose correction is waiting
            mask_set = mask_set.with_earlier(self.gate.masks(split))
        return ImageMasks(mask_set, dict(zip(indices.tolist(), codes.tolist(), strict=True)))

    def _alignment_shifts(self, pieces: Sequence[Tensor], args: Sums) -> Sequence[Tensor | None]:
        """Returns the `alignment_shifts` of each chunk's indices, or Nones if not asked for.

        The shifts depend on all of a site's images, so all pieces are read here first.
        """
        if "even_shares" not in args:
            return [None] * len(pieces)
        head, indices = Head(args["weight"], args["bias"]), torch.cat(list(pieces))
        logits = torch.cat([head(self.images.features(piece)) for piece in pieces])
        owners = self.images.sites
        sites = torch.zeros_like(indices) if owners is None else owners[indices]
        weights = equal_group_weights(self.images.groups[indices])
        shifts = alignment_shifts(logits, weights, sites, args["even_shares"])
        return shifts.split([len(piece) for piece in pieces])

    def _labels_to_fit(self, terms: Sums) -> Tensor:
        """Returns the indices of the labelled images that the terms ask for, before any gate."""
        share, indices = float(terms.get("share", 1)), self.images.splits["train"]
        if not 0 < share <= 1 or (share < 1 and not self.may_use_share):
            raise BadQuery("the run's terms do not allow that share of the labels")
        count = int(share * len(indices) + 0.5)
        if self.gate:
            count = max(count, self.gate.min_label_count(indices))
        if terms.get("with_val"):
            return torch.cat([indices[:count], self.images.splits["val"]])
        return indices[:count]

    def _answer_census(self, name: str, args: Sums, terms: Sums) -> Sums:
        """Answers the census or a query of the gate's. These precede any sum of features."""
        sums: Sums = {}
        if self.gate:
            unlabelled = self.images.splits["unlabelled"] if self._uses_unlabelled else None
            to_fit = self._labels_to_fit(terms)
            sums = self.gate.answer(name, args, terms, to_fit, unlabelled, self.width)
        if name in ("census", "admit"):
            sums |= self._sizes(terms)
        return sums

    def _sizes(self, terms: Sums) -> Sums:
        """Returns each split's `SPLIT/images` and `SPLIT/groups`, and two counts for the census.

        `available_labels` counts the training labels before any limit. `val/effective_size` is the
        effective sample size of the validation images.
        """
        counts: dict[str, float] = {}
        for split in ("train", "val", "test", "unlabelled"):
            groups = self.images.groups[self.indices(split, terms)]
            counts |= {f"{split}/images": len(groups), f"{split}/groups": len(groups.unique())}
        val = self.images.splits["val"]
        val_groups = self.images.groups[self.gate.never_fitted(val) if self.gate else val]
        counts["available_labels"] = len(self.images.splits["train"])
        counts["val/effective_size"] = effective_sample_size(group_sizes(val_groups))
        return {name: torch.tensor(count, dtype=torch.float64) for name, count in counts.items()}


def _step_of(examples: Examples, args: Sums) -> Step | None:
    """Returns the query's number in its series and its head's logits, if it is one of a series."""
    reads_patches = not examples.features.shape[1]  # such a task draws each step's jitter itself
    if "step" not in args or reads_patches:
        return None
    if "weight" not in args:
        return Step(int(args["step"]), torch.zeros_like(examples.targets))
    logits = F.linear(examples.features, args["weight"], args.get("bias"))
    return Step(int(args["step"]), logits if examples.shifts is None else logits + examples.shifts)


def _split_between_groups(indices: Tensor, groups: Tensor, rows: int) -> tuple[Tensor, ...]:
    """Splits indices that are sorted by group into pieces of about `rows`, never within a group."""
    group_starts = (groups[1:] != groups[:-1]).nonzero()[:, 0] + 1
    ideal_cuts = torch.arange(0, len(indices), rows)[1:]
    next_start = torch.searchsorted(group_starts, ideal_cuts).unique()
    return indices.tensor_split(group_starts[next_start[next_start < len(group_starts)]])
