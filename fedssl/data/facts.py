"""What a server may know of the images, wherever they are."""

from dataclasses import dataclass, field

from fedssl.data.images import DataSpec
from fedssl.data.levels import Levels


@dataclass(eq=False, repr=False)
class DataFacts:
    """`ImageData` has the images too.

    Attributes:
        images: How many there are for training.
        notes: What the user should know about how they were read.
        has_own_range: Whether `range` tells of their values, and not only of their type.
    """

    classes: list[str]
    site_names: list[str]
    images: int
    image_size: int
    levels: Levels
    label_fraction: float
    notes: list[str] = field(default_factory=list)
    has_own_range: bool = False

    @property
    def range(self) -> tuple[float, float] | None:
        """The raw values of black and white, as given or as found."""
        return self.levels.range

    def spec(self, clients: int = 1) -> DataSpec:
        classes, labelled = len(self.classes), self.label_fraction > 0
        bands = self.levels.count, self.levels.reading
        return DataSpec(self.image_size, classes, clients, self.images, labelled, *bands)
