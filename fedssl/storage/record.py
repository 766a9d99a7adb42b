"""Reads a run from its folder, without importing torch or any class that the run names."""

import itertools
import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedssl.errors import UsageError
from fedssl.runtime.files import check_format
from fedssl.storage.evaluations import Evaluation, read_evaluations
from fedssl.storage.folder import RunFolder
from fedssl.storage.metrics import Row, add_costs
from fedssl.storage.migrations.comparing import lacks_totals
from fedssl.storage.migrations.run_options import FORMAT_VERSION, upgrade_options


class RunRecord:
    """A finished or paused run, as its folder has it.

    Args:
        path: The run's folder, which must have a `summary.json`.

    Attributes:
        folder: The run's files.
        config: Every option, under its flag's name.
        summary: The entries of `summary.json`, such as the last value of each metric.
    """

    def __init__(self, path: str | Path) -> None:
        self.folder = folder = RunFolder(path)
        if not folder.summary.is_file():
            raise UsageError(f"{path} holds no summary.json: give the folder of a run")
        try:
            self.summary: dict[str, Any] = json.loads(folder.summary.read_bytes())
            check_format(folder.summary, self.summary, FORMAT_VERSION)
        except UsageError:
            raise
        except (OSError, ValueError, AttributeError) as error:
            raise UsageError(f"{folder.summary} is damaged ({error}): restore it") from error
        self.config = read_options(folder.config)

    @cached_property
    def rows(self) -> list[Row]:
        """The rows of `metrics.csv` up to the summary's round. A killed run may have more."""
        return [row for row in self.folder.metrics.read() if row["round"] <= self.summary["round"]]

    @cached_property
    def costs(self) -> list[Row]:
        """For each of `rows`, the total images, bytes and seconds up to its round."""
        return list(itertools.accumulate([{}, *self.rows], add_costs))[1:]

    @cached_property
    def evaluated(self) -> dict[str, Evaluation]:
        """The evaluation that `fedssl evaluate` stored for each metric.

        One is left out if the run has trained since, or if its own summary has that metric.
        """
        return {
            metric: each
            for each in read_evaluations(self.folder.evaluations).values()
            for metric in each.trained
            if each.round == self.summary["round"] and metric not in self.summary
        }

    @cached_property
    def results(self) -> dict[str, float]:
        """Every number that is known of it: last values, totals and evaluations."""
        numbers = {name: v for name, v in self.summary.items() if isinstance(v, int | float)}
        totals = self.costs[-1] if lacks_totals(self.summary) and self.costs else {}
        return totals | {name: e.trained[name] for name, e in self.evaluated.items()} | numbers

    @property
    def is_finished(self) -> bool:
        """Whether it has done all its rounds, or a callback has stopped it for good."""
        return self.summary["round"] >= self.config["rounds"] or "stopped_by" in self.summary

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rounds at which a metric was measured, and its values there."""
        rows = [row for row in self.rows if metric in row]
        return np.array([row["round"] for row in rows]), np.array([row[metric] for row in rows])


def runs_under(path: str) -> list[Path]:
    """Returns the folder of every run at or under a path, such as a sweep's; none for a file."""
    folder = Path(path).expanduser()
    if folder.is_file():  # as a shell's * may bring
        return []
    folders = [summary.parent for summary in sorted(folder.rglob("summary.json"))]
    # A run may keep its best round in a folder of its own.
    if runs := [run for run in folders if run == folder or run.parent not in folders]:
        return runs
    raise UsageError(f"{path} holds no run: give folders that have a summary.json")


def read_options(path: Path) -> dict[str, Any]:
    """Returns the typed options in a run's `config.yaml` by their flags, in today's format."""
    try:
        return upgrade_options(_flatten(yaml.safe_load(path.read_bytes())))
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is missing or damaged ({error}): restore it") from error


def _flatten(tree: dict[str, Any]) -> dict[str, Any]:
    """Returns a nested config with dotted names. A `class_path` is the value of its prefix."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}".removesuffix(".class_path"): v for key, v in value.items()}
        else:
            flat[name] = value
    return flat
