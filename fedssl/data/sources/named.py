"""The built-in public data sets, such as `cifar10`, fetched and checked through torchvision."""

import os
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from http.client import HTTPException
from pathlib import Path

import numpy as np
from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import download_url, extract_archive

from fedssl.data.sources.listing import Listing, Source
from fedssl.data.sources.walking import walk
from fedssl.errors import UsageError

_TINY = "tiny-imagenet-200"
_TINY_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
TINY_ANNOTATIONS = "val/val_annotations.txt"


def _cifar(dataset: type[datasets.CIFAR10], root: Path, download: bool) -> Source:
    splits = {"train": dataset(root, download=download), "test": dataset(root, train=False)}
    listings = {
        split: Listing.of(part.data, np.array(part.targets)) for split, part in splits.items()
    }
    return Source(listings, list(splits["train"].classes))


def _stl10(root: Path, download: bool) -> Source:
    """Reads STL-10, whose unlabelled split joins the training set with the label -1."""
    train = datasets.STL10(root, "train+unlabeled", download=download)
    listings = {
        split: Listing.of(part.data.transpose(0, 2, 3, 1), part.labels.astype(np.int64))
        for split, part in {"train": train, "test": datasets.STL10(root, "test")}.items()
    }
    return Source(listings, list(train.classes), image_size=96)


def _tiny_imagenet(root: Path, download: bool) -> Source:
    if download and not (root / _TINY).exists():
        download_url(f"https://cs231n.stanford.edu/{_TINY}.zip", root, md5=_TINY_MD5)
        # Unpacked aside, so that an interruption leaves no folder that looks whole.
        with tempfile.TemporaryDirectory(dir=root) as aside:
            extract_archive(root / f"{_TINY}.zip", aside)
            Path(aside, _TINY).rename(root / _TINY)
    return read_tiny_imagenet(root / _TINY)


def read_tiny_imagenet(folder: Path) -> Source:
    """Reads Tiny ImageNet. Its `val` folder is the test split, as its `test` has no labels."""
    text = (table := folder / TINY_ANNOTATIONS).read_text("utf-8-sig", "replace")
    rows = (line.replace(",", " ").replace(";", " ").split() for line in text.splitlines())
    wnid_by_name = {cells[0].lower(): cells[1] for cells in rows if len(cells) > 1}
    train = {folder.joinpath("train", *n): n[0] for n in walk(folder / "train").images if n[1:]}
    label_of = {wnid: label for label, wnid in enumerate(sorted(set(train.values())))}
    # By name, because many users have already sorted these images into class folders.
    val_files = [folder.joinpath("val", *names) for names in walk(folder / "val").images]
    test = {path: wnid_by_name.get(path.name.lower(), "") for path in val_files}
    if stray := next((path for path, wnid in test.items() if wnid not in label_of), None):
        raise UsageError(f"{table} gives no training class for {stray.name}: restore it")
    splits = {
        split: Listing(list(map(str, files)), np.array([label_of[wnid] for wnid in files.values()]))
        for split, files in {"train": train, "test": test}.items()
    }
    return Source(splits, list(label_of))


NAMED: dict[str, Callable[[Path, bool], Source]] = {
    "cifar10": partial(_cifar, datasets.CIFAR10),
    "cifar100": partial(_cifar, datasets.CIFAR100),
    "tiny_imagenet": _tiny_imagenet,
    "stl10": _stl10,
}


def read_named(name: str, root: Path, download: bool) -> Source:
    """Returns the named set under `root`. With `download`, a missing one is fetched first."""
    try:
        with ExitStack() as stack:
            if download:
                root.mkdir(parents=True, exist_ok=True)
            # Ranks and a sweep's jobs wait here for the first, and then find the files in place.
            # Nobody downloads into a read-only root, such as a cluster's shared copy.
            if download and os.access(root, os.W_OK):
                stack.enter_context(FileLock(root / f"{name}.lock"))
            # torchvision sets no timeout, so a firewall that drops packets would hang it.
            stack.callback(socket.setdefaulttimeout, socket.getdefaulttimeout())
            socket.setdefaulttimeout(30)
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
