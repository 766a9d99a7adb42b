"""Makes the objects of a run from its `Config`: a federation's parts, the data and the measures."""

from typing import Any

from lightning.pytorch import Callback

from fedssl import callbacks
from fedssl.data import ImageData
from fedssl.models.encoders import patch_size
from fedssl.run.config import Config


def make_parts(config: Config) -> dict[str, Any]:
    """Returns the arguments of a `Federation` that are objects, apart from the data."""
    names = ("method", "partition", "algorithm", "server", "compression", "views")
    parts = {name: config.make(name) for name in names}
    return parts | {"privacy": config.make("privacy") if config.is_changed("privacy") else None}


def make_data(config: Config) -> ImageData:
    """Reads the images, by default at the size that the encoder was trained at or can take."""
    if size := image_size_of(config):
        return config.make("data", image_size=size)
    if "data.size_multiple" in config.given:
        return config.make("data")
    return config.make("data", size_multiple=patch_size(config.origin.architecture))


def image_size_of(config: Config) -> Any:
    """Returns `--data.image_size`, or else for pictures that of a trained encoder, or None."""
    if config["data.image_size"] or config["data.shape"]:
        return config["data.image_size"]
    size = config.origin.image_size
    return list(size) if isinstance(size, tuple) else size


def make_classifier(config: Config) -> callbacks.FederatedClassifier:
    """Returns the callback that fits the run's classifier."""
    return config.make("classifier", task=config.make("task"), **_label_limits(config))


def make_measures(config: Config) -> list[Callback]:
    """Returns the callbacks that measure a run of `fedssl train` at each evaluation."""
    probe, knn = config.make("probe"), config.make("knn", **_label_limits(config))
    classifier, rank = make_classifier(config), config.make("rank")
    if not config.classes["adapter"].trains:  # the others only track how training goes
        return [probe, knn, classifier, rank]
    return [
        probe,
        knn,
        classifier,
        callbacks.HeadAccuracy(),
        rank,
        callbacks.TemperatureDynamics(),
        callbacks.TargetProgress(),
        callbacks.MutualInformation(),
        callbacks.Geometry(),
        callbacks.Spectrum(),
    ]


def _label_limits(config: Config) -> dict[str, Any]:
    """Returns the arguments that give an evaluation callback the same labels as the probe."""
    return {"labels": config["probe.labels"], "hidden_labels": config["probe.hidden_labels"]}
