"""The objects that a configuration describes, made and checked before anything is written."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from lightning.pytorch import Callback, LightningModule

from fedssl.callbacks import (
    Geometry,
    HeadAccuracy,
    Measure,
    MutualInformation,
    Spectrum,
    TemperatureDynamics,
)
from fedssl.callbacks.final import MeasureOnEarlyStop
from fedssl.callbacks.guard import FiniteWeights
from fedssl.callbacks.pooled_rounds import PooledRounds
from fedssl.callbacks.report_samples import ReportSamples
from fedssl.config.flags import Config
from fedssl.data.sources import BUILT_IN
from fedssl.errors import UsageError
from fedssl.federation import Federation, Pooled
from fedssl.federation.precision import resolve_precision
from fedssl.federation.privacy import Private
from fedssl.models.export import load_encoder
from fedssl.run.options import RunOptions
from fedssl.seeding import check_seed, seeded
from fedssl.storage import RunFolder


def make_parts(config: Config) -> dict[str, Any]:
    """The arguments of a `Federation` that are objects, but for the data."""
    parts = {n: config.make(n) for n in ("method", "partition", "algorithm", "server", "views")}
    return parts | {"privacy": config.make("privacy") if config.is_changed("privacy") else None}


def absolute_paths(config: Config) -> dict[str, str]:
    """Of the flags that name a file or folder to read."""
    sources = ("data.source", "data.public_source", "data.proxy")
    flags = [flag for flag in sources if config[flag] not in (None, *BUILT_IN)]
    flags += ["encoder"] * bool(config.start)
    return {flag: str(Path(config[flag]).expanduser().resolve()) for flag in flags}


class Experiment:
    """A module to fit, its data module if it is pooled, and its measuring callbacks."""

    def __init__(
        self, config: Config, options: RunOptions, device_type: str, folder: RunFolder
    ) -> None:
        self.config, self.options, self.device_type = config, options, device_type
        self.folder = folder
        check_seed("seed", config["seed"])
        # The cheap parts come first, so that a mistake in them does not wait for the data.
        with seeded(config["seed"], "constructors"):
            parts = make_parts(config)
            if parts["privacy"] and options.centralized:
                raise UsageError("--privacy protects clients, and --centralized has none: drop one")
            self.callbacks = self._make_callbacks()
            if config.start and not config["data.image_size"]:
                config.given["data.image_size"] = load_encoder(config.start).image_size
            self.federation = self.make_federation(parts)
        self.data = self.federation.data
        algorithm = self.federation.algorithm
        if isinstance(algorithm, Private):
            algorithm.update_noise(options.rounds)  # refuses a budget that cannot be met
        self.needs_horizon = algorithm.needs_horizon and not options.centralized
        self.module: LightningModule = self.federation
        self.pooled: Pooled | None = None
        if options.centralized:
            with seeded(config["seed"], "constructors"):
                self.module = config.make("method")
            self.pooled = Pooled.matching(self.federation)
        self._settle_automatic_options()

    def make_federation(self, parts: dict[str, Any]) -> Federation:
        data = self.config.make("data")
        return self.config.make("federation", data=data, client_folder=self.folder.clients, **parts)

    def make_measures(self) -> list[Callback]:
        config = self.config
        labels = {"labels": config["probe.labels"], "hidden_labels": config["probe.hidden_labels"]}
        return [
            *(config.make("probe"), config.make("knn", **labels), HeadAccuracy()),
            *(config.make("rank"), TemperatureDynamics()),
            *(MutualInformation(), Geometry(), Spectrum()),
            *([ReportSamples(self.folder.exhibits)] if self.options.report else []),
        ]

    def identity(self) -> dict[str, Any]:
        """What a resumed run must have in common with this one."""
        return {
            "config": self.config.values(),
            "data_fingerprint": self.data.fingerprint(),
            "assignment": zlib.crc32(np.concatenate(self.federation.assignment.members).tobytes()),
        }

    def seeds(self) -> dict[str, Any]:
        seed, partition = self.config["seed"], self.config.values().get("partition.seed")
        return {
            "run": seed,
            "partition": seed if partition is None else partition,
            "data": self.config["data.seed"],
        }

    def _make_callbacks(self) -> list[Callback]:
        config = self.config
        callbacks = [
            FiniteWeights(),
            *([PooledRounds()] if self.options.centralized else []),
            *self.make_measures(),
            *config.make_callbacks(),
            MeasureOnEarlyStop(),
        ]
        for callback in callbacks:
            if isinstance(callback, Measure):
                callback.every = callback.every or self.options.eval_every
        return callbacks

    def _settle_automatic_options(self) -> None:
        """So that the stored config repeats the run from any folder and machine."""
        given = self.config.given
        given |= absolute_paths(self.config)
        given["data.image_size"] = self.data.image_size
        given["clients_per_round"] = self.federation.clients_per_round
        given["precision"] = resolve_precision(self.config["precision"], self.device_type)
