"""`fedssl embed`: writes an encoder's features of every image in a source."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from fedssl.cli.commands.base import open_output
from fedssl.cli.commands.inputs import ModelCommand, StoredModel, move_to_device, open_whole_source
from fedssl.data.loading import Loader
from fedssl.data.splits import load_images
from fedssl.errors import UsageError
from fedssl.evaluation import embed
from fedssl.models import load_encoder
from fedssl.options.layers import Layer
from fedssl.options.sizes import parse_size
from fedssl.runtime.tables import as_csv
from fedssl.runtime.text import printable


@dataclass
class Embed(ModelCommand):
    """Write the features of every image of a source, with their file names.

    Args:
        out: A .npz, .parquet or .csv file. By default features.npz beside the encoder.
    """

    shares = (
        *("data.source", "data.root", "data.download", "data.image_size", "data.limit"),
        *("data.sites", "data.skip_corrupt", "data.cache", "accelerator"),
        *("data.channels", "data.range", "data.fit", "data.alpha", "data.encoding"),
        "data.shape",
    )

    out: str | None = None

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        model, encoder = StoredModel(paths[0]), load_encoder(paths[0])
        out = Path(self.out or model.model_folder / "features.npz").expanduser()
        if out.suffix.lower() not in _WRITERS:
            raise UsageError(f"--out {out} must end in one of {', '.join(_WRITERS)}")
        starts = tuple(flag for flag in self.shares if flag not in ("data.limit", "accelerator"))
        config = model.data_config(encoder, layers, starts)
        name, root = config["data.source"], Path(config["data.root"]).expanduser()
        if out.resolve() == Path(name).expanduser().resolve():
            raise UsageError(f"--out {out} is the source itself: choose another file")
        source, levels = open_whole_source(config), config.levels()
        given = config["data.image_size"]
        size = parse_size(given) if given else encoder.image_size
        loader = Loader(size, root, config["data.cache"], config["data.skip_corrupt"], levels)
        features = []
        # The text that goes with each image. A table's columns have these names in the singular.
        columns: dict[str, list[str]] = {"names": [], "splits": [], "labels": []}
        for split, listing in source.splits.items():
            first = listing.take(np.arange(len(listing))[: config["data.limit"]])
            images, classes = load_images(first, loader, name), [*source.classes, ""]
            features.append(embed(move_to_device(encoder, config), images.pixels).cpu().numpy())
            columns["names"] += images.names
            columns["splits"] += [split] * len(images)
            columns["labels"] += [classes[label] for label in images.labels.tolist()]
        if not columns["names"]:
            raise UsageError(f"--data.source {name} holds no image that can be read: add some")
        with open_output(out) as file:
            _WRITERS[out.suffix.lower()](file, whole := np.concatenate(features), columns)
        for note in [*source.notes, *loader.notes, *(f"Skipped {item}" for item in loader.skipped)]:
            print(printable(note))
        print(f"{len(whole)} images, {whole.shape[1]} features each: {out}")


def _write_npz(file: BinaryIO, features: np.ndarray, columns: dict[str, list[str]]) -> None:
    np.savez(file, features=features, allow_pickle=False, **columns)


def _write_parquet(file: BinaryIO, features: np.ndarray, columns: dict[str, list[str]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    vectors = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    texts = {name[:-1]: list(map(_encodable, cells)) for name, cells in columns.items()}
    pq.write_table(pa.table({**texts, "features": vectors}), file)


def _write_csv(file: BinaryIO, features: np.ndarray, columns: dict[str, list[str]]) -> None:
    header = [*(name[:-1] for name in columns), *(f"f{k}" for k in range(len(features.T)))]
    file.write(as_csv([header]))
    for row, *cells in zip(features, *columns.values(), strict=True):
        file.write(as_csv([[*cells, *row]]))


def _encodable(text: str) -> str:
    """Returns a file's name with any bytes that are not UTF-8 escaped, as Parquet needs."""
    return text.encode(errors="backslashreplace").decode()


_WRITERS = {".npz": _write_npz, ".parquet": _write_parquet, ".csv": _write_csv}
