"""What a head predicts, and what the user chose for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedssl.data.facts import DataFacts
from fedssl.data.images import Target

STEPS = 30


@dataclass(frozen=True)
class Outputs:
    """Either classes, or findings and numbers.

    Attributes:
        are_grades: Whether the classes are the whole numbers of a column that the user chose.
        has_masks: Whether the classes are those of pixels.
        is_in_parts: Whether the images are slices or tiles, whose labels are those of whole files.
        has_good_class: Whether the classes are good images and defects.
    """

    classes: Sequence[str] = ()
    targets: Sequence[Target] = ()
    are_grades: bool = False
    has_masks: bool = False
    is_in_parts: bool = False
    has_good_class: bool = False

    @classmethod
    def of(cls, data: DataFacts) -> "Outputs":
        are_grades = data.has_chosen_column and all(name.isdecimal() for name in data.classes)
        kinds = data.has_masks, data.is_in_parts, data.has_good_class
        return cls(data.classes, data.targets, are_grades, *kinds)

    @property
    def names(self) -> list[str]:
        return [target.name for target in self.targets] or list(self.classes)

    @property
    def numbers(self) -> list[bool]:
        """Whether each target is a number. For classes it is empty."""
        return [target.is_number for target in self.targets]


@dataclass(frozen=True)
class Settings:
    """The options of `FederatedClassifier`, which says what each means.

    Attributes:
        positive: The place of the class whose sensitivity is fixed; by default the rarer.
        is_gated: Whether the sites' answers pass their gates.
        min_classes: How many classes need a label for there to be a head.
        blocks: Those whose features the encoder joins, if it does.
        has_sites: Whether the images are of several real sites, which may differ in style.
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
