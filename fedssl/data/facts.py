"""What a server may know of the images, wherever they are."""

from dataclasses import dataclass, field

from fedssl.data.images import DataSpec, Target
from fedssl.data.levels import Levels


@dataclass(eq=False, repr=False)
class DataFacts:
    """`ImageData` has the images too.

    Attributes:
        images: How many there are for training.
        notes: What the user should know about how they were read.
        has_own_range: Whether `range` tells of their values, and not only of their type.
        targets: The findings and numbers that are predicted, if no classes are.
        has_chosen_column: Whether the user named what is predicted.
        readings: A line for each target that says how its column was read.
        has_masks: Whether the classes are those of masks' pixels, and not of whole images.
        has_good_class: Whether the classes are good images and defects.
        is_in_parts: Whether all images are slices of volumes or tiles, which share a file's label.
    """

    classes: list[str]
    site_names: list[str]
    images: int
    image_size: int
    levels: Levels
    label_fraction: float
    notes: list[str] = field(default_factory=list)
    has_own_range: bool = False
    targets: list[Target] = field(default_factory=list)
    has_chosen_column: bool = False
    readings: list[str] = field(default_factory=list)
    has_masks: bool = False
    has_good_class: bool = False
    is_in_parts: bool = False

    @property
    def outputs(self) -> tuple[list[str], list[bool]]:
        """The names of a classifier's logits, and for targets whether each is a number."""
        names = [target.name for target in self.targets] or self.classes
        return names, [target.is_number for target in self.targets]

    @property
    def range(self) -> tuple[float, float] | None:
        """The raw values of black and white, as given or as found."""
        return self.levels.range

    def spec(self, clients: int = 1) -> DataSpec:
        classes, labelled = len(self.classes), self.label_fraction > 0
        bands = self.levels.count, self.levels.reading
        return DataSpec(self.image_size, classes, clients, self.images, labelled, *bands)
