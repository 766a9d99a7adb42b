"""`fedssl suggest`."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import torch

from fedssl.cli.commands.inputs import ModelCommand, Trained, as_trained, placed
from fedssl.data import ImageData
from fedssl.data.sources.label_tables import Finder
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
from fedssl.reporting.contact_sheet import AS_USEFUL, AT_RANDOM, IN_DOUBT, Kind, Pick, Sheet
from fedssl.run.config import Config
from fedssl.run.parsing import parse
from fedssl.runtime.seeding import stream
from fedssl.runtime.text import printable

# It chooses among a random sample of so many, and five times the count if that is more.
_SAMPLED, _SAMPLED_FOR_PATCHES = 5000, 500
_MOST_DOUBTS = 30
_KEPT: tuple[str, ...] = ("data.root", "data.cache", "data.encoding", "data.targets", "data.group")
_KEPT += ("data.ignore", "data.good")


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
        run = Trained(paths[0])
        encoder, classifier = run.shipped()
        if not classifier and run.path == run.folder.path and run.folder.start.exists():
            encoder = load_encoder(run.folder.start)  # no label has shown that adapting paid
        config = self._config(run.flags, as_trained(encoder), layers, classifier)
        data: ImageData = config.make("data")
        if not data.has_pictures:
            raise UsageError("fedssl suggest shows pictures, and these are arrays: give pictures")
        known = labelled_rows(data, "train")
        rows = torch.from_numpy(np.setdiff1d(np.arange(len(data.train)), known))
        if not len(rows):
            raise UsageError(f"every image of {config['data.source']} has a label: give others")
        features = Features(placed(encoder, config), data, is_kept=True)
        doubts: torch.Tensor | None
        if isinstance(classifier, PatchClassifier):
            found, doubts = features_and_doubts(classifier, features, rows)
            labelled, guessed = features_and_doubts(classifier, features, known)[0], None
        else:
            found, labelled = (features.of("train", each).cpu() for each in (rows, known))
            with torch.no_grad():
                guessed = classifier.cpu().predict_from_features(found) if classifier else None
            doubts = _doubts(classifier, guessed) if classifier and guessed else None
        groups = rows if data.train.groups is None else torch.from_numpy(data.train.groups)[rows]
        rng = stream(config["data.seed"], "random picks", len(known))
        at_random = rng.permutation(len(rows))[: round(self.random * self.count)].tolist()
        useful = choose_images_to_label(
            found, labelled, doubts, groups, self.count - len(at_random), at_random
        )
        picks = []
        for how, place in _mixed(useful, at_random):
            guess = _guess(classifier, guessed, place) if classifier and guessed else ""
            row = int(rows[place])
            picks.append(Pick(data.train.names[row], _pixels(data, row), guess, how))
        columns = [column.rpartition(":")[0] for column in data.columns]
        columns = columns if config["data.targets"] else ["mask" if data.has_masks else "label"]
        doubted = _doubted(run.beside / run.folder.doubts.name, data, known)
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
        if at_random and not data.has_masks:
            print(f"{len(at_random)} of them are picked at random, so that refit can score fairly.")
        if doubted:
            print(f"The page also shows {len(doubted)} labels that are in doubt.")

    def _config(
        self, stored: Layer, reading: Layer, layers: list[Layer], classifier: Classifier | None
    ) -> Config:
        """Only the sample is decoded, and no label is held out."""
        if not any("data.source" in layer for layer in layers):
            raise UsageError("fedssl suggest needs the site's images: give --data.source")
        kept = {flag: stored[flag] for flag in _KEPT if flag in stored}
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


def _mixed(useful: list[int], at_random: list[int]) -> list[tuple[str, int]]:
    """Spreads the random picks evenly, so that whoever stops early has labelled some."""
    kinds = {AS_USEFUL: useful, AT_RANDOM: at_random}.items()
    ranked = [(k / len(own), how, place) for how, own in kinds for k, place in enumerate(own)]
    return [(how, place) for _, how, place in sorted(ranked)]


def _pixels(data: ImageData, row: int) -> np.ndarray:
    return data.train.pixels[row : row + 1][0].numpy()


def _buttons(
    data: ImageData, classifier: Classifier | None, columns: list[str]
) -> tuple[Kind, list[str]]:
    """Returns how the page fills in the table, and the names that get a button there."""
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


def _doubted(table: Path, data: ImageData, known: torch.Tensor) -> list[Pick]:
    """Returns the first of a run's doubted labels that are here, and that are still the same."""
    if not table.exists() or data.targets:
        return []
    rows, picks = known.tolist(), []
    finder = Finder([data.train.names[row] for row in rows])
    for line in read_sheet(table, "utf-8", [])[1]:
        with suppress(UsageError):  # it is another site's image
            for place in finder.rows(file_named_in(line), table.parent, line.place):
                row, guess = rows[place], line.get("guess") or ""
                label = data.classes[data.train.labels[row]]
                if class_key(label) == class_key(line.get("label") or ""):
                    name = data.train.names[row]
                    picks.append(Pick(name, _pixels(data, row), guess, IN_DOUBT, label))
    return picks[:_MOST_DOUBTS]


def _doubts(classifier: Classifier, guessed: Prediction) -> torch.Tensor | None:
    """How close the call is: between the two likeliest classes, or on the findings."""
    chances = guessed.probabilities
    if not classifier.numbers:  # by the logits, since those decide
        first, second = guessed.logits.softmax(dim=1).topk(2).values.T
        return 1 - (first - second)
    findings = chances[:, [not number for number in classifier.numbers]]
    return (4 * findings * (1 - findings)).mean(1) if findings.numel() else None


def _guess(classifier: Classifier, guessed: Prediction, row: int) -> str:
    if not classifier.numbers:
        return classifier.classes[guessed.choices[row]]
    values, choices = guessed.probabilities[row], guessed.choices[row]
    each = zip(classifier.classes, classifier.numbers, values, choices, strict=True)
    found = (
        f"{name} {value:.3g}" if is_number else name
        for name, is_number, value, has in each
        if is_number or has
    )
    return "|".join(found) or "none"
