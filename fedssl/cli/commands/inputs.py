"""The data that a command works on, and a finished encoder's features of it."""

import json
from pathlib import Path

from torch import nn

from fedssl.data import UNLABELLED, Assignment, ImageData, ImageSet
from fedssl.data.levels import Levels
from fedssl.errors import UsageError
from fedssl.evaluation import embed
from fedssl.evaluation.risk import Labelled
from fedssl.models import Encoder, load_encoder
from fedssl.models.classifier import Classifier, load_classifier
from fedssl.models.export import read_metadata
from fedssl.options.layers import Layer
from fedssl.options.limits import SEEDS, how_many
from fedssl.run.config import Config
from fedssl.run.describe import describe_data
from fedssl.runtime.files import CLASSIFIER_FILE, ENCODER_FILE
from fedssl.storage import RunFolder, RunRecord

_FOR_TRAINING = ("data.label_fraction", "data.keep", "data.keep_by", "data.proxy")


def config_for(run: str, encoder: Encoder, layers: list[Layer], groups: tuple[str, ...]) -> Config:
    """The run's own data, unless the layers name another. No class of the run's is imported."""
    named = [layer["data.source"] for layer in layers if "data.source" in layer]
    if not (stored := _stored_if_on(run, named[-1] if named else None)):
        if not named:
            raise UsageError(f"{run} does not say what it was trained on: give --data.source")
        return Config([as_trained(encoder), *layers])
    if "." in stored.get("partition", ""):
        groups = tuple(group for group in groups if group != "partition")
    base = {f: v for f, v in stored.items() if f.startswith(groups) and f not in _FOR_TRAINING}
    return Config([base | {"data.download": "false"}, *layers])


def as_trained(encoder: Encoder) -> Layer:
    """The flags that read any images as this encoder's training images were."""
    options = {"image_size": encoder.image_size, "channels": encoder.channels, "fit": "crop"}
    options |= encoder.reading
    return {f"data.{name}": json.dumps(value).strip('"') for name, value in options.items()}


def shipped_model(run: str) -> tuple[Encoder, Classifier | None]:
    """The classifier of a run or file and its encoder, or else only the run's encoder."""
    path = Path(run).expanduser()
    if (path / CLASSIFIER_FILE).exists() or (
        path.is_file() and "classes" in read_metadata(path, ENCODER_FILE)
    ):
        return (classifier := load_classifier(path)).encoder, classifier
    return load_encoder(path), None


def say_what_is_scored(run: str | None, config: Config, data: ImageData) -> None:
    print(*describe_data(data, config["data.source"]), sep="\n")
    if run is None:
        return
    folder = folder_of(run)
    if not is_own_source(run, config) or folder.sites.exists():
        print("This may not be the run's own split, so its encoder may have seen test images.")
    elif RunRecord(folder.path).summary["data_fingerprint"] != data.fingerprint():
        print(
            "Warning: the images or splits have changed, so test images may have been trained on."
        )


def is_own_source(run: str, config: Config) -> bool:
    return bool(_stored_if_on(run, config["data.source"]))


def folder_of(run: str) -> RunFolder:
    path = Path(run).expanduser()
    around = RunFolder((path := path if path.is_dir() else path.parent).parent)
    return around if around.best == path and around.summary.is_file() else RunFolder(path)


def _stored_if_on(run: str, source: str | None) -> Layer:
    """The run's options, if it has any, and if it trained on that source where one is given."""
    folder = folder_of(run)
    stored = folder.read_flags() if folder.summary.is_file() else {}
    spellings = source and (source, str(Path(source).expanduser().resolve()))
    return stored if not spellings or stored.get("data.source") in spellings else {}


def placed(encoder: Encoder, config: Config) -> Encoder:
    if Levels.parse(config["data.channels"], None).count != encoder.channels:
        raise UsageError(
            f"the encoder takes {encoder.channels} bands: give that many as --data.channels"
        )
    return encoder.to(config.make("hardware").device_type)


def labelled_features(encoder: nn.Module, images: ImageSet, limit: float | None = None) -> Labelled:
    rows = (images.labels != UNLABELLED).nonzero()[:, 0]
    rows = rows[: how_many(limit, len(rows))]
    features = embed(encoder, images.pixels, rows)
    return features, images.labels[rows].to(features.device)


def partitioned(config: Config) -> tuple[ImageData, Assignment]:
    """With fewer clients than the default, if the user chose none and the data is small."""
    SEEDS.check("seed", config["seed"])
    partition = config.make("partition")
    data = config.make("data")
    if "partition.clients" not in config.given:
        partition.clients = min(partition.clients, len(data.train) // 2)
    return data, partition(data.train, config["seed"])
