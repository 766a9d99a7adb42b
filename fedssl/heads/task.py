"""The base class of tasks. A task says how one kind of head is fitted from the sites' sums."""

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
from fedssl.heads.ridge import regression_sums
from fedssl.heads.settings import Outputs, Settings
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.tallies import group_sizes
from fedssl.models import Encoder
from fedssl.models.classifier import THRESHOLD_OFFSET, Classifier
from fedssl.options.declaring import Configurable
from fedssl.storage.scores import Scores

# The arguments that every task allows: a head, and the Gaussian of the test for unfamiliar images.
_COMMON_ARGUMENTS = {
    "weight": "CD",
    "bias": "C",
    THRESHOLD_OFFSET: "C",
    "shift": "C",
    "step": "",
    "centre": "D",
    "directions": "DR",
    "variances": "R",
    "other_variance": "",
    "mass": "",
}


class Task(Configurable):
    """Fits and scores one kind of head, from sums over the features at each site.

    A subclass overrides `fit` and `scores`, which run at the server, and `tally`, which runs at the
    sites. Its methods that are marked with `query` also run at the sites, on one chunk of
    `Examples` at a time. The server gets only their sum over all chunks and sites.

    Choose a task with `--task my_module.MyTask`. Its typed arguments become flags such as
    `--task.scale`. In shapes, N counts images, D features and C outputs.

    Attributes:
        outputs: What is predicted. `bind` sets it.
        settings: The user's choices for the head. `bind` sets them.
        arguments: The tensors that its queries may be sent, beside those of its base classes. Each
            has a shape with a letter for each axis, as in `{"means": "CD"}`. Letters other than C
            and D allow any length.
        ungated_arguments: More such tensors, with which a server could choose who is in a sum. A
            site that has a gate (see `fedssl.heads.gate`) refuses them.
        reads: `pooled` for one row of features for each image, or `patches` for the tokens of its
            patches.
        data_options: The options of `ImageData` that it needs, which apply where the user has set
            none.
        may_fit_val: Whether validation labels may be fitted when they are too few to validate on.
        headline: The name of the overall score by which `sites.csv` compares heads. By default it
            takes the share of images that are right.
        column_for_sites: The column of `Scores` that `sites.csv` gives for each output; by default
            the one with the same name as the headline.
        groups_for_own_head: A site with labels for this many groups, such as patients, fits its
            personalised head on those labels alone. It applies only with a headline.
        tallies_of_numbers: The keys of tallies that sum values or errors for each output. A gate
            adds noise to those of held-out images, because the difference between two runs' sums
            could otherwise be one patient's value.

    Example:
        >>> import fedssl
        >>> class NearestMean(fedssl.Task):
        ...     @fedssl.query()
        ...     def class_sums(self, examples, args):
        ...         weighted = examples.targets * examples.weights[:, None]
        ...         return {"sums": weighted.T @ examples.features, "masses": weighted.sum(0)}
        ...
        ...     def fit(self, ask):
        ...         sums = ask("class_sums", {})
        ...         means = sums["sums"] / sums["masses"].clamp(min=1)[:, None]
        ...         return fedssl.Fitted(fedssl.Head(means, -means.square().sum(1) / 2))
        ...
        ...     def tally(self, outputs, truths, args):
        ...         return {"right": (outputs.argmax(1) == truths.argmax(1)).double().sum()}
        ...
        ...     def scores(self, sums, fitted):
        ...         accuracy = float(sums["right"] / sums["images"])
        ...         return fedssl.Scores(self.outputs.names, {}, {"accuracy": accuracy})
        >>> classifier = fedssl.callbacks.FederatedClassifier(task=NearestMean())
    """

    flag_prefix = "task."

    arguments: ClassVar[Mapping[str, str]] = {}
    ungated_arguments: ClassVar[Mapping[str, str]] = {}
    reads: ClassVar[Literal["pooled", "patches"]] = "pooled"
    data_options: ClassVar[Mapping[str, object]] = {}
    may_fit_val: ClassVar[bool] = True
    headline: str | None = None
    column_for_sites: ClassVar[str | None] = None
    groups_for_own_head: ClassVar[int | None] = None
    tallies_of_numbers: ClassVar[tuple[str, ...]] = ()

    outputs: Outputs
    settings: Settings

    def bind(self, outputs: Outputs, settings: Settings) -> "Task":
        """Returns a copy that is ready to fit these outputs with these settings.

        Raises:
            UsageError: If the task cannot predict these outputs.
        """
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
        """Raises a `UsageError`, before training, if it cannot predict `self.outputs`."""

    def allowed_arguments(self) -> dict[str, str]:
        """Returns the shape of each tensor that a site accepts, over this class and its bases."""
        allowed = dict(_COMMON_ARGUMENTS)
        for cls in reversed(type(self).__mro__):
            allowed |= vars(cls).get("arguments", {})
            if not self.settings.is_gated:
                allowed |= vars(cls).get("ungated_arguments", {})
        return allowed

    # At the server.

    def fit(self, ask: Ask) -> Fitted | None:
        """Returns the fitted head, or None if the labels are too few to give one.

        Args:
            ask: `ask(name, args)` runs the query of that name at every site, and returns the sum of
                the answers. `ask("sizes", {})` gives the numbers of images and groups in each
                split, as in `train/groups`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override fit")

    def scores(self, sums: Sums, fitted: Fitted) -> Scores:
        """Returns the scores of one split. Each of their `overall` figures becomes a metric.

        Args:
            sums: The sum of the sites' `tally`, with the number of `images` added.
            fitted: The head that was scored.
        """
        raise NotImplementedError(f"{type(self).__name__} must override scores")

    def module(self, encoder: Encoder, fitted: Fitted) -> Classifier:
        """Returns the encoder and head as the model that `predict` and `export` load."""
        tensors = fitted.extras | fitted.decision_tensors
        return Classifier(encoder, tensors, self.outputs.names, self.outputs.numbers)

    # At a site.

    def examples(self, images: Examples) -> Examples:
        """Returns what the queries receive for a chunk of images; by default that chunk itself."""
        return images

    def tally(self, outputs: Tensor, truths: Tensor, args: Sums) -> Sums:
        """Returns counts that can be added up over sites, and from which `scores` are computed.

        Args:
            outputs: The head's N x C outputs for some labelled images.
            truths: Their N x C labels. Classes are one-hot, and a cell that nobody assessed is NaN.
            args: They include the head's `Fitted.decision_tensors`.
        """
        raise NotImplementedError(f"{type(self).__name__} must override tally")

    def regression_examples(self, examples: Examples, args: Sums) -> Examples:
        """Returns the rows, targets and weights that `moments` sums; by default unchanged."""
        return examples

    def tally_examples(self, outputs: Tensor, examples: Examples, args: Sums) -> Sums:
        """Returns the `tally` of the examples that have a label, with the sizes of their groups."""
        truths = examples.truths
        is_label = ~truths.isnan() if self.outputs.targets else truths > 0
        has_label = is_label.any(dim=1)
        sizes = group_sizes(examples.groups[has_label])
        return self.tally(outputs[has_label], truths[has_label], args) | sizes

    @query()
    def moments(self, examples: Examples, args: Sums) -> Sums:
        """Returns the `regression_sums` of the labelled images, from which a `Ridge` is fitted."""
        return regression_sums(self.regression_examples(examples, args))

    @query("val", "test")
    def held_out_tallies(self, examples: Examples, args: Sums) -> Sums:
        """Returns the tally of the given head on validation or test images."""
        outputs = F.linear(examples.features, args["weight"], args["bias"])
        return self.tally_examples(outputs, examples, args)

    @query()
    def distances(self, examples: Examples, args: Sums) -> Sums:
        """Returns, as `bins`, a histogram of the labelled images' log Mahalanobis distances.

        The distances are squared. The test for out-of-distribution images takes its threshold from
        them.
        """
        return left_out_distances(self.regression_examples(examples, args), args)

    @query("unlabelled")
    def unlabelled_distances(self, examples: Examples, args: Sums) -> Sums:
        """Returns the same histogram as `distances` for the unlabelled images."""
        return left_out_distances(examples, args)
