"""The public sets that go by name, fetched and checked through torchvision."""

import os
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock
from torchvision import datasets

from fedssl.data.sources.listing import Listing, Source
from fedssl.data.sources.tiny_imagenet import fetch_tiny_imagenet
from fedssl.errors import UsageError


def _cifar(dataset: type[datasets.CIFAR10], root: Path, download: bool) -> Source:
    splits = {"train": dataset(root, download=download), "test": dataset(root, train=False)}
    listings = {
        split: Listing.of(part.data, np.array(part.targets)) for split, part in splits.items()
    }
    return Source(listings, list(splits["train"].classes))


def _stl10(root: Path, download: bool) -> Source:
    """The unlabelled split joins the training set. torchvision labels it -1, as we do."""
    train = datasets.STL10(root, "train+unlabeled", download=download)
    listings = {
        split: Listing.of(part.data.transpose(0, 2, 3, 1), part.labels.astype(np.int64))
        for split, part in {"train": train, "test": datasets.STL10(root, "test")}.items()
    }
    return Source(listings, list(train.classes), image_size=96)


NAMED: dict[str, Callable[[Path, bool], Source]] = {
    "cifar10": partial(_cifar, datasets.CIFAR10),
    "cifar100": partial(_cifar, datasets.CIFAR100),
    "tiny_imagenet": fetch_tiny_imagenet,
    "stl10": _stl10,
}


def read_named(name: str, root: Path, download: bool) -> Source:
    try:
        # Ranks and a sweep's jobs wait here for the first, and then find the files in place.
        with _download_lock(root, name) if download else nullcontext(), _socket_timeout(30):
            return NAMED[name](root, download)
    except (OSError, RuntimeError, HTTPException) as error:
        if download:
            raise UsageError(
                f"could not download {name} to {root} ({error}): check the connection, "
                "or point --data.root or --data.source at a copy"
            ) from error
        raise UsageError(
            f"{name} is missing or damaged in {root}: add --data.download true, "
            "or point --data.root at a copy"
        ) from error


def _download_lock(root: Path, name: str) -> AbstractContextManager:
    """Nobody downloads into a read-only root, such as a cluster's shared copy."""
    root.mkdir(parents=True, exist_ok=True)
    return FileLock(root / f"{name}.lock") if os.access(root, os.W_OK) else nullcontext()


@contextmanager
def _socket_timeout(seconds: float) -> Iterator[None]:
    """torchvision sets no timeout, so a firewall that drops packets would hang it."""
    previous = socket.getdefaulttimeout()
    socket.setdefaulttimeout(seconds)
    try:
        yield
    finally:
        socket.setdefaulttimeout(previous)
