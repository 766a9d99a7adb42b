"""A data set that is too large to hold, whose examples are decoded each time they are needed."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedssl.data.decoding import decode, decoding, in_reading_order
from fedssl.data.levels import Levels
from fedssl.data.sources.listing import Item
from fedssl.errors import UsageError
from fedssl.options.sizes import Size


@dataclass(frozen=True)
class DecodedOnDemand:
    """Looks like an array of decoded examples to `MappedPixels`, but holds none of them.

    Attributes:
        items: The examples.
        checksums: The CRC-32 that each decoded example had when the run began.
    """

    items: Sequence[Item]
    checksums: np.ndarray
    size: Size
    levels: Levels

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.items), *self.levels.decoded_shape(self.size)

    @property
    def dtype(self) -> np.dtype:
        return self.levels.dtype

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Returns those examples. One that a batch repeats for its views is read only once."""
        distinct, places = np.unique(rows, return_inverse=True)
        decoded = np.empty((len(distinct), *self.shape[1:]), self.dtype)
        with decoding():
            for row, content in in_reading_order(self.items, distinct.tolist()):
                example = decode(self.items[row], content, self.size, self.levels)
                if zlib.crc32(example.data) != self.checksums[row]:
                    raise UsageError(
                        f"{self.items[row]} of the data set has changed since the run began: "
                        "remove any random step from its transform, and leave its files alone"
                    )
                decoded[distinct.searchsorted(row)] = example
        return decoded[places.reshape(rows.shape)]
