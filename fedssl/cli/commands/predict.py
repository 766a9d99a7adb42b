"""`fedssl predict`."""

import hashlib
import itertools
import os
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from fedssl.cli.answers import Answers, Cells, answers_of
from fedssl.cli.commands.base import output
from fedssl.cli.commands.inputs import ModelCommand, Trained, as_trained, placed, source_of
from fedssl.data.maps import Drawing, MapWriter, map_files
from fedssl.data.sources import BUILT_IN
from fedssl.data.sources.folders import read_any_layout
from fedssl.data.sources.grouping import group_names
from fedssl.data.sources.label_tables import with_tables
from fedssl.data.sources.listing import Entry, Frame, Hints, Item, name_of, whole_of
from fedssl.data.sources.tabulating import tabulate
from fedssl.data.sources.walking import Tree, each_frame, each_image, is_image, walk
from fedssl.data.streaming import batches_of
from fedssl.data.tiling import each_tile
from fedssl.errors import UsageError
from fedssl.heads.familiarity import describe_unfamiliar_share
from fedssl.models.classifier import load_classifier
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.options.layers import Layer, merged
from fedssl.run.config import Config
from fedssl.run.parsing import parse
from fedssl.runtime.seeding import stream
from fedssl.runtime.tables import as_csv
from fedssl.runtime.text import listed, printable

_SAMPLED, _NAMED = 2000, 3
_OF_A_GROUP = "images", "counted_most"


class _Images(NamedTuple):
    """What there is to predict.

    Attributes:
        notes: What was assumed or left out.
        groups: The name of each image's group, if rows are for groups.
    """

    items: Iterable[Item]
    total: int
    notes: list[str]
    groups: Mapping[Item, str] = {}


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
        given = merged(layers, self.shares)
        if "data.source" not in given:
            raise UsageError("fedssl predict needs images: give --data.source")
        group = Trained(paths[0]).flags.get("data.group", "")
        as_in_run = {"data.group": group} if re.fullmatch(r"folder(:\d+)?", group) else {}
        options = parse([as_trained(classifier.encoder) | as_in_run, given])
        source = options["data.source"]
        if out.suffix.lower() != ".csv" or out.resolve() == Path(source).expanduser().resolve():
            raise UsageError(f"--out {out} must be a .csv file, and not the source: choose another")
        if _may_be_edited(out, options):
            raise UsageError(f"--out {out} may have been filled in: move it, or choose another")
        if source in BUILT_IN and (self.maps or self.per == "group"):
            raise UsageError(f"{source} has no files or groups: drop --maps and --per")
        gives_maps = isinstance(classifier, PatchClassifier)
        if self.maps and (not gives_maps or options["data.fit"] == "crop"):
            raise UsageError("--maps is for masks or defects, with --data.fit stretch: drop it")
        classifier.to(placed(classifier.encoder, options).mean.device)
        answers = answers_of(classifier, self.probabilities)
        needs_list = gives_maps or self.per == "group"
        images = (
            _listed(options, self.per == "group", classifier.classes, self.maps)
            if needs_list
            else _images_of(options)
        )
        answered = _answered(images, answers, options, self._writer(images, options))
        is_grouped = self.per == "group"
        if gives_maps and not is_grouped:
            answered = _joined(answered, answers)
        rows = (
            _of_groups(answered, images, answers) if is_grouped else _of_images(answered, answers)
        )
        header = (
            ["group", *answers.header, *_OF_A_GROUP] if is_grouped else ["file", *answers.header]
        )
        verdicts, unfamiliar = Counter[str](), 0
        with output(out) as file:
            file.write(as_csv([header]))
            for name, cells in rows:
                file.write(as_csv([[name, *cells.texts]]))
                verdicts[cells.verdict] += 1
                unfamiliar += cells.is_unfamiliar
            if not verdicts:
                raise UsageError(
                    f"--data.source {source} holds no image that can be read: add some"
                )
        _write_receipt(out, options)
        notes = images.notes
        if classifier.centre is not None and not is_grouped:
            notes.append(describe_unfamiliar_share(unfamiliar, verdicts.total()))
        found_most = [f"{name} {count}" for name, count in verdicts.most_common() if name]
        counts = listed(found_most or classifier.classes, 10)
        places = f"{out}, with maps in {self.maps}" if self.maps else out
        summary = f"{verdicts.total()} {self.per}s ({counts}): {places}"
        print(*map(printable, notes), summary, sep="\n")

    def _writer(self, images: _Images, options: Config) -> MapWriter | None:
        if not self.maps:
            return None
        files = map_files(images.items, Path(self.maps).expanduser())
        for path in files.values():
            if _may_be_edited(path, options):
                raise UsageError(
                    f"{path} is not as fedssl predict wrote it, and may be a mask or image of "
                    "yours: move it, or choose another --maps"
                )
        parts = Counter(map(whole_of, images.items))
        return MapWriter(files, parts, lambda path: _write_receipt(path, options))


def _answered(
    images: _Images, answers: Answers, options: Config, maps: MapWriter | None
) -> Iterator[tuple[Item, Tensor]]:
    """Yields each image that can be read with its values, and writes its map."""
    every, skipped = 0.1 if os.isatty(2) else 30, list[Item]()
    bar = tqdm(desc="Predicting", total=images.total, mininterval=every, unit=" images")

    def skip(item: Item, reason: str) -> None:
        bar.write(printable(f"Skipped: {reason}."), sys.stderr)
        skipped.append(item)
        bar.update()

    reading = answers.model.encoder.image_size, options.levels()
    with bar:
        for read, pixels in batches_of(images.items, *reading, skip, lambda: _sample_of(options)):
            for item, (values, drawing) in zip(read, answers.of(pixels), strict=True):
                if maps and drawing:
                    _draw(maps, item, drawing)
                yield item, values
                bar.update()
    if skipped:
        images.notes.append(f"{len(skipped)} files could not be read, and have no row.")


def _draw(maps: MapWriter, item: Item, drawing: Drawing) -> None:
    try:
        maps.add(item, drawing)
    except OSError as error:
        path = maps.files[whole_of(item)]
        raise UsageError(f"cannot write {path} ({error.strerror}): change --maps") from error


def _joined(
    answered: Iterable[tuple[Item, Tensor]], answers: Answers
) -> Iterator[tuple[Item, Tensor]]:
    """Yields each whole image or volume with the values that its tiles or slices give together."""
    parts: dict[Item, list[Tensor]] = defaultdict(list)
    for item, values in answered:
        parts[whole_of(item)].append(values)
    return ((whole, answers.pooled(torch.stack(own))[0]) for whole, own in parts.items())


def _of_images(
    answered: Iterable[tuple[Item, Tensor]], answers: Answers
) -> Iterator[tuple[str, Cells]]:
    return ((name_of(item), answers.cells(values)) for item, values in answered)


def _of_groups(
    answered: Iterable[tuple[Item, Tensor]], images: _Images, answers: Answers
) -> Iterator[tuple[str, Cells]]:
    groups: dict[str, dict[Item, Tensor]] = defaultdict(dict)
    for item, values in answered:
        groups[images.groups[item]][item] = values
    for name, members in groups.items():
        values, counted = answers.pooled(torch.stack(list(members.values())))
        items, cells = list(members), answers.cells(values)
        ranked = counted.argsort(descending=True, stable=True)[:_NAMED].tolist()
        most = "|".join(_with_place(items[row]) for row in ranked)
        yield name, cells._replace(texts=[*cells.texts, str(len(items)), most])


def _with_place(item: Item) -> str:
    """A tile's number alone would not tell where to look."""
    has_box = isinstance(item, Frame) and item.box
    return f"{item} at {item.box[0]},{item.box[1]}" if has_box else name_of(item)  # type: ignore[union-attr,index]


def _may_be_edited(path: Path, options: Config) -> bool:
    return path.is_file() and path.stat().st_size > 0 and not _receipt(path, options).exists()


def _write_receipt(path: Path, options: Config) -> None:
    with suppress(OSError):
        (receipt := _receipt(path, options)).parent.mkdir(parents=True, exist_ok=True)
        receipt.touch()


def _receipt(table: Path, options: Config) -> Path:
    """An empty file that is named by the table's bytes, so that any edit can be told."""
    with table.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if table.suffix.lower() != ".csv":  # a map that is copied among the masks has become one
        digest = hashlib.sha256(digest.encode() + bytes(table.resolve())).hexdigest()
    return Path(options["data.root"]).expanduser() / "predictions" / digest


def _sample_of(options: Config) -> list[Item]:
    """From all over the source, in a random order."""
    images = _images_of(options)
    chosen = list(itertools.islice(images.items, 0, None, 1 + images.total // _SAMPLED))
    return [chosen[row] for row in stream(0, "sample").permutation(len(chosen))]


def _images_of(options: Config) -> _Images:
    """A folder is gone through twice, and never held."""
    name, tile = options["data.source"], options["data.tile"]
    path, tree = Path(name).expanduser(), Tree(Path(name).expanduser())
    if name not in BUILT_IN and path.is_dir():
        found = each_tile(
            each_frame(each_image(tree)), tile, lambda s: _lacks_tissue(s, tree.notes)
        )
        if count := sum(1 for _ in found):
            return _Images(
                each_tile(each_frame(each_image(Tree(path))), tile), count, tree.notices()
            )
    return _listed(options, with_groups=False)


def _listed(
    options: Config, with_groups: bool, classes: Sequence[str] = (), maps: str | None = None
) -> _Images:
    """Returns all the images at once, without any masks, or a folder of maps, among them."""
    name, hints = options["data.source"], Hints(group=options["data.group"])
    path = Path(name).expanduser()
    if name not in BUILT_IN and path.is_file() and is_image(path):
        source = tabulate([Entry(str(path))])
    elif name not in BUILT_IN and path.is_dir() and (tree := walk(path)).images:
        if maps and path.resolve() in (inner := Path(maps).expanduser().resolve()).parents:
            own = inner.relative_to(path.resolve()).parts
            tree.images = [
                names for names in tree.images if names[: len(own)] != own
            ] or tree.images
        source = read_any_layout(tree, hints)
    else:
        source = source_of(options)
    notes, entries = source.notes, source.all_entries()
    if with_groups and hints.group_column:
        source = with_tables(source, [], [hints.group_column], hints)[0]
    names, way = group_names(source, hints, classes) if with_groups else ([""] * len(entries), "")
    tiles = [
        (tile, group)
        for entry, group in zip(entries, names, strict=True)
        for tile in each_tile([entry.item], options["data.tile"], lambda s: _lacks_tissue(s, notes))
    ]
    notes += [f"The groups are told by {way}. --data.group changes that."] * with_groups
    return _Images([tile for tile, _ in tiles], len(tiles), notes, dict(tiles) if way else {})


def _lacks_tissue(slide: Item, notes: list[str]) -> None:
    notes.append(f"{slide} shows no stained tissue, and has no row.")
