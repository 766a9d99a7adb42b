"""`ImageData`, which turns a source into decoded training, validation and test images.

It lists the source, reads its labels and groups, holds out the splits that it lacks, and decodes
each. A group, such as the images of one patient, always stays in one split.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from fedssl.data import arrays
from fedssl.data.facts import DataFacts
from fedssl.data.holding_out import Splitter
from fedssl.data.images import MAX_CLIENTS, UNLABELLED, ImageSet
from fedssl.data.levels import Channels, Fit, Levels, RangeLike
from fedssl.data.loading import Caching, Loader, notes_on_proportions, typical_size
from fedssl.data.masks import MaskSet, load_masks
from fedssl.data.pixels import Pixels, checksums
from fedssl.data.sources import Listing, Source, open_source
from fedssl.data.sources.grouping import with_groups
from fedssl.data.sources.label_tables import with_tables
from fedssl.data.sources.listing import NO_GROUPS, Hints, Item, name_of, whole_of, with_classes
from fedssl.data.sources.pairing import are_masks_meant, with_good_class, with_masks
from fedssl.data.sources.targets import columns_in, with_targets
from fedssl.data.split_plan import Decoded, SplitPlan
from fedssl.data.tiling import with_tiles
from fedssl.errors import UsageError
from fedssl.options.declaring import Configurable
from fedssl.options.limits import BelowOne, PositiveShare, Range, Seed, Share
from fedssl.options.marks import (
    AUTOMATIC,
    CHANGEABLE,
    DEFINING,
    FOR_SITES,
    FOR_SUGGEST,
    INCIDENTAL,
    NAMES_FILE,
    NEVER_SENT,
    PER_RUN,
    THINS_TRAINING,
    ForSites,
    Needs,
)
from fedssl.options.sizes import Size, SizeLike, parse_size
from fedssl.runtime.intervals import FEWEST_TO_VALIDATE
from fedssl.runtime.seeding import stream
from fedssl.runtime.text import listed
from fedssl.storage.migrations.splits import reading_rules_of

if TYPE_CHECKING:
    SourceLike = str | Path | Dataset | Mapping[str, Any] | Source | Tensor | np.ndarray | tuple
    ImageSizeLike = SizeLike | tuple[int, ...]
else:  # the flags take their types from these
    SourceLike, ImageSizeLike = str, SizeLike
LabelsBy = Literal["image", "client"]
KeepBy = Literal["sas", "random"]


class ImageData(Configurable, DataFacts):
    """Reads training, validation and test examples: pictures, or arrays such as signals.

    The splits are the `ImageSet`s `train`, `val`, `test` and `public`. Each is shuffled so that any
    prefix of it keeps the class proportions. Pictures are decoded once, to C x H x W uint8. Other
    arrays keep their shape, as float32.

    Args:
        source: demo, cifar10, cifar100, tiny_imagenet, stl10, or the path of an image folder, a
            manifest, Parquet files or a NumPy file. From Python, also a torch Dataset, a tensor, a
            tuple of examples and labels, or a dictionary with one of those for each split.
        limit: The most images to keep in each split; with sites, of each site.
        image_size: The side in pixels that images are scaled to, or a height and a width such as
            128x256. By default their own shorter side, up to 64; for stl10, 96.
        val_fraction: Share of the training set held out for tuning, unless the source has a
            validation split of its own.
        seed: Fixes the held-out splits and which images the limit keeps.
        root: Where the named sets and the cache of decoded images are kept.
        download: Whether to download a named set if it is not there.
        label_fraction: Share of the labels that training may see. Above 0 adds the label losses.
        labels_by: Whether every client sees that share of its labels, or that share of the
            clients sees all of theirs.
        public_fraction: Share of the training set held out as public images, without labels.
        public_source: A source whose training images are the public ones instead.
        keep: Share of its images that each client trains on.
        keep_by: How it chooses them: by SAS, which needs a proxy, or at random.
        proxy: A run folder or encoder file, whose features SAS chooses by.
        sites: Whether the top folders, or a client column, are sites. --partition Natural sets it.
        classes: The classes, in order. Images of any other have no label; [] leaves none.
        skip_corrupt: Whether to leave out images that cannot be decoded, in place of stopping.
        cache: Whether to keep decoded files for later runs. auto does from 16 MiB. With true,
            a Dataset of over 256 MiB is decoded onto the disk in place of being read on demand.
        channels: How many bands to read: 1 is grey and 3 is colour. A list such as 4,3,2 chooses
            bands, counting from 1.
        range: LOW,HIGH: the raw values that become black and white. By default, files of over
            8 bits share one range that is found from the training images.
        fit: How an image gets its size: stretch keeps all of it, and crop only its centre.
        encoding: The text encoding of a manifest which is not in UTF-8, UTF-16 or Windows-1252.
        size_multiple: The automatic image size is rounded to a multiple of this. The command line
            sets it to the patch of a ViT.
        group: What must not straddle splits: a column's name, folder or none. By default it is
            found from columns, DICOM's PatientID, folders, file names and near-copies.
        split: A run whose images stay in the splits that they had there.
        alpha: Whether a TIFF's last band is transparency, where the file says so. By default it is
            if nearly all of it in the training images is clear or opaque.
        labels: Tables of files and their labels, which are laid over the source's own in order.
        targets: The columns to predict: one of classes, several of 0 and 1, or numbers. A name may
            end in its kind: :classes, :findings for several in a cell, :finding, :ticks where an
            empty cell means absent, or :number.
        test_fraction: Share of the labelled images held out as a test set, unless there is one.
        unlabelled: The most training images without a label; with sites, of each site.
        masks: Whether the images' masks are what is predicted. By default they are if there is
            nothing else to predict. --task masks sets it.
        ignore: The values in masks that mean "not labelled", such as 255 or '#e0e0c0'.
        good: The class of good images. All others then are one class, defect. --task defects
            sets it to good.
        tile: The side in pixels of the tiles into which larger images are cut. Slides always are,
            by default at 224 pixels of half a micron.
        shape: The shape of examples that are kept as floats, such as 12,1000. By default arrays
            are, unless they hold bytes, have three or four channels, or are square.

    Example:
        >>> ImageData("demo", limit=100).train.pixels.shape
        torch.Size([100, 3, 32, 32])
        >>> ImageData((torch.randn(100, 12, 1000), torch.arange(100) % 2)).train.pixels.shape
        torch.Size([72, 12, 1000])
    """

    flag_prefix = "data."

    def __init__(
        self,
        source: Annotated[SourceLike, CHANGEABLE, DEFINING, NAMES_FILE, NEVER_SENT] = "demo",
        limit: Annotated[int | None, Range(at_least=2), FOR_SITES] = None,
        image_size: Annotated[ImageSizeLike, AUTOMATIC, FOR_SITES] = None,
        val_fraction: ForSites[BelowOne[float]] = 0.1,
        seed: ForSites[Seed[int]] = 0,
        root: Annotated[str, CHANGEABLE, INCIDENTAL, FOR_SUGGEST, NEVER_SENT] = "~/.cache/fedssl",
        download: Annotated[bool, CHANGEABLE, INCIDENTAL, NEVER_SENT] = False,
        label_fraction: Annotated[Share[float], THINS_TRAINING, FOR_SITES] = 0.0,
        labels_by: Annotated[
            LabelsBy, Needs("data.label_fraction"), THINS_TRAINING, FOR_SITES
        ] = "image",
        public_fraction: Annotated[
            BelowOne[float], Needs("data.public_source", None), PER_RUN, FOR_SITES
        ] = 0.0,
        public_source: Annotated[str | None, CHANGEABLE, NAMES_FILE, PER_RUN, NEVER_SENT] = None,
        keep: Annotated[PositiveShare[float], THINS_TRAINING, FOR_SITES] = 1.0,
        keep_by: Annotated[
            KeepBy, Needs("data.keep", other_than=(1,)), THINS_TRAINING, FOR_SITES
        ] = "sas",
        proxy: Annotated[
            str | None,
            CHANGEABLE,
            Needs("data.keep_by", "sas"),
            NAMES_FILE,
            THINS_TRAINING,
            NEVER_SENT,
        ] = None,
        sites: ForSites[bool] = False,
        classes: Annotated[list[str] | None, PER_RUN, FOR_SITES] = None,
        skip_corrupt: ForSites[bool] = False,
        cache: Annotated[Caching, CHANGEABLE, INCIDENTAL, FOR_SUGGEST, FOR_SITES] = "auto",
        channels: ForSites[Channels] = 3,
        range: Annotated[RangeLike, AUTOMATIC, FOR_SITES] = None,
        fit: ForSites[Fit] = "stretch",
        encoding: Annotated[str | None, CHANGEABLE, FOR_SUGGEST, NEVER_SENT] = None,
        size_multiple: Annotated[
            int,
            Range(at_least=1, at_most=1024),
            CHANGEABLE,
            Needs("data.image_size", None),
            INCIDENTAL,
            FOR_SITES,
        ] = 1,
        group: Annotated[str | None, FOR_SUGGEST, FOR_SITES] = None,
        split: Annotated[str | None, CHANGEABLE, INCIDENTAL, NAMES_FILE, NEVER_SENT] = None,
        alpha: Annotated[bool | None, AUTOMATIC, INCIDENTAL, FOR_SITES] = None,
        labels: Annotated[list[str] | None, CHANGEABLE, NAMES_FILE, NEVER_SENT] = None,
        targets: Annotated[list[str] | None, FOR_SUGGEST, FOR_SITES] = None,
        test_fraction: ForSites[BelowOne[float]] = 0.2,
        unlabelled: Annotated[int | None, Range(at_least=0), FOR_SITES] = None,
        masks: Annotated[bool | None, AUTOMATIC, FOR_SITES] = None,
        ignore: Annotated[list[str] | None, FOR_SUGGEST, FOR_SITES] = None,
        good: Annotated[str | None, FOR_SUGGEST, FOR_SITES] = None,
        tile: Annotated[int | None, Range(at_least=16, at_most=16_384), FOR_SITES] = None,
        shape: Annotated[list[int] | None, AUTOMATIC, FOR_SITES] = None,
    ) -> None:
        if keep < 1 and keep_by == "sas" and not proxy:
            raise UsageError(
                "--data.keep needs an earlier run as --data.proxy, or --data.keep_by random"
            )
        self.label_fraction, self.labels_by = label_fraction, labels_by
        self.keep, self.keep_by, self.proxy = keep, keep_by, proxy
        self.has_good_class, self.has_chosen_column = bool(good), bool(targets)
        cache_root = Path(root).expanduser()
        self.cache_root = cache_root if cache else None
        levels = replace(Levels.parse(channels, range, fit, alpha), tile=tile)
        size = None if image_size is None else parse_size(image_size)
        tables = [Path(path).expanduser() for path in _as_list(labels)]
        title = source if isinstance(source, str | Path) else "the data set"

        # List the images, with what is predicted of each and its group.
        # Without classes, as with tables, it does not matter what the folders are called.
        hints = Hints(sites, encoding, group, has_targets=bool(targets or tables) or classes == [])
        hints.rules = reading_rules_of(split)
        if not isinstance(source, Source):
            source = open_source(source, cache_root, download, hints)
        as_given = with_tiles(source, tile)
        self.is_in_parts = _is_in_parts(as_given)
        self.has_masks = not good and are_masks_meant(as_given, hints) if masks is None else masks
        if self.has_masks:
            _check_for_masks(fit=fit == "crop", targets=targets, label_fraction=label_fraction)
        labelled = self._with_labels(as_given, tables, targets, classes, good, hints)
        if ignore and not self.has_masks:
            raise UsageError("--data.ignore is for masks: add --task masks, or drop it")
        if not labelled.splits["train"]:
            raise UsageError(f"{title} has no training images: add some to a split named train")
        self.classes, self.targets = labelled.classes, labelled.targets
        self.columns, self.readings = labelled.columns, labelled.readings
        self.notes = [*labelled.notes, *hints.rules.warnings(hints.waived)]

        # Hold out the splits that the source lacks.
        has_labels = bool(classes) or bool((labelled.splits["train"].labels != UNLABELLED).any())
        shares = {"test": test_fraction, "val": val_fraction}
        are_labels_from_tables = bool(tables) and not _count_labelled(as_given)
        if self.has_masks and len(labelled.masks) * val_fraction < FEWEST_TO_VALIDATE:
            shares["val"] = 0  # they would be fitted anyway
        elif (
            are_labels_from_tables
            and _count_labelled(labelled) * test_fraction < FEWEST_TO_VALIDATE
        ):
            shares = dict.fromkeys(shares, 0)  # they were paid for, and are too few to score by
        shares["public"] = 0 if public_source else public_fraction
        splitter = Splitter(shares, limit, seed, unlabelled)
        if sites:
            _check_sites(labelled, title)
        plan = SplitPlan(labelled, splitter, hints, split, has_labels)
        if labelled.sites and not sites:
            self.notes.append("The client column is used only by --partition Natural.")
        public = None
        if public_source is not None:
            public_hints = Hints(encoding=encoding, has_targets=True)
            other = open_source(public_source, cache_root, download, public_hints, "public_source")
            self.notes += other.notes
            public = replace(splitter, shares={}).split({"public": other.splits["train"]})["public"]
        if label_fraction and (len(self.classes) < 2 or not has_labels):
            raise UsageError(
                f"--data.label_fraction needs two classes or more, which {title} lacks: drop it"
            )

        # Decide the size, and decode.
        levels = self._levels_for(plan.splits["train"].items, levels, size, shape)
        size = levels.array_size or size
        if size is None:
            side = labelled.image_size or typical_size(plan.splits["train"].items, levels)
            size = max(int(side / size_multiple + 0.5), 1) * size_multiple
        if (self.has_masks or good) and (levels.shape or not isinstance(size, int)):
            raise UsageError(
                "masks and defects are found on square pictures, and their maps have each image's "
                "own size: give one side as --data.image_size"
            )
        loader = Loader(size, cache_root, cache, skip_corrupt, levels)
        decoded = _decode_all(plan.splits, loader, title)
        # The named sets have no entries, and keep the splits that published figures have.
        may_have_copies = labelled.entries and hints.group != NO_GROUPS and not levels.shape
        if may_have_copies and plan.check_copies(decoded):
            decoded = _decode_all(plan.splits, loader, title)
        self.split_keys, self.site_names = plan.keys, plan.site_names
        self.train, self.val, self.test = (
            _as_images(*decoded[name], sites) for name in ("train", "val", "test")
        )
        self.masks: MaskSet | None = None
        if self.has_masks:
            assert isinstance(size, int)
            self._add_masks(labelled, decoded, size, classes, _as_list(ignore))
        if public is None:
            self.public = _as_images(*decoded["public"])
        else:
            self.public = load_images(public, loader, public_source)
        self.public.labels.fill_(UNLABELLED)
        self.notes += [*plan.notes, *notes_on_proportions(plan.splits["train"].items, levels, size)]
        self._record_decoding(loader)
        if len(self.train) < 2:
            raise UsageError(
                f"{title} leaves under 2 training images: add more, or lower --data.val_fraction"
            )

    def visible_labels(self, members: Sequence[np.ndarray], seed: int, first: int = 0) -> Tensor:
        """Returns the training labels that these clients may see, with `UNLABELLED` elsewhere.

        The choice is blind to the labels' values.

        Args:
            members: Each client's rows of the training set.
            seed: The run's seed.
            first: The number of the first of these clients.
        """
        labels, visible = self.train.labels, torch.full_like(self.train.labels, UNLABELLED)
        if self.label_fraction == 0:
            return visible
        has_label = labels.numpy() != UNLABELLED

        def share_of(choices: np.ndarray, *client_index: int) -> np.ndarray:
            count = max(round(self.label_fraction * len(choices)), 1)
            return stream(seed, "labels", *client_index).permutation(choices)[:count]

        labelled = [rows[has_label[rows]] for rows in members]
        if self.labels_by == "client" and len(labelled) > 1:
            clients_with_labels = np.flatnonzero([len(rows) for rows in labelled])
            chosen = [labelled[index] for index in share_of(clients_with_labels)]
        else:
            chosen = [share_of(rows, index) for index, rows in enumerate(labelled, first)]
        rows = np.concatenate(chosen)
        visible[rows] = labels[rows]
        return visible

    def fingerprint(self) -> int:
        """Returns a checksum of all pixels, labels and sites, to detect a change in the data."""
        checksum = 0
        for split in (self.train, self.val, self.test, self.public):
            values = None if split.values is None else split.values.numpy()
            for part in (checksums(split.pixels), split.labels.numpy(), split.sites, values):
                checksum = checksum if part is None else zlib.crc32(part.tobytes(), checksum)
        return checksum

    def _with_labels(
        self,
        source: Source,
        tables: Sequence[Path],
        targets: Sequence[str] | None,
        classes: Sequence[str] | None,
        good: str | None,
        hints: Hints,
    ) -> Source:
        """Returns the source with its groups, and with its masks, defects, classes or targets."""
        if self.has_masks:
            columns = [hints.group_column] if hints.group_column else []
            source, _ = with_tables(source, tables, columns, hints)
            return with_groups(with_masks(source, hints), replace(hints, has_targets=True))
        if good:
            source = with_targets(source, tables, columns_in(targets), None, hints)
            return with_groups(with_good_class(source, good), hints)
        source = with_targets(source, tables, columns_in(targets), classes, hints)
        return with_classes(with_groups(source, hints), classes)

    def _record_decoding(self, loader: Loader) -> None:
        """Stores what decoding found, such as the range, also as options for a stored run."""
        self.images, self.image_size, self.levels = len(self.train), loader.size, loader.levels
        self.has_own_range = loader.has_own_range
        if self.range:
            self.made_with["range"] = [float(end) for end in self.range]
        if self.levels.shape:
            self.made_with["shape"] = list(self.levels.shape)
        self.made_with["alpha"] = self.levels.alpha
        self.notes += [*loader.notes, *self._notes_on_untrained_classes()]
        if skipped := [str(item) for item in loader.skipped]:
            self.notes.append(f"{len(skipped)} corrupt images are skipped: {listed(skipped, 10)}")

    def _levels_for(
        self, items: Sequence[Item], levels: Levels, size: Size | None, shape: Sequence[int] | None
    ) -> Levels:
        """Returns levels that keep arrays as floats, or `levels` if the examples are pictures."""
        is_sized_as_picture = bool(size or levels.range)
        if shape is not None:
            if is_sized_as_picture:
                flag = "image_size" if size else "range"
                raise UsageError(
                    f"--data.{flag} is for pictures, and --data.shape for arrays: drop one"
                )
            return Levels.of_arrays(shape)
        shapes = arrays.shapes_of_arrays(items)
        if not shapes:
            if not levels.range and (note := arrays.note_on_float_pictures(items)):
                self.notes.append(note)
            return levels
        # A number of channels that only describes the arrays does not ask for pictures.
        fitting_channels = {3, shapes[0][0]} if len(shapes[0]) > 2 else {3, shapes[0][0], 1}
        has_other_channels = levels.channels not in fitting_channels
        if is_sized_as_picture or has_other_channels:
            self.notes.append(arrays.note_on_pictures_made_of(shapes))
            return levels
        return Levels.of_arrays(arrays.common_shape(shapes))

    def _add_masks(
        self,
        source: Source,
        decoded: Mapping[str, Decoded],
        size: int,
        classes: Sequence[str] | None,
        ignore: Sequence[str],
    ) -> None:
        """Reads the masks, and puts each one's hash into its split's `values` in place of a label.

        A site without masks can take part in a run that states its classes.
        """
        items = {name: decoded[name].listing.items for name in ("train", "val", "test")}
        if not source.masks and not classes:
            raise UsageError(
                "no image has a mask: put masks/NAME.png beside images/NAME.jpg, or name them in "
                "a column mask"
            )
        all_items = [item for split_items in items.values() for item in split_items]
        loaded = load_masks(all_items, source.masks, size, classes, ignore)
        self.made_with["masks"] = True  # so that a refit with tables still reads them
        self.masks, self.classes, self.readings = loaded.masks, loaded.classes, [loaded.reading]
        for name, split_items in items.items():
            images = getattr(self, name)
            labels = torch.full_like(images.labels, UNLABELLED)
            setattr(self, name, replace(images, labels=labels, values=loaded.codes_of(split_items)))

    def _notes_on_untrained_classes(self) -> Iterator[str]:
        """Yields a note if some classes are only in the held-out splits."""
        if self.has_good_class:  # training needs no defect
            return
        scored = np.concatenate([self.val.labels, self.test.labels])
        if others := np.setdiff1d(scored, [UNLABELLED, *self.train.labels.unique()]).tolist():
            names = listed([self.classes[label] for label in others], 10)
            yield f"These classes are only in the test or validation set, not in training: {names}."


def load_images(listing: Listing, loader: Loader, source: object) -> ImageSet:
    """Decodes a listing as it is, without holding anything out. `source` names its cache."""
    return _as_images(*_decode(listing, loader, source))


def _decode(listing: Listing, loader: Loader, source: object) -> Decoded:
    pixels, rows = loader.load(listing.items, Path(str(source)).expanduser().resolve())
    return Decoded(listing.take(rows), pixels)


def _decode_all(
    splits: Mapping[str, Listing], loader: Loader, source: object
) -> dict[str, Decoded]:
    """Decodes each split. Training comes first, as the range of values is measured on it."""
    loader.skipped.clear()
    return {n: _decode(splits[n], loader, source) for n in ("train", "val", "test", "public")}


def _as_images(kept: Listing, pixels: Pixels, sites: bool = False) -> ImageSet:
    """Returns the `ImageSet` of a decoded listing. With targets in `values`, it has no labels."""
    labels, values = torch.from_numpy(kept.labels.astype(np.int64)), None
    if kept.values is not None:
        labels, values = torch.full_like(labels, UNLABELLED), torch.from_numpy(kept.values)
    names = list(map(name_of, kept.items))
    return ImageSet(pixels, labels, kept.sites if sites else None, names, kept.groups, values)


def _is_in_parts(source: Source) -> bool:
    """Whether all of its images are slices of volumes, or tiles."""
    items = [entry.item for entry in source.entries]
    return bool(items) and all(whole_of(item) != item for item in items)


def _check_for_masks(**is_given: object) -> None:
    """Refuses the first of these `--data` flags that is given."""
    if flag := next((flag for flag, given in is_given.items() if given), None):
        raise UsageError(f"--data.{flag} does not go with masks: drop it, or --task masks")


def _as_list(paths: object) -> list[str]:
    """Returns a list of texts for an option that from Python may also be one path, or None."""
    return list(map(str, paths if isinstance(paths, list | tuple) else filter(None, [paths])))


def _count_labelled(source: Source) -> int:
    """Returns how many images have a label. One folder of all the images is no label."""
    has_something_to_predict = bool(source.targets) or len(source.classes) > 1
    if not has_something_to_predict:
        return 0
    return sum(int((split.labels != UNLABELLED).sum()) for split in source.splits.values())


def _check_sites(source: Source, title: object) -> None:
    """Refuses a source whose sites cannot be the clients."""
    train = source.splits["train"]
    if train.sites is None or not source.sites:
        raise UsageError(
            f"{title} has no sites for --partition Natural: give a folder of site folders, or a "
            "table with a client column"
        )
    if len(source.sites) > MAX_CLIENTS:
        raise UsageError(
            f"{title} has {len(source.sites):,} sites, over the limit of {MAX_CLIENTS:,} clients: "
            "merge some"
        )
    if (train.sites < 0).any():
        stray = train.items[int(train.sites.argmin())]
        raise UsageError(f"{title} gives no client for {stray}: fill it in")
