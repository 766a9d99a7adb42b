"""Decodes images a batch at a time, in memory that does not grow with their number."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fedssl.data.decoding import Content, decode, decoding, in_reading_order
from fedssl.data.levels import Levels, RangeNeeded
from fedssl.data.loading import fit_levels
from fedssl.data.sources.listing import Item
from fedssl.errors import UsageError
from fedssl.options.sizes import Size

_BATCH_BYTES, _MOST_IMAGES = 2**23, 512
# A Parquet file is opened anew for each block of this many rows.
_BLOCK_ROWS = 16_384


def batches_of(
    items: Iterable[Item],
    size: Size,
    levels: Levels,
    skip: Callable[[Item, str], object],
    sample: Callable[[], Sequence[Item]],
) -> Iterator[tuple[list[Item], Tensor]]:
    """Yields each batch of decoded items, with their pixels as one N x C x H x W tensor.

    The pixels are uint8, unless `levels` asks for arrays, which are float32 in their own shape.

    Args:
        items: Where each image is stored, such as a file's path or a row of a Parquet file.
        size: The size to which the images are resized.
        levels: Which channels to read, and which raw values become black and white.
        skip: Called with each item that cannot be decoded, and the reason.
        sample: Returns a sample of the items. It is called only if an image cannot be decoded until
            the data set's range of raw values, or the role of a fourth channel, is known.
    """

    def pixels_or_reason(item: Item, content: Content) -> np.ndarray | str:
        try:
            return decode(item, content, size, levels)
        except UsageError as error:
            return str(error).partition(": replace or remove")[0]

    image_bytes = math.prod(levels.decoded_shape(size)) * levels.dtype.itemsize
    batch_size = int(np.clip(_BATCH_BYTES // image_bytes, 1, _MOST_IMAGES))
    contents = _with_contents(iter(items))
    with decoding(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while batch := list(itertools.islice(contents, batch_size)):
            results = None
            while results is None:
                try:
                    results = list(pool.map(pixels_or_reason, *zip(*batch, strict=True)))
                except RangeNeeded as need:
                    levels = fit_levels(levels, sample(), *need.args)
            decoded_items, images = [], []
            for (item, _), result in zip(batch, results, strict=True):
                if isinstance(result, str):
                    skip(item, result)
                else:
                    decoded_items.append(item)
                    images.append(result)
            if decoded_items:
                yield decoded_items, torch.from_numpy(np.stack(images))


def _with_contents(items: Iterator[Item]) -> Iterator[tuple[Item, Content]]:
    """Yields each item with what `decode` reads for it: a path, encoded bytes or an image.

    Within each block of items, they come in the order that is cheapest to read.
    """
    while block := list(itertools.islice(items, _BLOCK_ROWS)):
        for row, content in in_reading_order(block, range(len(block))):
            yield block[row], content
