"""`fedssl audit`: finds copies of an image across splits and clients.

It makes three searches: of the test images and of the validation images among the training images,
and of each training image among those of the other clients.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedssl.callbacks.classifiers import can_classify
from fedssl.cli.commands.base import write_output
from fedssl.cli.commands.inputs import (
    ModelCommand,
    StoredModel,
    labelled_features,
    move_to_device,
    read_and_partition,
    reading_flags,
)
from fedssl.data import ImageData, ImageSet, pixels
from fedssl.data.leaks import CopiesInTraining
from fedssl.errors import UsageError
from fedssl.evaluation import cropped_copies, duplicates, embed, fit_probe
from fedssl.evaluation.features import labelled_rows
from fedssl.losses.numerics import unit
from fedssl.models import Encoder, load_encoder
from fedssl.options.layers import Layer
from fedssl.options.limits import PositiveShare
from fedssl.reporting import pictures
from fedssl.reporting.drawing import as_file, styled
from fedssl.run.building import configure
from fedssl.run.config import Config
from fedssl.run.describe import describe_data
from fedssl.runtime.intervals import wilson_interval
from fedssl.runtime.tables import as_csv

_MAX_IMAGES = 500_000
_HASH_THRESHOLD, _FEATURE_THRESHOLD = 0.8, 0.97
# A picture has up to so many pairs side by side, and so many such strips.
_COLUMNS, _STRIPS = 12, 3


@dataclass(frozen=True)
class Pairs:
    """The P images of a set that have a copy among the training images, the closest first.

    Attributes:
        images: The whole set.
        rows: The P indices in that set.
        matches: The index of each one's copy among the training images.
        similarities: The cosine of each pair.
        is_exact: Whether a pair's pixels are the same.
    """

    images: ImageSet
    rows: Tensor
    matches: Tensor
    similarities: Tensor
    is_exact: Tensor


@dataclass
class Audit(ModelCommand):
    """Find duplicates between test and training images, and across clients.

    Args:
        threshold: The least cosine similarity of two copies. By default 0.8 for hashes, which is a
            tenth of the bits apart, 0.85 for the detail of aligned crops, and 0.97 for features;
            look at the pairs, and tune it.
        crops: Whether to look for cropped and mirrored copies too, which takes most of the time.
        embedder: A run or encoder file whose features are compared in place of perceptual hashes.
            It should not be the run under test.
        out: The folder for the pictures and the list of pairs.
    """

    paths = "[RUN]"
    shares = ("data.", "partition", "seed", "probe.labels", "probe.l2", "accelerator")

    threshold: PositiveShare[float | None] = None
    embedder: str | None = None
    out: str = "runs/audit"
    crops: bool = True

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        run = StoredModel(paths[0]) if paths else None
        encoder = load_encoder(run.path) if run else None
        embedder = load_encoder(self.embedder) if self.embedder else None
        if run and encoder:
            config = run.data_config(encoder, layers, ("data.", "probe.", "partition", "seed"))
        else:
            size = reading_flags(embedder) if embedder else {}
            config = configure([{"data.val_fraction": "0", **size}, *layers])
        try:
            data, assignment = read_and_partition(config)
        except CopiesInTraining:  # which are what an audit is for
            config = config.with_values({"data.group": "none"})
            data, assignment = read_and_partition(config)
        if not data.has_pictures:
            raise UsageError("fedssl audit compares pictures, and these are arrays: give pictures")
        if len(data.train) > _MAX_IMAGES:
            raise UsageError(f"an audit takes {_MAX_IMAGES:,} images at most: set --data.limit")
        print(*describe_data(data, config["data.source"]), sep="\n")
        if run:
            run.warn_of_seen_images(config["data.source"], data)
        owners = torch.empty(len(data.train), dtype=torch.int64)
        for client, rows in enumerate(assignment.members):
            owners[rows] = client
        searches = self._find_pairs(data, owners, embedder and move_to_device(embedder, config))
        for name, pairs in searches.items():
            count, total = len(pairs.rows), len(pairs.images)
            what = {"test": "test images", "val": "validation images"}.get(name, "training images")
            where = "at another client" if name == "clients" else "in training"
            print(
                f"{count} of {total} {what} ({count / total:.2%}) have a copy {where}; "
                f"{int(pairs.is_exact.sum())} are exact."
            )
        if encoder and can_classify(data) and data.test.has_labels:
            _print_accuracy(move_to_device(encoder, config), config, data, searches["test"].rows)
        self._write(searches, data.train)

    def _find_pairs(
        self, data: ImageData, owners: Tensor, embedder: Encoder | None
    ) -> dict[str, Pairs]:
        """Returns the pairs of each search: "test", "val" and "clients".

        Args:
            data: The images.
            owners: The client of each training image.
            embedder: The encoder whose features are compared, or None for perceptual hashes.
        """
        sets = {"test": data.test, "val": data.val, "clients": data.train}
        sets = {name: images for name, images in sets.items() if len(images)}
        if embedder:
            features = {name: embed(embedder, own.pixels).cpu() for name, own in sets.items()}
            centre = features["clients"].mean(dim=0)
            codes = {name: unit(own - centre) for name, own in features.items()}
        else:
            codes = {name: duplicates.perceptual_hashes(own.pixels) for name, own in sets.items()}
        digests = {name: pixels.digests(own.pixels) for name, own in sets.items()}
        threshold = self.threshold or (_FEATURE_THRESHOLD if embedder else _HASH_THRESHOLD)
        searches = {}
        uses_crops = self.crops and not embedder
        thumbnails = {
            k: cropped_copies.thumbnails(own.pixels) for k, own in sets.items() if uses_crops
        }
        for name, images in sets.items():
            # Among the training images, a match must be at another client.
            clients = owners if name == "clients" else None
            cosines, matches = duplicates.nearest(codes[name], codes["clients"], clients)
            if uses_crops:
                detail, crop_matches = cropped_copies.nearest_crops(
                    thumbnails[name], thumbnails["clients"], clients
                )
                crop_threshold = self.threshold or cropped_copies.THRESHOLD
                is_crop = (detail >= crop_threshold) & (detail > cosines)
                cosines[is_crop], matches[is_crop] = detail[is_crop], crop_matches[is_crop]
            copies = duplicates.exact_copies(digests[name], digests["clients"], clients)
            is_exact = copies >= 0
            cosines[is_exact], matches[is_exact] = 1, copies[is_exact]
            rows = cosines.argsort(descending=True, stable=True)
            rows = rows[cosines[rows] >= threshold - 1e-6]
            searches[name] = Pairs(images, rows, matches[rows], cosines[rows], is_exact[rows])
        return searches

    def _write(self, searches: dict[str, Pairs], train: ImageSet) -> None:
        """Writes `pairs.csv`, and a picture of each search that found any."""
        out = Path(self.out).expanduser()
        table = [["kind", "image", "training_image", "similarity", "exact"]]
        for name, pairs in searches.items():
            columns = pairs.rows, pairs.matches, pairs.similarities, pairs.is_exact
            for row, match, cosine, exact in zip(*(c.tolist() for c in columns), strict=True):
                names = pairs.images.names[row], train.names[match]
                table.append([name, *names, f"{cosine:.3f}", exact])
        write_output(out / "pairs.csv", as_csv(table))
        print(f"Pairs: {out / 'pairs.csv'}")
        for name in ("test", "val", "clients"):
            (path := out / f"pairs-{name}.png").unlink(missing_ok=True)  # an earlier audit's
            if name in searches and len(searches[name].rows):
                write_output(path, _picture(searches[name], train))
                print(f"Picture, from the closest pair to the least close: {path}")


@styled()
def _picture(pairs: Pairs, train: ImageSet) -> bytes:
    """Returns a PNG of pairs that are evenly spaced from the closest to the least close."""
    strips = min(max(len(pairs.rows) // _COLUMNS, 1), _STRIPS)
    shown = np.linspace(0, len(pairs.rows) - 1, min(len(pairs.rows), strips * _COLUMNS)).round()
    rows = [
        row.numpy()
        for strip in shown.astype(int).reshape(strips, -1)
        for row in (pairs.images.pixels[pairs.rows[strip]], train.pixels[pairs.matches[strip]])
    ]
    figure = pictures.image_grid(np.stack(rows), ["image", "match"] * strips)
    assert figure is not None
    return as_file(figure, "png")


def _print_accuracy(encoder: Encoder, config: Config, data: ImageData, copied: Tensor) -> None:
    """Prints a linear probe's accuracy on all test images, on those with a copy, and on the rest.

    `copied` has the indices of the test images that have a copy among the training images.
    """
    probe = config.make("probe")
    train = labelled_features(encoder, data, "train", probe.labels)
    features, labels = labelled_features(encoder, data, "test")
    correct = (fit_probe(*train, len(data.classes), probe.l2)(features).argmax(1) == labels).cpu()
    is_copy = torch.isin(rows := labelled_rows(data, "test"), copied)
    parts = {"all test images": rows >= 0, "the copies": is_copy, "the rest": ~is_copy}
    for name, part in parts.items():
        if part.any():
            accuracy = correct[part].double().mean().item()
            low, high = wilson_interval(accuracy, data.test.effective_sample_size(rows[part]))
            print(f"Probe accuracy on {name}: {accuracy:.2%} ({low:.1%} to {high:.1%})")
