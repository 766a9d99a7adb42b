"""Where each file of a run lies in its folder, and how the main ones are read and written.

A refit is a run that only fits a new head on an earlier run's encoder.
"""

import math
import platform
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from filelock import FileLock, Timeout

from fedssl.errors import UsageError
from fedssl.options.layers import Layer, read_file
from fedssl.runtime.files import (
    CLASSIFIER_FILE,
    ENCODER_FILE,
    SPLIT_FILE,
    check_format,
    read_json,
    replacing,
    write_json,
)
from fedssl.storage.metrics import MetricsTable
from fedssl.storage.migrations.run_options import FORMAT_VERSION, format_of, upgrade_layer
from fedssl.version import __version__

if TYPE_CHECKING:
    from torch import nn

_LEDGERS = "ledgers.json"


class RunFolder:
    """The paths of one run's files. Making it touches nothing on the disk.

    Args:
        path: The folder; by default a new one under `runs/`.

    Attributes:
        clients: The folder of what each simulated client keeps between rounds.
        split: Which image is in which split.
        start: The trained encoder that the run began with, or the one that a refit chose.
        other_encoders: The encoders that a refit tried and did not choose.
        earlier: Which classifier and pretrained encoder a refit was made from.
        changes: How a refit's classifier differs from the one before it.
        scores: The classifier's scores for each class or target.
        doubts: The labels that are probably wrong, as a head fitted on the others contradicts them.
        best: The folder of the best round's encoder and classifier.
        choice: Which round that is, and by which metric.
        site_table: What each site gained by joining.
        report_data: The sample images and other arrays that the report draws.
        evaluations: The results that `fedssl evaluate` has stored.
        sites: The names of a deployment's sites. Only a deployed run has it.
        ledger: How much of the privacy budget is spent.
        bare_report: The report without any image of the data.
        metrics: The table of metrics, with a row for each round.
    """

    def __init__(self, path: str | Path | None = None) -> None:
        fresh = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
        self.path = Path(path or fresh).expanduser()
        self.config = self.path / "config.yaml"
        self.summary = self.path / "summary.json"
        self.checkpoint = self.path / "last.ckpt"
        self.lock = self.path / ".lock"
        self.clients = self.path / "clients"
        self.encoder = self.path / ENCODER_FILE
        self.classifier = self.path / CLASSIFIER_FILE
        self.split = self.path / SPLIT_FILE
        self.start = self.path / "start.safetensors"
        self.other_encoders = self.path / "other_encoders"
        self.changes = self.path / "changes.csv"
        self.earlier = self.path / "earlier.json"
        self.scores = self.path / "scores.json"
        self.doubts = self.path / "doubts.csv"
        self.best = self.path / "best"
        self.choice = self.best / "choice.json"
        self.site_table = self.path / "sites.csv"
        self.report_data = self.path / "exhibits.safetensors"
        self.evaluations = self.path / "evaluations.json"
        self.sites = self.path / "sites.json"
        self.ledger = self.path / "spent.json"
        self.report = self.path / "report.html"
        self.bare_report = self.path / "report-without-images.html"
        self.metrics = MetricsTable(self.path / "metrics.csv")

    @property
    def site_ledgers(self) -> Path:
        """The folder of the simulated sites' records of which labels have been in secure sums.

        Only a run with secure aggregation has such records. A refit or a distillation uses the
        folder of the run that it was made from.
        """
        named: dict = read_json(self.path / _LEDGERS, FORMAT_VERSION, dict, "delete it")
        return Path(named.get("folder", self.path / "ledgers"))

    def share_site_ledgers(self, other: "RunFolder") -> None:
        """Makes `site_ledgers` name those of the other run."""
        folder = str(other.site_ledgers.resolve())
        write_json(self.path / _LEDGERS, {"folder": folder}, FORMAT_VERSION)

    def discard_refit(self) -> None:
        """Deletes what a refit wrote before it was refused, so that the folder is free again."""
        encoders = self.encoder, self.start, *self.other_encoders.glob("*.safetensors")
        for file in (self.config, self.split, self.earlier, self.path / _LEDGERS, *encoders):
            file.unlink(missing_ok=True)

    def discard_start(self) -> None:
        """Deletes what a run wrote before it was refused at round 0, and so frees the folder."""
        for file in (self.config, self.split, self.metrics.path):
            file.unlink(missing_ok=True)

    def check_unused(self) -> None:
        """Raises a `UsageError` if a run has begun in the folder."""
        files = [self.config, self.summary, self.checkpoint, self.encoder, self.metrics.path]
        if any(file.exists() for file in files):
            raise UsageError(
                f"--out {self.path} already holds a run: choose another folder, "
                f"or go on with --resume {self.path}"
            )

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Makes the folder, and within the block keeps other processes from training in it."""
        lock = FileLock(self.lock, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UsageError(f"another process is training in {self.path}: stop it first") from None
        except OSError as error:
            raise UsageError(f"cannot write to {self.path} ({error}): change --out") from error
        try:
            yield
        finally:
            lock.release()

    def read_checkpoint(self) -> dict[str, Any] | None:
        """Returns the checkpoint, or None if the run was killed before it wrote one."""
        from fedssl.storage.checkpoints import AtomicCheckpointIO

        if not self.checkpoint.exists():
            if self.metrics.path.exists() and len(self.metrics.read()) > 1:
                raise UsageError(f"{self.checkpoint} is missing: restore it, or start a new run")
            return None
        checkpoint = AtomicCheckpointIO().load_checkpoint(self.checkpoint)
        check_format(
            self.checkpoint, checkpoint if isinstance(checkpoint, dict) else {}, FORMAT_VERSION
        )
        return checkpoint

    def read_choice(self) -> dict[str, Any]:
        """Returns the `round` in `best/`, with its `metric` and `value`; empty if none is."""
        return read_json(self.choice, FORMAT_VERSION, dict, "delete it")

    def read_flags(self, for_training: bool = False) -> Layer:
        """Returns the text of each flag in `config.yaml`, upgraded to the current format.

        Once the run has begun, `data.split` names this folder, so that its split is used again.

        Args:
            for_training: Whether the run is to go on, and not only to be read.
        """
        stored = read_file(self.config)
        check_format(self.config, {"format_version": format_of(stored)}, FORMAT_VERSION)
        has_begun = self.checkpoint.exists() or self.summary.exists()
        return upgrade_layer(stored, for_training) | (
            {"data.split": str(self.path)} if has_begun else {}
        )

    def set_classifier_aside(self, done: int) -> Iterator[str]:
        """Moves the classifier's files to `round-N/`, for N = `done`, and yields a line for each.

        It is for a run that resumes without fitting a classifier, where the old files would seem to
        belong to the later rounds.
        """
        self.metrics.forget(("classifier/", "sites/"))
        files = [self.classifier, self.site_table, self.scores, self.path / "heads"]
        for file in filter(Path.exists, files):
            (aside := self.path / f"round-{done}").mkdir(exist_ok=True)
            yield f"The earlier {file.name} is now {file.replace(aside / file.name)}."

    def write_config(self, options: Mapping[str, Any]) -> None:
        """Writes `config.yaml` from the nested options."""
        options = {**options, "format_version": FORMAT_VERSION}
        with replacing(self.config) as file:
            yaml.safe_dump(options, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def write_encoders(self, encoders: Mapping[str, "nn.Module"]) -> None:
        """Saves the first as the run's encoder. If there are several, all go in `encoders/` too."""
        from fedssl.models.export import save_encoder

        save_encoder(next(iter(encoders.values())), self.encoder)
        for name, encoder in encoders.items() if len(encoders) > 1 else ():
            (self.path / "encoders").mkdir(exist_ok=True)
            save_encoder(encoder, self.path / "encoders" / f"{name}.safetensors")

    def write_summary(self, facts: Mapping[str, Any]) -> None:
        """Writes `summary.json`, with the last value of each metric, the total costs and versions.

        `facts` are further entries, such as the fingerprint of the data.
        """
        # JSON has no spelling for NaN.
        metrics = {k: v if math.isfinite(v) else None for k, v in self.metrics.latest.items()}
        versions = {name: metadata.version(name) for name in ("torch", "lightning", "numpy")}
        summary = {
            **dict(sorted(metrics.items())),
            **self.metrics.totals,
            **facts,
            "versions": {"fedssl": __version__, "python": platform.python_version(), **versions},
        }
        write_json(self.summary, summary, FORMAT_VERSION, indent=2)
