"""A `Dataset` that is too large to hold is read as its examples are needed."""

import gc
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, fitted, identical, state
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import fedssl
from fedssl.data import Batches, loading


class Made(Dataset):
    """Makes each example when it is asked for, and counts how often that is."""

    def __init__(self, count, shape, dtype=np.uint8):
        self.count, self.shape, self.dtype, self.reads, self.offset = (
            count,
            shape,
            dtype,
            Counter(),
            0,
        )

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        self.reads[row] += 1
        rng = np.random.default_rng(row + self.offset)
        return rng.integers(256, size=self.shape, dtype=np.uint8).astype(self.dtype), row % 2


class Streamed(IterableDataset):
    def __init__(self, *arguments):
        self.made = Made(*arguments)

    def __iter__(self):
        return (self.made[row] for row in range(len(self.made)))


@pytest.fixture
def nothing_fits(monkeypatch):
    monkeypatch.setattr(loading, "_RESIDENT_BYTES", 0)


def bytes_of_loading(dataset):
    """Returns the bytes that the loaded data holds, and the most that loading held at once."""
    gc.collect()
    tracemalloc.start()
    try:
        data = fedssl.ImageData(dataset, group="none")
        assert len(data.train)
        return np.array(tracemalloc.get_traced_memory())
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "shape", "dtype"), [(Made, (64, 64, 3), np.uint8), (Streamed, (12, 1000), np.float32)]
)
def test_memory_grows_only_by_each_examples_name_and_label(
    nothing_fits, monkeypatch, kind, shape, dtype
):
    monkeypatch.setattr(loading, "_BLOCK_IMAGES", 16)
    bytes_of_loading(kind(20, shape, dtype))  # whatever is imported on first use
    short, long = (bytes_of_loading(kind(count, shape, dtype)) for count in (100, 400))
    held, peak = (long - short) / 300
    assert held < 1000  # an example has 12,288 or 48,000 bytes
    assert peak < 2500
    assert not [path for path in Path().rglob("*") if path.is_file()]


def test_a_step_reads_each_of_its_examples_once_and_no_others(nothing_fits):
    data = fedssl.ImageData(dataset := Made(200, (16, 16, 3)))
    assert np.median(list(dataset.reads.values())) <= 3  # for its label, checksum and copies
    dataset.reads.clear()
    rows = np.array([5, 80, 17])
    list(Batches(data.train.pixels, [rows], fedssl.Views(count=4), np.random.default_rng(0)))
    assert dataset.reads == {int(data.train.names[row].split()[-1]): 1 for row in rows}


@pytest.mark.parametrize("cache", ["auto", True])
@pytest.mark.parametrize("is_signal", [False, True])
def test_training_on_demand_equals_training_from_memory(monkeypatch, is_signal, cache):
    def run(**options):
        dataset = Made(40, (2, 30), np.float32) if is_signal else Made(40, (16, 16, 3))
        data, own = fedssl.ImageData(dataset, **options), {}
        if is_signal:
            own = {"encoder": lambda: nn.Conv1d(2, 2, 27)}
        dataset.reads.clear()
        views = (lambda x: x + torch.randn_like(x)) if is_signal else None
        method = fitted(data, fedssl.SimCLR(**SMALL | own), rounds=1, views=views).method
        return state(method), data.fingerprint(), dataset.reads.total()

    weights, fingerprint, reads = run()
    assert reads == 0
    monkeypatch.setattr(loading, "_RESIDENT_BYTES", 0)
    lazy_weights, lazy_fingerprint, reads = run(cache=cache)
    assert identical(lazy_weights, weights)
    assert lazy_fingerprint == fingerprint
    # Two of four clients read their 7 or 8 examples, and a transform is first tried on 8.
    assert reads == (0 if cache is True else pytest.approx(14.5 + 8 * is_signal, abs=0.5))


def test_an_example_that_changes_during_the_run_stops_it(nothing_fits):
    data = fedssl.ImageData(dataset := Made(20, (16, 16, 3)))
    dataset.offset = 1
    with pytest.raises(fedssl.UsageError, match="has changed since the run began"):
        data.train.pixels[:2]
