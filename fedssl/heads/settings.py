"""Describes what a head predicts, and the user's choices for fitting it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedssl.data.facts import DataFacts
from fedssl.data.images import Target

# The default number of gradient steps for a logistic head.
STEPS = 30


@dataclass(frozen=True)
class Outputs:
    """What a head predicts: one class for each image, or several binary labels and numbers.

    Attributes:
        classes: The names of the classes, if it predicts classes.
        targets: Otherwise, the columns of labels to predict. Each is a *finding* (a yes-or-no
            label) or a *number* (a regression target).
        are_grades: Whether the classes are integers from a column that the user chose, such as
            severity grades. A mean absolute error is then reported too.
        has_masks: Whether each pixel has a class, as in segmentation.
        is_in_parts: Whether the images are slices or tiles of larger files, and carry their file's
            label.
        has_good_class: Whether the two classes are normal and defective, as in anomaly detection.
    """

    classes: Sequence[str] = ()
    targets: Sequence[Target] = ()
    are_grades: bool = False
    has_masks: bool = False
    is_in_parts: bool = False
    has_good_class: bool = False

    @classmethod
    def of(cls, data: DataFacts) -> "Outputs":
        """Returns what this data's labels call for."""
        return cls(
            data.classes,
            data.targets,
            are_grades=data.has_chosen_column and all(name.isdecimal() for name in data.classes),
            has_masks=data.has_masks,
            is_in_parts=data.is_in_parts,
            has_good_class=data.has_good_class,
        )

    @property
    def names(self) -> list[str]:
        """The name of each of the C outputs."""
        return [target.name for target in self.targets] or list(self.classes)

    @property
    def numbers(self) -> list[bool]:
        """Whether each target is a number rather than a finding. For classes it is empty."""
        return [target.is_number for target in self.targets]


@dataclass(frozen=True)
class Settings:
    """How a head is fitted. Most of these are the options of `FederatedClassifier`.

    Attributes:
        steps: The most gradient steps that a logistic head may take. With 0 none is tried.
        self_training: The number of steps of pseudo-labelling the unlabelled images.
        balanced: Whether every class weighs the same, however few labels it has.
        sensitivity: The recall that the decision threshold must reach, for the positive class or
            for each finding.
        positive: The index of the positive class; by default the rarer of the two.
        epsilon: The privacy budget, if the head is differentially private.
        delta: The delta of that guarantee.
        is_gated: Whether each site has a *gate*, a privacy filter that decides which images may be
            in its sums (see `fedssl.heads.gate`).
        min_classes: How many classes must have a label for a head to be fitted.
        spectral: Whether to try a linear projection of the features that is learned from augmented
            views of unlabelled images (see `fedssl.heads.spectral`).
        blocks: The numbers of the transformer blocks whose features the encoder concatenates, if it
            does.
        has_sites: Whether the images come from several real sites, which may differ in style.
    """

    steps: int = STEPS
    self_training: int = 0
    balanced: bool = True
    sensitivity: float | None = None
    positive: int | None = None
    epsilon: float | None = None
    delta: float = 1e-5
    is_gated: bool = False
    min_classes: int = 2
    spectral: bool = False
    blocks: Sequence[int] = ()
    has_sites: bool = False
