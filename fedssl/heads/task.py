"""The base of all that can be learned from the sites' sums."""

import copy
from collections.abc import Mapping
from typing import ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor

from fedssl.errors import UsageError
from fedssl.heads.examples import Examples
from fedssl.heads.familiarity import left_out_distances
from fedssl.heads.fitted import Fitted
from fedssl.heads.queries import query
from fedssl.heads.ridge import moments_of
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import group_sizes
from fedssl.models import Encoder
from fedssl.models.classifier import Classifier
from fedssl.options.declaring import Configurable
from fedssl.storage.scores import Scores

_COMMON_ARGUMENTS = {
    **{"weight": "CD", "bias": "C", "lean": "C", "shift": "C", "step": ""},
    **{"centre": "D", "directions": "DR", "variances": "R", "other_variance": "", "mass": ""},
}


class Task(Configurable):
    """Both halves of one kind of head. A subclass overrides `fit`, `tally` and `scores`.

    Its methods that are marked with `question` run at the sites, on one chunk of examples at a
    time, and the server gets their sum over all chunks and sites.

    Attributes:
        outputs: What is predicted.
        settings: What the user chose.
    """

    flag_prefix = "task."

    # Which of the encoder's features it takes: one row for each image, or its patches' tokens.
    reads: ClassVar[Literal["pooled", "patches"]] = "pooled"
    # The options of `ImageData` that it needs, for those that the user leaves open.
    data_options: ClassVar[Mapping[str, object]] = {}
    # Whether validation labels that are too few to choose by may be fitted.
    may_fit_val: ClassVar[bool] = True
    # From so many labelled groups on, a site's own head is the one that it fits alone.
    groups_for_own_head: ClassVar[int | None] = None
    # The overall score by which sites compare heads, if that is not the share of right images.
    headline: str | None = None
    # The column of its scores that a site's row then has for each output; by default the headline.
    column_for_sites: ClassVar[str | None] = None
    # The shape of each tensor that its questions may be given, beside those of its parents. C is
    # the number of outputs and D that of features, as in {"means": "CD"}.
    arguments: ClassVar[Mapping[str, str]] = {}
    # Those with which a server could choose who is in a sum. A gate refuses them.
    ungated_arguments: ClassVar[Mapping[str, str]] = {}
    # The tallies that add up a number's values or errors, for each column. A gate blurs those of
    # the held-out images, or one more patient among them would show in the difference.
    tallies_of_numbers: ClassVar[tuple[str, ...]] = ()

    outputs: Outputs
    settings: Settings

    def bind(self, outputs: Outputs, settings: Settings) -> "Task":
        """Returns a copy for these outputs and settings, or refuses them."""
        task = copy.copy(self)
        task.outputs, task.settings = outputs, settings
        if outputs.has_masks and self.reads == "pooled":
            raise UsageError(
                "the images have masks, and --task takes labels of whole images: drop it, or give "
                "--data.masks false"
            )
        task.check()
        return task

    def check(self) -> None:
        """Raises a `UsageError`, before any training, if it cannot predict these outputs."""

    def allowed_arguments(self) -> dict[str, str]:
        allowed = dict(_COMMON_ARGUMENTS)
        for cls in reversed(type(self).__mro__):
            allowed |= vars(cls).get("arguments", {})
            allowed |= {} if self.settings.is_gated else vars(cls).get("ungated_arguments", {})
        return allowed

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """Returns the head, or None if the labels make none.

        `ask("sizes", {})` tells how many images and groups there are, as in `train/groups`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override fit")

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the figures for a sum of tallies. Each of `overall` becomes a metric."""
        raise NotImplementedError(f"{type(self).__name__} must override scores")

    def module(self, encoder: Encoder, fitted: Fitted) -> Classifier:
        """Returns the model that is stored, and that `predict` and `export` use."""
        tensors = fitted.extras | fitted.decision_tensors
        return Classifier(encoder, tensors, self.outputs.names, self.outputs.numbers)

    # At a site.

    def examples(self, images: Examples) -> Examples:
        """Returns what its questions get for a chunk of images; by default those images."""
        return images

    def tally(self, outputs: Tensor, truths: Tensor, given: Sums) -> Sums:
        """Returns the sums from which `scores` are read. `given` has the head's `deciding`."""
        raise NotImplementedError(f"{type(self).__name__} must override tally")

    def regressed(self, examples: Examples, given: Sums) -> Examples:
        """Returns the examples with the rows, targets and weights that `moments` sums over."""
        return examples

    def tallied(self, outputs: Tensor, examples: Examples, given: Sums) -> Sums:
        """Returns the `tally` of the rows that have a label, and the sizes of their groups."""
        truths = examples.truths
        has_label = (~truths.isnan() if self.outputs.targets else truths > 0).any(dim=1)
        sizes = group_sizes(examples.groups[has_label])
        return self.tally(outputs[has_label], truths[has_label], given) | sizes

    @query()
    def moments(self, examples: Examples, given: Sums) -> Sums:
        return moments_of(self.regressed(examples, given))

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, given: Sums) -> Sums:
        outputs = F.linear(examples.features, given["weight"], given["bias"])
        return self.tallied(outputs, examples, given)

    @query()
    def distances(self, examples: Examples, given: Sums) -> Sums:
        return left_out_distances(self.regressed(examples, given), given)

    @query("unlabelled")
    def unlabelled_distances(self, examples: Examples, given: Sums) -> Sums:
        return left_out_distances(examples, given)
