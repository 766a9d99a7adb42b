"""Images a batch at a time, in memory that does not grow with a folder's size."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from fedssl.data.decoding import Content, decode, decoding, in_reading_order
from fedssl.data.levels import Levels, RangeNeeded
from fedssl.data.loading import fitted
from fedssl.data.sources.listing import Item
from fedssl.errors import UsageError

_BATCH_BYTES, _MOST_IMAGES = 2**23, 512
# A table is opened anew for each block of its rows.
_BLOCK = 16_384


def batches_of(
    items: Iterable[Item],
    size: int,
    levels: Levels,
    skip: Callable[[Item, str], object],
    sample: Callable[[], Sequence[Item]],
) -> Iterator[tuple[list[Item], Tensor]]:
    """Items with their uint8 pixels. `skip` is told of each that cannot be read, and why.

    What the levels leave open is found as in training, from the `sample`.
    """

    def attempt(item: Item, content: Content) -> np.ndarray | str:
        try:
            return decode(item, content, size, levels)
        except UsageError as error:
            return str(error).partition(": replace or remove")[0]

    count = int(np.clip(_BATCH_BYTES // (levels.count * size**2), 1, _MOST_IMAGES))
    contents = _contents(iter(items))
    with decoding(), ThreadPoolExecutor(torch.get_num_threads()) as pool:
        while batch := list(itertools.islice(contents, count)):
            read, images = [], []
            results = None
            while results is None:
                try:
                    results = list(pool.map(attempt, *zip(*batch, strict=True)))
                except RangeNeeded as need:
                    levels = fitted(levels, sample(), *need.args)
            for (item, _), result in zip(batch, results, strict=True):
                if isinstance(result, str):
                    skip(item, result)
                else:
                    read.append(item)
                    images.append(result)
            if read:
                yield read, torch.from_numpy(np.stack(images))


def _contents(items: Iterator[Item]) -> Iterator[tuple[Item, Content]]:
    while block := list(itertools.islice(items, _BLOCK)):
        for row, content in in_reading_order(block, range(len(block))):
            yield block[row], content
