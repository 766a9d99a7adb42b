"""Reads a sweep file in the format of Weights & Biases, without their server."""

import itertools
import os
import re
from pathlib import Path
from typing import Any

import yaml

from fedssl.errors import UsageError
from fedssl.options.layers import read_file
from fedssl.sweeps.parameters import MAX_RUNS, parameters_in

# A value for each of a sweep's parameters, by its flag.
Settings = dict[str, Any]

# A word of `command` that sets something, or that stands for a run's settings.
_NOT_THE_PROGRAM = re.compile(r"=|^\$\{args")
_VARIABLE = re.compile(r"\$\{envvar:(\w*)\}")
# What a file with missing keys or values of the wrong kind can raise.
_MALFORMED = KeyError, TypeError, ValueError, AttributeError, ArithmeticError, yaml.YAMLError


class SweepFile:
    """A sweep's definition. Making one reads the file, and refuses a malformed one in one line.

    Attributes:
        method: grid, random or bayes.
        parameters: What is swept, by flag.
        run_cap: The most runs; 0 if the file sets no limit.
        maximises: Whether a higher metric is better.
        fixed: The flags in its `command`.
        metric: The name of its metric, if it has one.
        target: The value of that metric at which the sweep starts no more runs, if any.
        stopping: The flags that its `early_terminate` comes to.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        read_file(path)  # refuses what is too large, too deep or not YAML
        try:
            sweep = yaml.safe_load(path.read_bytes())
            self.method, self.run_cap = str(sweep["method"]).lower(), int(sweep.get("run_cap") or 0)
            self.parameters = dict(parameters_in(sweep["parameters"]))
            goal = sweep.get("metric") or {}
            self.metric = str(goal.get("name", ""))
            self.target = None if goal.get("target") is None else float(goal["target"])
            direction = str(goal.get("goal", "minimize")).lower().replace("ise", "ize")
            self.maximises = {"maximize": True, "minimize": False}[direction]
            words = [str(word) for word in sweep.get("command") or ()]
            rule = sweep.get("early_terminate")
            self.stopping = self._halving_flags(rule) if rule else []
        except UsageError:
            raise
        except _MALFORMED as error:
            raise UsageError(
                f"{path} is no sweep ({error!r}): give it a method, and parameters with values or "
                "with min, max and a distribution, as in configs/sweeps/quick.yaml"
            ) from error
        if self.method not in ("grid", "random", "bayes"):
            raise UsageError(f"{path} has method {self.method}: use grid, random or bayes")
        if not self.metric and (self.method == "bayes" or self.stopping or self.target is not None):
            raise UsageError(
                f"{path} needs a metric for bayes, early_terminate or a target: give it one"
            )
        self.fixed = self._flags_in(words)

    def meets_target(self, summary: Settings) -> bool:
        """Returns whether the run with this summary is as good as the sweep's target asks."""
        if self.target is None or (value := summary.get(self.metric)) is None:
            return False
        return bool(value >= self.target if self.maximises else value <= self.target)

    def count(self, asked: int | None) -> int:
        """Returns the number of its runs, given `--count` if the user gave one."""
        count = asked or self.run_cap
        if self.method == "grid":
            count = len(self.grid(count or MAX_RUNS + 1))
        elif not count:
            raise UsageError(f"{self.path} is {self.method} and has no run_cap: give --count")
        if not 0 < count <= MAX_RUNS:
            raise UsageError(
                f"{self.path} must give 1 to {MAX_RUNS:,} runs: trim it, or set --count"
            )
        return count

    def grid(self, most: int) -> list[Settings]:
        """Returns the first so many combinations of the parameters' values."""
        try:
            points = itertools.product(*(each.grid() for each in self.parameters.values()))
            chosen = itertools.islice(points, min(most, MAX_RUNS + 1))
        except ValueError as error:
            raise UsageError(
                f"{self.path} has a parameter that a grid cannot use ({error}): give it values"
            ) from error
        return [dict(zip(self.parameters, values, strict=True)) for values in chosen]

    def _flags_in(self, command: list[str]) -> list[str]:
        """Returns the flags after the command's program, which here is always fedssl."""
        # Before its first flag, each word without a value starts the program, as in `env A=1 run`.
        start = itertools.takewhile(lambda word: not word.startswith("--"), command)
        program = [n for n, word in enumerate(start) if not _NOT_THE_PROGRAM.search(word)]
        flags: list[str] = []
        for word in command[program[-1] + 1 if program else 0 :]:
            word = _VARIABLE.sub(self._expand_variable, word)
            if word.startswith("${"):  # where an agent puts a run's own settings
                continue
            is_value = bool(flags) and flags[-1].startswith("--") and "=" not in flags[-1]
            lacks_hyphens = not is_value and re.match(r"\w[\w.+-]*=", word)
            flags.append(f"--{word}" if lacks_hyphens else word)
        return flags

    def _expand_variable(self, macro: re.Match[str]) -> str:
        if macro[1] not in os.environ:
            raise UsageError(f"{self.path} uses {macro[0]}, which is not set: export {macro[1]}")
        return os.environ[macro[1]]

    def _halving_flags(self, rule: dict[str, Any]) -> list[str]:
        """Returns the flags for the `Halving` callback that stops runs as W&B's hyperband does."""
        if str(rule["type"]).lower() != "hyperband" or not rule.keys() & {"min_iter", "max_iter"}:
            raise UsageError(
                f"early_terminate in {self.path} needs type: hyperband, and min_iter or max_iter"
            )
        eta = float(rule.get("eta", 3))
        brackets = None if "min_iter" in rule else int(rule["s"])
        first = rule["min_iter"] if brackets is None else max(rule["max_iter"] // eta**brackets, 1)
        arguments = {
            "monitor": self.metric,
            "mode": "max" if self.maximises else "min",
            "eta": eta,
            "first": first,
            "brackets": brackets,
            "strict": rule.get("strict", False),
        }
        return ["--callbacks+=Halving", *(f"--callbacks.{n}={v}" for n, v in arguments.items())]
