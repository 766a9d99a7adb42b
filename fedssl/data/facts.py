"""The facts about a run's data that even a server without any images may know."""

from dataclasses import dataclass, field
from typing import Any

from fedssl.data.images import DataSpec, Normalisation, Target
from fedssl.data.levels import Levels
from fedssl.options.sizes import Size


@dataclass(eq=False, repr=False)
class DataFacts:
    """Describes the data without holding it. Its subclass `ImageData` has the images too.

    Attributes:
        classes: The names of the classes, in the order of their numbers.
        site_names: The names of the sites, if the data has sites.
        images: The number of training images.
        image_size: The side of the pictures, or their height and width, as in `DataSpec`.
        levels: How files become pixels.
        label_fraction: The share of the labels that training may see.
        notes: What the user should know about how the data was read.
        has_own_range: Whether `range` was measured on the images' values, and so tells of them.
        targets: The findings and numbers that are predicted, if no classes are.
        has_chosen_column: Whether the user named the column that is predicted.
        readings: A line for each target that says how its column was read.
        has_masks: Whether the classes are those of masks' pixels, and not of whole images.
        has_good_class: Whether the two classes are good images and defects.
        is_in_parts: Whether all images are slices of volumes or tiles, which share a file's label.
    """

    classes: list[str]
    site_names: list[str]
    images: int
    image_size: Size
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
        """The names of a classifier's logits, and for each target whether it is a number."""
        names = [target.name for target in self.targets] or self.classes
        return names, [target.is_number for target in self.targets]

    @property
    def range(self) -> tuple[float, float] | None:
        """The raw values of black and white, as they were given or measured."""
        return self.levels.range

    @property
    def has_pictures(self) -> bool:
        """Whether the examples are pictures, and not arrays of floats such as signals."""
        return self.levels.shape is None

    @property
    def size_options(self) -> dict[str, Any]:
        """The `shape` or `image_size` argument of `ImageData` that gives examples of this size."""
        if self.levels.shape:
            return {"shape": list(self.levels.shape)}
        size = self.image_size
        return {"image_size": size if isinstance(size, int) else list(size)}

    def spec(self, clients: int = 1, normalisation: Normalisation | None = None) -> DataSpec:
        """Returns what a method needs to build its networks."""
        return DataSpec(
            image_size=self.image_size,
            classes=len(self.classes),
            clients=clients,
            images=self.images,
            labelled=self.label_fraction > 0,
            channels=self.levels.count,
            reading=self.levels.reading,
            normalisation=normalisation,
        )
