"""What several commands share: opening a stored model, and reading images as its own were read."""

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
from fedssl.run.parts import make_data
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE
from fedssl.storage import RunFolder, RunRecord
from fedssl.storage.migrations.model_files import upgrade_reading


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


class StoredModel:
    """The model that a command was pointed at: a run, its `best/`, or a model's file.

    Attributes:
        name: The path as the user gave it.
        model_folder: The folder that holds the model's files.
        folder: The folder of its run. For a model outside any run, that is `model_folder`.
    """

    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(name).expanduser()
        self.model_folder = self.path if self.path.is_dir() else self.path.parent
        parent = RunFolder(self.model_folder.parent)
        is_best = parent.best == self.model_folder and parent.summary.is_file()
        self.folder = parent if is_best else RunFolder(self.model_folder)

    @cached_property
    def flags(self) -> Layer:
        """The stored flags of its run; none if it is in no run."""
        return self.folder.read_flags() if self.folder.summary.is_file() else {}

    @property
    def inherited_flags(self) -> Layer:
        """The flags of its run that a refit or a distillation takes over."""
        return {flag: text for flag, text in self.flags.items() if is_inherited(flag)}

    def was_trained_on(self, source: str) -> bool:
        return self.flags.get("data.source") in (source, str(Path(source).expanduser().resolve()))

    def load(self) -> tuple[Encoder, Classifier | None]:
        """Returns the classifier's encoder and the classifier, or the run's encoder and None."""
        path = self.path
        is_classifier = path.is_file() and "classes" in read_metadata(path, ENCODER_FILE)
        if is_classifier or (path / CLASSIFIER_FILE).exists():
            return (classifier := load_classifier(path)).encoder, classifier
        return load_encoder(path), None

    def data_config(self, encoder: Encoder, layers: list[Layer], starts: tuple[str, ...]) -> Config:
        """Returns the settings of the run's own data, or of another source that the layers name.

        It imports no class of the user's that the run names, and downloads nothing unasked.

        Args:
            encoder: The model's encoder, which tells how to read another source.
            layers: The user's flags, which override the run's.
            starts: The run's flags are taken if they start with one of these.
        """
        source = merged(layers).get("data.source")
        if source and not self.was_trained_on(source):
            return parse([reading_flags(encoder), *layers])
        if not self.flags:
            raise UsageError(f"{self.name} does not say what it was trained on: give --data.source")
        if "." in self.flags.get("partition", ""):
            starts = tuple(start for start in starts if start != "partition")
        stored = merged([self.flags], starts)
        base = {f: text for f, text in stored.items() if THINS_TRAINING not in marks_of(f)}
        return parse([base | {"data.download": "false"}, *layers])

    def warn_of_seen_images(self, source: str, data: ImageData) -> None:
        """Prints a warning if the encoder may have been trained on this data's test images."""
        if not self.was_trained_on(source) or self.folder.sites.exists():
            print("This may not be the run's own split, so its encoder may have seen test images.")
        elif RunRecord(self.folder.path).summary["data_fingerprint"] != data.fingerprint():
            print(
                "Warning: the images or splits have changed, so test images may have been "
                "trained on."
            )


def reading_flags(encoder: Encoder) -> Layer:
    """Returns the flags that read any images as this encoder's training images were read."""
    options = dict(encoder.reading)
    if encoder.takes_pictures:
        shape = {"image_size": encoder.image_size, "channels": encoder.channels}
        options = shape | upgrade_reading(options)
    return {f"data.{name}": json.dumps(value).strip('"') for name, value in options.items()}


def move_to_device(encoder: Encoder, config: Config) -> Encoder:
    """Moves the encoder to the chosen device, and refuses flags that give it another input."""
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
    """Returns the model's outputs and the labels of a split's labelled images, up to `limit`."""
    return Features(model, data).labelled(split, labelled_rows(data, split, limit=limit))


def open_whole_source(config: Config) -> Source:
    """Opens `--data.source` with only the splits that it comes with, and draws no others."""
    root = Path(config["data.root"]).expanduser()
    # No labels are needed, so a folder of masks is left out and not refused.
    hints = Hints(config["data.sites"], config["data.encoding"], group="none", has_targets=True)
    source = open_source(config["data.source"], root, config["data.download"], hints)
    if not config["data.shape"] and (shapes := shapes_of_arrays(source.splits["train"].items)):
        source.notes.append(note_on_pictures_made_of(shapes))
    return source


def read_and_partition(config: Config) -> tuple[ImageData, Assignment]:
    """Returns the data, and which client holds which images.

    Small data gets fewer clients than the default, unless the user chose their number.
    """
    partition = config.make("partition")
    data = make_data(config)
    if "partition.clients" not in config.given:
        partition.clients = min(partition.clients, len(data.train) // 2)
    return data, partition(data.train, config["seed"])
