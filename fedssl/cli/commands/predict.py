"""`fedssl predict`: labels new images with a run's classifier, and writes a table.

An item is an image file, a slice of a volume or a tile of a large image. A group is the items of
one patient, volume or slide. A map is a predicted mask or heat map. `predictors.py` gives each item
a vector of values, and turns such a vector into the cells of a row.
"""

import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor
from tqdm import tqdm

from fedssl.cli.commands.base import open_output
from fedssl.cli.commands.inputs import ModelCommand, StoredModel, move_to_device, reading_flags
from fedssl.cli.prediction_inputs import Items, list_items, sample_items, stream_items
from fedssl.cli.predictors import Cells, Predictor, predictor_for
from fedssl.cli.receipts import Receipts
from fedssl.data.maps import Drawing, MapWriter, map_files
from fedssl.data.sources import BUILT_IN
from fedssl.data.sources.listing import Frame, Item, name_of, whole_of
from fedssl.data.streaming import batches_of
from fedssl.errors import UsageError
from fedssl.heads.familiarity import describe_unfamiliar_share
from fedssl.models.classifier import Classifier, load_classifier
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.options.layers import Layer, merged
from fedssl.options.sizes import shape_text
from fedssl.run.config import Config
from fedssl.run.parsing import parse
from fedssl.runtime.tables import as_csv
from fedssl.runtime.text import listed, printable

# Each item with the predictor's values for it.
Outputs = Iterable[tuple[Item, Tensor]]
# Each image's or group's name with its cells.
Rows = Iterable[tuple[str, Cells]]

_GROUP_COLUMNS = "images", "counted_most"
_MOST_NAMED = 3  # of a group's images, in its column counted_most


@dataclass
class Predict(ModelCommand):
    """Label every image of --data.source with a run's classifier.

    Args:
        out: The CSV file, with the columns file, label, confidence, unfamiliar and distance. With
            findings or numbers, it has a column for each in place of label and confidence. For
            defects it has score and defect, and for masks each class's share of the pixels.
        probabilities: Whether to add a column p_NAME for each class.
        site: The name of a site whose own head to use.
        maps: A folder for each image's mask, or its heat map of defects, at the image's own size.
        per: Whether a row is for an image, or for a patient, volume or slide.
    """

    shares = (
        *("data.source", "data.root", "data.download", "data.encoding", "accelerator"),
        *("data.channels", "data.range", "data.fit", "data.alpha", "data.group", "data.tile"),
    )

    out: str = "predictions.csv"
    probabilities: bool = False
    site: str | None = None
    maps: str | None = None
    per: Literal["image", "group"] = "image"

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        classifier, out = load_classifier(paths[0], self.site), Path(self.out).expanduser()
        config = self._config(StoredModel(paths[0]), classifier, layers)
        receipts = Receipts(config["data.root"])
        self._check(classifier, config, receipts)
        classifier.to(move_to_device(classifier.encoder, config).mean.device)
        predictor = predictor_for(classifier, self.probabilities)
        gives_maps, is_grouped = isinstance(classifier, PatchClassifier), self.per == "group"
        if gives_maps or is_grouped:
            items = list_items(config, is_grouped, classifier.classes, self.maps)
        else:
            items = stream_items(config)
        outputs: Outputs = _predict(items, predictor, config, self._map_writer(items, receipts))
        if is_grouped:
            header = ["group", *predictor.header, *_GROUP_COLUMNS]
            rows: Rows = _rows_of_groups(outputs, items.groups, predictor)
        else:
            header = ["file", *predictor.header]
            outputs = _join_tiles(outputs, predictor) if gives_maps else outputs
            rows = ((name_of(item), predictor.cells(values)) for item, values in outputs)
        verdicts, unfamiliar = _write_table(out, header, rows, config)
        receipts.add(out)
        notes = items.notes
        if classifier.centre is not None and not is_grouped:
            notes.append(describe_unfamiliar_share(unfamiliar, verdicts.total()))
        commonest = [f"{name} {count}" for name, count in verdicts.most_common() if name]
        counts = listed(commonest or classifier.classes, 10)
        places = f"{out}, with maps in {self.maps}" if self.maps else out
        summary = f"{verdicts.total()} {self.per}s ({counts}): {places}"
        print(*map(printable, notes), summary, sep="\n")

    def _config(self, model: StoredModel, classifier: Classifier, layers: list[Layer]) -> Config:
        """Returns the flags that read the new images as the model's own were read."""
        given, defaults = merged(layers, self.shares), reading_flags(classifier.encoder)
        if "data.source" not in given:
            raise UsageError("fedssl predict needs images: give --data.source")
        # A rule about folders holds for new images too, but they may lack the run's columns.
        if re.fullmatch(r"folder(:\d+)?", group := model.flags.get("data.group", "")):
            defaults["data.group"] = group
        return parse([defaults, given])

    def _check(self, classifier: Classifier, config: Config, receipts: Receipts) -> None:
        """Refuses an `--out`, `--maps` or `--per` that cannot work or would overwrite data."""
        out, source = Path(self.out).expanduser(), config["data.source"]
        if out.suffix.lower() != ".csv" or out.resolve() == Path(source).expanduser().resolve():
            raise UsageError(f"--out {out} must be a .csv file, and not the source: choose another")
        if receipts.may_be_edited(out):
            raise UsageError(f"--out {out} may have been filled in: move it, or choose another")
        if source in BUILT_IN and (self.maps or self.per == "group"):
            raise UsageError(f"{source} has no files or groups: drop --maps and --per")
        gives_maps = isinstance(classifier, PatchClassifier)
        if self.maps and (not gives_maps or config["data.fit"] == "crop"):
            raise UsageError("--maps is for masks or defects, with --data.fit stretch: drop it")

    def _map_writer(self, items: Items, receipts: Receipts) -> MapWriter | None:
        """Returns what writes `--maps`, and refuses to overwrite a file that may be the user's."""
        if not self.maps:
            return None
        files = map_files(items.items, Path(self.maps).expanduser())
        for path in files.values():
            if receipts.may_be_edited(path):
                raise UsageError(
                    f"{path} is not as fedssl predict wrote it, and may be a mask or image of "
                    "yours: move it, or choose another --maps"
                )
        tile_counts = Counter(map(whole_of, items.items))
        return MapWriter(files, tile_counts, receipts.add)


def _predict(
    items: Items, predictor: Predictor, config: Config, maps: MapWriter | None
) -> Iterator[tuple[Item, Tensor]]:
    """Yields each item that can be read with its values, and writes its map."""
    skipped: list[Item] = []
    seconds_between_lines = 0.1 if os.isatty(2) else 30
    bar = tqdm(
        desc="Predicting", total=items.total, mininterval=seconds_between_lines, unit=" images"
    )

    def skip(item: Item, reason: str) -> None:
        bar.write(printable(f"Skipped: {reason}."), sys.stderr)
        skipped.append(item)
        bar.update()

    size, levels = predictor.model.encoder.image_size, config.levels()
    with bar:
        for read, pixels in batches_of(
            items.items, size, levels, skip, lambda: sample_items(config)
        ):
            for item, (values, drawing) in zip(read, predictor.predict(pixels), strict=True):
                if maps and drawing:
                    _add_to_map(maps, item, drawing)
                yield item, values
                bar.update()
    if skipped:
        items.notes.append(f"{len(skipped)} files could not be read, and have no row.")


def _add_to_map(maps: MapWriter, item: Item, drawing: Drawing) -> None:
    try:
        maps.add(item, drawing)
    except OSError as error:
        path = maps.files[whole_of(item)]
        raise UsageError(f"cannot write {path} ({error.strerror}): change --maps") from error


def _join_tiles(outputs: Outputs, predictor: Predictor) -> Iterator[tuple[Item, Tensor]]:
    """Returns each whole image or volume with the values that its tiles or slices give together."""
    parts: dict[Item, list[Tensor]] = defaultdict(list)
    for item, values in outputs:
        parts[whole_of(item)].append(values)
    return ((whole, predictor.pool(torch.stack(own))[0]) for whole, own in parts.items())


def _rows_of_groups(
    outputs: Outputs, group_of: Mapping[Item, str], predictor: Predictor
) -> Iterator[tuple[str, Cells]]:
    """Yields each group's row, which also has its number of images and those that counted most."""
    groups: dict[str, dict[Item, Tensor]] = defaultdict(dict)
    for item, values in outputs:
        groups[group_of[item]][item] = values
    for name, members in groups.items():
        values, weights = predictor.pool(torch.stack(list(members.values())))
        items, cells = list(members), predictor.cells(values)
        heaviest = weights.argsort(descending=True, stable=True)[:_MOST_NAMED].tolist()
        named = "|".join(_name_with_position(items[index]) for index in heaviest)
        yield name, cells._replace(texts=[*cells.texts, str(len(items)), named])


def _name_with_position(item: Item) -> str:
    """Returns an item's name, and for a tile also its corner, which tells where to look."""
    if isinstance(item, Frame) and item.box:
        return f"{item} at {item.box[0]},{item.box[1]}"
    return name_of(item)


def _write_table(
    out: Path, header: list[str], rows: Rows, config: Config
) -> tuple[Counter[str], int]:
    """Writes the rows as they come.

    It returns the number of rows with each predicted label, and the number that are unfamiliar,
    that is, far from the training images.
    """
    verdicts, unfamiliar = Counter[str](), 0
    with open_output(out) as file:
        file.write(as_csv([header]))
        for name, cells in rows:
            file.write(as_csv([[name, *cells.texts]]))
            verdicts[cells.verdict] += 1
            unfamiliar += cells.is_unfamiliar
        if not verdicts:
            shape = config["data.shape"]
            wanted = f"array of N x {shape_text(shape)}" if shape else "image"
            raise UsageError(
                f"--data.source {config['data.source']} holds no {wanted} that can be read: "
                "add some"
            )
    return verdicts, unfamiliar
