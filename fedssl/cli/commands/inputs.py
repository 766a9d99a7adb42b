"""The model and the data that a command works on."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import nn

from fedssl.cli.commands.base import Command
from fedssl.data import Assignment, ImageData
from fedssl.data.arrays import note_on_pictures_made_of, shapes_of_arrays
from fedssl.data.sources import Hints, Source, open_source
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features, labelled_rows
from fedssl.evaluation.risk import Labelled
from fedssl.models import Encoder, load_encoder
from fedssl.models.classifier import Classifier, load_classifier
from fedssl.models.export import read_metadata
from fedssl.models.own_encoder import supplying
from fedssl.options.layers import Layer, merged
from fedssl.options.marks import THINS_TRAINING
from fedssl.options.sizes import shape_text
from fedssl.run.config import Config
from fedssl.run.flags import is_inherited, marks_of
from fedssl.run.parsing import parse
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE
from fedssl.storage import RunFolder, RunRecord


@dataclass
class ModelCommand(Command):
    """A command that opens a run's model.

    Args:
        encoder: For a run with an encoder of your own, the function that makes the module, as
            my_module.make. No file makes a command import code.
    """

    encoder: str | None = None

    def execute(self, paths: list[str], layers: list[Layer]) -> int:
        with supplying(self.encoder):
            return super().execute(paths, layers)


class Trained:
    """What a command was pointed at: a run, its `best/`, or a model's file.

    Attributes:
        beside: The folder that holds the model.
        folder: That of its run, if it is in one.
    """

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).expanduser()
        self.beside = self.path if self.path.is_dir() else self.path.parent
        around = RunFolder(self.beside.parent)
        is_best = around.best == self.beside and around.summary.is_file()
        self.folder = around if is_best else RunFolder(self.beside)

    @cached_property
    def flags(self) -> Layer:
        """Those of its run, or none."""
        return self.folder.read_flags() if self.folder.summary.is_file() else {}

    @property
    def inherited_flags(self) -> Layer:
        """The flags of its run that a refit or a distillation takes over."""
        return {flag: text for flag, text in self.flags.items() if is_inherited(flag)}

    def is_from(self, source: str) -> bool:
        return self.flags.get("data.source") in (source, str(Path(source).expanduser().resolve()))

    def shipped(self) -> tuple[Encoder, Classifier | None]:
        """Its classifier and that one's encoder, or else only the run's encoder."""
        path = self.path
        is_classifier = path.is_file() and "classes" in read_metadata(path, ENCODER_FILE)
        if is_classifier or (path / CLASSIFIER_FILE).exists():
            return (classifier := load_classifier(path)).encoder, classifier
        return load_encoder(path), None

    def config(self, encoder: Encoder, layers: list[Layer], groups: tuple[str, ...]) -> Config:
        """The run's own data, unless the layers name another. No class of the run's is imported."""
        source = merged(layers).get("data.source")
        if source and not self.is_from(source):
            return parse([as_trained(encoder), *layers])
        if not self.flags:
            raise UsageError(f"{self.name} does not say what it was trained on: give --data.source")
        if "." in self.flags.get("partition", ""):
            groups = tuple(group for group in groups if group != "partition")
        stored = merged([self.flags], groups)
        base = {f: text for f, text in stored.items() if THINS_TRAINING not in marks_of(f)}
        return parse([base | {"data.download": "false"}, *layers])

    def warn_of_seen_images(self, source: str, data: ImageData) -> None:
        if not self.is_from(source) or self.folder.sites.exists():
            print("This may not be the run's own split, so its encoder may have seen test images.")
        elif RunRecord(self.folder.path).summary["data_fingerprint"] != data.fingerprint():
            print(
                "Warning: the images or splits have changed, so test images may have been "
                "trained on."
            )


def as_trained(encoder: Encoder) -> Layer:
    """The flags that read any images as this encoder's training images were."""
    options = {"image_size": encoder.image_size, "channels": encoder.channels, "fit": "crop"}
    options = options | dict(encoder.reading) if encoder.takes_pictures else dict(encoder.reading)
    return {f"data.{name}": json.dumps(value).strip('"') for name, value in options.items()}


def placed(encoder: Encoder, config: Config) -> Encoder:
    if tuple(config["data.shape"] or ()) != tuple(encoder.reading.get("shape", ())):
        kind = "pictures" if encoder.takes_pictures else "arrays"
        raise UsageError(
            f"the encoder takes {kind} of {shape_text(encoder.input_shape)}: drop --data.shape"
        )
    if config.levels().count != encoder.channels:
        raise UsageError(
            f"the encoder takes {encoder.channels} bands: give that many as --data.channels"
        )
    return encoder.to(config.make("hardware").device_type)


def labelled_features(
    model: nn.Module, data: ImageData, split: str, limit: float | None = None
) -> Labelled:
    return Features(model, data).labelled(split, labelled_rows(data, split, limit=limit))


def source_of(config: Config) -> Source:
    """As it lies, for a command that holds nothing out."""
    root = Path(config["data.root"]).expanduser()
    # No labels are needed, so a folder of masks is left out and not refused.
    hints = Hints(config["data.sites"], config["data.encoding"], group="none", has_targets=True)
    source = open_source(config["data.source"], root, config["data.download"], hints)
    if not config["data.shape"] and (shapes := shapes_of_arrays(source.splits["train"].items)):
        source.notes.append(note_on_pictures_made_of(shapes))
    return source


def partitioned(config: Config) -> tuple[ImageData, Assignment]:
    """With fewer clients than the default, if the user chose none and the data is small."""
    partition = config.make("partition")
    data = config.make("data")
    if "partition.clients" not in config.given:
        partition.clients = min(partition.clients, len(data.train) // 2)
    return data, partition(data.train, config["seed"])
