"""A run as its folder tells it. Reading one imports none of the classes that it names."""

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
from fedssl.storage.migrations.run_options import FORMAT_VERSION, upgrade_options


class RunRecord:
    """A finished or paused run.

    Attributes:
        config: Every option, under its flag's name.
        summary: The last value of each metric, and the run's facts.
    """

    def __init__(self, path: str | Path) -> None:
        self.folder = folder = RunFolder(path)
        if not folder.summary.is_file():
            raise UsageError(f"{path} holds no summary.json: give the folder of a run")
        try:
            self.summary: dict[str, Any] = json.loads(folder.summary.read_bytes())
            version = self.summary.get("format_version")
        except (OSError, ValueError, AttributeError) as error:
            raise UsageError(f"{folder.summary} is damaged ({error}): restore it") from error
        check_format(folder.summary, version, FORMAT_VERSION)
        self.config = read_options(folder.config)

    @cached_property
    def rows(self) -> list[Row]:
        """Up to the summary's round, which a killed run's table may pass."""
        return [row for row in self.folder.metrics.read() if row["round"] <= self.summary["round"]]

    @cached_property
    def costs(self) -> list[Row]:
        """For each of `rows`, the totals up to its round."""
        return list(itertools.accumulate([{}, *self.rows], add_costs))[1:]

    @cached_property
    def evaluated(self) -> dict[str, Evaluation]:
        """What `fedssl evaluate` stored, unless the run has trained since or measures it itself."""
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
        totals = self.costs[-1] if "total/images" not in numbers and self.costs else {}
        return totals | {name: e.trained[name] for name, e in self.evaluated.items()} | numbers

    @property
    def is_finished(self) -> bool:
        return self.summary["round"] >= self.config["rounds"] or "stopped_by" in self.summary

    def curve(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The rounds at which it was measured, and its values."""
        rows = [row for row in self.rows if metric in row]
        return np.array([row["round"] for row in rows]), np.array([row[metric] for row in rows])


def runs_under(path: str) -> list[Path]:
    """A folder of runs, such as a sweep's, stands for all of them."""
    folder = Path(path).expanduser()
    if folder.is_file():  # as a shell's * may bring
        return []
    found = [summary.parent for summary in sorted(folder.rglob("summary.json"))]
    # A run may keep its best round in a folder of its own.
    if runs := [run for run in found if run == folder or run.parent not in found]:
        return runs
    raise UsageError(f"{path} holds no run: give folders that have a summary.json")


def read_options(path: Path) -> dict[str, Any]:
    """A run's `config.yaml`, with each option under its flag's name."""
    try:
        return upgrade_options(_flatten(yaml.safe_load(path.read_bytes())))
    except (OSError, ValueError, AttributeError, yaml.YAMLError) as error:
        raise UsageError(f"{path} is missing or damaged ({error}): restore it") from error


def _flatten(tree: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= {f"{name}.{key}".removesuffix(".class_path"): v for key, v in value.items()}
        else:
            flat[name] = value
    return flat
