"""`fedssl suggest`: chooses the images whose labels would help most, and writes a sheet for them.

The sheet is a CSV file to fill in, and a page on which to do that by clicking. Some of its images
are picked at random, so that a later refit can be scored fairly.

The page also shows doubted labels, which are existing labels that the run's classifier contradicts.
A finding is a label that is present or absent by itself, and a number is a regression target.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from fedssl.cli.commands.inputs import ModelCommand, StoredModel, move_to_device, reading_flags
from fedssl.data import ImageData
from fedssl.data.sources.label_tables import ImageFinder
from fedssl.data.sources.listing import class_key
from fedssl.data.sources.sheets import file_named_in, read_sheet
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.evaluation.patch_doubts import features_and_doubts
from fedssl.heads.suggesting import choose_images_to_label
from fedssl.models import load_encoder
from fedssl.models.classifier import Classifier, Prediction
from fedssl.models.patch_classifier import PatchClassifier
from fedssl.options.layers import Layer
from fedssl.options.limits import Range, Share
from fedssl.options.marks import FOR_SUGGEST
from fedssl.reporting.contact_sheet import AS_USEFUL, AT_RANDOM, IN_DOUBT, Kind, Pick, Sheet
from fedssl.run.config import Config
from fedssl.run.flags import marks_of
from fedssl.run.parsing import parse
from fedssl.runtime.seeding import stream
from fedssl.runtime.text import printable

# It chooses among a random sample of so many, and five times the count if that is more.
_SAMPLED, _SAMPLED_FOR_PATCHES = 5000, 500
_MOST_DOUBTS = 30


@dataclass
class Suggest(ModelCommand):
    """Choose which images to label, and write a table to fill in.

    Args:
        count: How many images.
        random: The share of them that is picked at random, on which `refit` scores fairly.
        out: A new CSV file. A page on which to fill it in goes beside it.
    """

    shares = ("data.", "accelerator")

    count: Annotated[int, Range(at_least=1, at_most=2000)] = 100
    random: Share[float] = 0.3
    out: str = "to-label.csv"

    def run(self, paths: list[str], layers: list[Layer]) -> None:
        out = Path(self.out).expanduser()
        if out.suffix.lower() != ".csv" or out.exists():
            raise UsageError(
                f"--out {out} must be a new .csv file, as one may be filled in: choose another"
            )
        run = StoredModel(paths[0])
        encoder, classifier = run.load()
        if not classifier and run.path == run.folder.path and run.folder.start.exists():
            # No classifier has shown that training improved the pretrained encoder, so use that.
            encoder = load_encoder(run.folder.start)
        config = self._config(run.flags, reading_flags(encoder), layers, classifier)
        data: ImageData = config.make("data")
        if not data.has_pictures:
            raise UsageError("fedssl suggest shows pictures, and these are arrays: give pictures")
        known = labelled_rows(data, "train")
        rows = torch.from_numpy(np.setdiff1d(np.arange(len(data.train)), known))
        if not len(rows):
            raise UsageError(f"every image of {config['data.source']} has a label: give others")
        features = Features(move_to_device(encoder, config), data, is_kept=True)
        picks = self._choose(features, classifier, rows, known, config["data.seed"])
        columns = [column.rpartition(":")[0] for column in data.columns]
        columns = columns if config["data.targets"] else ["mask" if data.has_masks else "label"]
        doubted = _labels_in_doubt(run.model_folder / run.folder.doubts.name, data, known)
        sheet = Sheet(columns, *_buttons(data, classifier, columns), picks, doubted)
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with out.open("xb") as file:
                file.write(sheet.table())
            out.with_suffix(".html").write_bytes(sheet.page(out.name))
        except OSError as error:
            raise UsageError(
                f"cannot write {out} ({error.strerror}): choose another place"
            ) from error
        print(*map(printable, data.notes), f"{len(known)} images have a label so far.", sep="\n")
        page = out.with_suffix(".html")
        if data.has_masks:
            print(f"Outline the {len(picks)} images in {out} next, which {page} shows.")
        else:
            print(f"Label {len(picks)} more in {page}, or fill them in in {out}.")
        if not data.has_masks and (at_random := min(self._random_count, len(rows))):
            print(f"{at_random} of them are picked at random, so that refit can score fairly.")
        if doubted:
            print(f"The page also shows {len(doubted)} labels that are in doubt.")

    @property
    def _random_count(self) -> int:
        return round(self.random * self.count)

    def _choose(
        self,
        features: Features,
        classifier: Classifier | None,
        rows: torch.Tensor,
        known: torch.Tensor,
        seed: int,
    ) -> list[Pick]:
        """Returns the images to label, each with the classifier's guess if there is one.

        Args:
            features: The encoder's features of the data.
            classifier: The run's classifier, whose uncertainty guides the choice.
            rows: The indices of the training images without a label.
            known: The indices of the training images with a label.
            seed: Fixes the random picks, together with the number of labels.
        """
        data, prediction, doubts = features.data, None, None
        if isinstance(classifier, PatchClassifier):
            unlabelled, doubts = features_and_doubts(classifier, features, rows)
            labelled = features_and_doubts(classifier, features, known)[0]
        else:
            unlabelled, labelled = (features.of("train", each).cpu() for each in (rows, known))
            if classifier:
                with torch.no_grad():
                    prediction = classifier.cpu().predict_from_features(unlabelled)
                doubts = _uncertainty(classifier, prediction)
        groups = rows if data.train.groups is None else torch.from_numpy(data.train.groups)[rows]
        rng = stream(seed, "random picks", len(known))
        at_random = rng.permutation(len(rows))[: self._random_count].tolist()
        count = self.count - len(at_random)
        useful = choose_images_to_label(unlabelled, labelled, doubts, groups, count, at_random)
        picks = []
        for how, index in _interleave(useful, at_random):
            guess = _guess(classifier, prediction, index) if classifier and prediction else ""
            row = int(rows[index])
            picks.append(Pick(data.train.names[row], _pixels(data, row), guess, how))
        return picks

    def _config(
        self, stored: Layer, reading: Layer, layers: list[Layer], classifier: Classifier | None
    ) -> Config:
        """Returns the settings that read a sample of the site's images, all as training images.

        No validation or test split is drawn, so every existing label counts as known.

        Args:
            stored: The flags of the model's run.
            reading: The flags that read images as the model's own were read.
            layers: The user's flags.
            classifier: The run's classifier, if it has one.
        """
        if not any("data.source" in layer for layer in layers):
            raise UsageError("fedssl suggest needs the site's images: give --data.source")
        kept = {flag: text for flag, text in stored.items() if FOR_SUGGEST in marks_of(flag)}
        tables = parse([{"data.labels": stored.get("data.labels", "null")}])["data.labels"] or []
        kept["data.labels"] = json.dumps([table for table in tables if Path(table).exists()])
        source = Path(parse(layers)["data.source"]).expanduser().resolve()
        is_all = str(source) == stored.get("data.source") and stored.get("data.sites") == "true"
        kept["data.sites"] = json.dumps(is_all)
        sampled = _SAMPLED
        if isinstance(classifier, PatchClassifier):  # a site may have no label of its own yet
            kept["data.classes"], sampled = json.dumps(classifier.classes), _SAMPLED_FOR_PATCHES
            kept["data.masks"] = json.dumps(classifier.kind == "masks")
        kept["data.unlabelled"] = str(max(sampled, 5 * self.count))
        whole = {"data.val_fraction": "0", "data.test_fraction": "0"}
        return parse([reading | kept | whole, *layers])


def _interleave(useful: list[int], at_random: list[int]) -> list[tuple[str, int]]:
    """Returns all picks, each with how it was picked and its index.

    The random ones are spread evenly, so that whoever stops early has labelled some of them.
    """
    kinds = {AS_USEFUL: useful, AT_RANDOM: at_random}.items()
    ranked = [(k / len(own), how, index) for how, own in kinds for k, index in enumerate(own)]
    return [(how, index) for _, how, index in sorted(ranked)]


def _pixels(data: ImageData, row: int) -> np.ndarray:
    return data.train.pixels[row : row + 1][0].numpy()


def _buttons(
    data: ImageData, classifier: Classifier | None, columns: list[str]
) -> tuple[Kind, list[str]]:
    """Returns how labels are entered on the page, and the names that get a button there.

    The way is "classes" for one class an image, "findings" for several findings in one cell, or
    "columns" for a column for each target.
    """
    if data.has_masks:
        return "columns", []
    known = [*(classifier.classes if classifier else ()), *data.outputs[0]]
    names = list({class_key(name): name for name in known}.values())
    if not data.targets:
        return "classes", names
    if len(columns) == 1 and data.columns[0].endswith(":findings"):
        return "findings", [*names, "none"]
    findings = [target.name for target in data.targets if not target.is_number]
    return "columns", [name for name in findings if name in columns]


def _labels_in_doubt(table: Path, data: ImageData, known: torch.Tensor) -> list[Pick]:
    """Returns up to 30 of the labels that the run listed as probably wrong in `table`.

    It skips an image that is not among the labelled rows `known` of this data, and one whose label
    has been changed since.
    """
    if not table.exists() or data.targets:
        return []
    rows, picks = known.tolist(), []
    finder = ImageFinder([data.train.names[row] for row in rows])
    for line in read_sheet(table, "utf-8", [])[1]:
        with suppress(UsageError):  # it is another site's image
            for index in finder.rows(file_named_in(line), table.parent, line.place):
                row, guess = rows[index], line.get("guess") or ""
                label = data.classes[data.train.labels[row]]
                if class_key(label) == class_key(line.get("label") or ""):
                    name = data.train.names[row]
                    picks.append(Pick(name, _pixels(data, row), guess, IN_DOUBT, label))
    return picks[:_MOST_DOUBTS]


def _uncertainty(classifier: Classifier, prediction: Prediction) -> torch.Tensor | None:
    """Returns for each image how unsure the classifier is, from 0 to 1.

    That is how close the two likeliest classes are, or how near the findings are to even odds.
    It returns None for a classifier that predicts only numbers.
    """
    probabilities = prediction.probabilities
    if not classifier.numbers:  # by the logits, since those decide
        first, second = prediction.logits.softmax(dim=1).topk(2).values.T
        return 1 - (first - second)
    findings = probabilities[:, [not number for number in classifier.numbers]]
    return (4 * findings * (1 - findings)).mean(1) if findings.numel() else None


def _guess(classifier: Classifier, prediction: Prediction, row: int) -> str:
    """Returns the classifier's guess for an image, as a cell of the sheet would have it."""
    if not classifier.numbers:
        return classifier.classes[prediction.choices[row]]
    values, choices = prediction.probabilities[row], prediction.choices[row]
    each = zip(classifier.classes, classifier.numbers, values, choices, strict=True)
    cells = (
        f"{name} {value:.3g}" if is_number else name
        for name, is_number, value, has in each
        if is_number or has
    )
    return "|".join(cells) or "none"
