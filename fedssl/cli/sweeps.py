"""W&B's grid and random sweep files, expanded without its server."""

import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedssl.errors import UsageError
from fedssl.options.layers import read_file
from fedssl.runtime.seeding import stream

MAX_RUNS = 10_000


class SweepFile:
    """A sweep's definition.

    Attributes:
        fixed: The flags in its `command`.
        metric: The name of its metric, if it has one.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        read_file(path)  # refuses what is too large, too deep or not YAML
        try:
            sweep = yaml.safe_load(path.read_bytes())
            self.method, self.run_cap = str(sweep["method"]).lower(), sweep.get("run_cap")
            self.parameters = dict(_leaves(sweep["parameters"]))
            goal = sweep.get("metric") or {}
            self.metric = str(goal.get("name", ""))
            self.maximises = goal.get("goal") == "maximize"
            words = [str(word) for word in sweep.get("command") or ()]
            self.run_cap = self.run_cap and int(self.run_cap)
        except (KeyError, TypeError, ValueError, AttributeError, yaml.YAMLError) as error:
            raise UsageError(
                f"{path} is no sweep ({error!r}): give it a method and parameters, as in "
                "configs/sweeps/quick.yaml"
            ) from error
        if self.method not in ("grid", "random"):
            raise UsageError(f"{path} has method {self.method}: use grid or random, or wandb agent")
        # What comes before the first flag starts the program, and here that is always fedssl.
        flags = itertools.dropwhile(lambda word: not word.startswith("--"), words)
        self.fixed = [word for word in flags if not word.startswith("${")]

    def settings(self, count: int | None, seed: int) -> list[dict[str, Any]]:
        """PlannedRun k is the same whatever the count."""
        count = count or self.run_cap
        if self.method == "random" and not count:
            raise UsageError(f"{self.path} is random and has no run_cap: give --count")
        try:
            if self.method == "grid":
                axes = [_grid(spec) for spec in self.parameters.values()]
                draws: Iterator[Any] = itertools.product(*axes)
            else:
                draws = (
                    [_draw(spec, stream(seed, name, k)) for name, spec in self.parameters.items()]
                    for k in itertools.count()
                )
            chosen = list(itertools.islice(draws, min(count or MAX_RUNS + 1, MAX_RUNS + 1)))
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise UsageError(
                f"{self.path} has a parameter that a {self.method} sweep cannot use ({error}): "
                "give it values, or min, max and a distribution"
            ) from error
        if not 0 < len(chosen) <= MAX_RUNS:
            raise UsageError(
                f"{self.path} must give 1 to {MAX_RUNS:,} runs: trim it, or set --count"
            )
        return [dict(zip(self.parameters, values, strict=True)) for values in chosen]


def _leaves(parameters: dict[str, Any], above: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    for name, spec in parameters.items():
        if "parameters" in spec:
            yield from _leaves(spec["parameters"], f"{above}{name}.")
        else:
            yield f"{above}{name}", dict(spec)


def _distribution(spec: dict[str, Any]) -> str:
    is_whole = isinstance(spec.get("min"), int) and isinstance(spec.get("max"), int)
    return spec.get("distribution", "int_uniform" if is_whole else "uniform")


def _grid(spec: dict[str, Any]) -> Any:
    if "value" in spec or "values" in spec:
        values = spec.get("values", [spec.get("value")])
        if not isinstance(values, list):
            raise TypeError(f"values {values!r} is no list")
        return values
    if _distribution(spec) == "int_uniform":
        whole = range(spec["min"], spec["max"] + 1)
        return whole[: MAX_RUNS + 1]
    if _distribution(spec) == "q_uniform":
        low, high, q = (float(spec.get(key, 1)) for key in ("min", "max", "q"))
        steps = range(int((high - low) / q + 1e-9) + 1)[: MAX_RUNS + 1]
        return [round(low + step * q, 12) for step in steps]
    raise ValueError(f"{spec} is continuous")


def _draw(spec: dict[str, Any], rng: np.random.Generator) -> Any:
    if "value" in spec or "values" in spec:
        values = _grid(spec)
        return values[rng.choice(len(values), p=spec.get("probabilities"))]
    name = _distribution(spec)
    kind = name.removeprefix("q_")
    # YAML reads 1e-5 as text.
    low, high, mu, sigma, q = (
        float(spec.get(key, default))
        for key, default in {"min": "nan", "max": "nan", "mu": 0, "sigma": 1, "q": 1}.items()
    )
    draws = {
        "int_uniform": lambda: int(rng.integers(int(low), int(high), endpoint=True)),
        "uniform": lambda: rng.uniform(low, high),
        "log_uniform": lambda: math.exp(rng.uniform(low, high)),
        "log_uniform_values": lambda: math.exp(rng.uniform(math.log(low), math.log(high))),
        "inv_log_uniform": lambda: math.exp(-rng.uniform(low, high)),
        "inv_log_uniform_values": lambda: math.exp(rng.uniform(math.log(low), math.log(high))),
        "normal": lambda: rng.normal(mu, sigma),
        "log_normal": lambda: math.exp(rng.normal(mu, sigma)),
    }
    value = draws[kind]()
    return value if kind == name else round(round(value / q) * q, 12)
