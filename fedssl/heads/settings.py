"""Describes what a head predicts, and the user's choices for fitting it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedssl.data.facts import DataFacts
from fedssl.data.images import Target

# The default number of gradient steps for a logistic head.
STEPS = 30


@dataclass(frozen=True)
class Outputs:
    """What a head predicts: either one class for each image, or several findings and numbers.

    Attributes:
        classes: The names of the classes, if it predicts classes.
        targets: Otherwise the columns of a table. Each is a yes-or-no finding or a number.
        are_grades: Whether the classes are the whole numbers of a column that the user chose, so
            that a mean error makes sense too.
        has_masks: Whether the classes are those of pixels.
        is_in_parts: Whether the images are slices or tiles, whose labels are those of whole files.
        has_good_class: Whether the two classes are good images and defects.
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
        sensitivity: The share of the positive class, or of each finding, that must be found.
        positive: The index of that class; by default the rarer of the two.
        epsilon: The privacy budget, if the head is differentially private.
        delta: The delta of that guarantee.
        is_gated: Whether each site's answers pass its gate (see `fedssl.heads.gate`).
        min_classes: How many classes must have a label for a head to be fitted.
        spectral: Whether to try a map of the features that is learned from unlabelled images.
        blocks: The numbers of the blocks whose features the encoder concatenates, if it does.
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
