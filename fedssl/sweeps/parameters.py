"""The parameters of a W&B sweep file, each a `Choice` or a `Number`.

Optuna does not search their values directly. It searches each one's `space`, whose points are
indices or quantiles, and `value_at` turns a point into the flag's value.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from optuna.distributions import CategoricalDistribution, FloatDistribution
from scipy import stats

from fedssl.errors import UsageError

MAX_RUNS = 10_000
# The bounds of a log_uniform are exponents. Positive bounds beyond these were meant as values.
_SMALLEST_EXPONENT, _LARGEST_EXPONENT = 0.2, 15
_QUANTILES = FloatDistribution(1e-12, 1 - 1e-12)

# One parameter as the file has it, such as {"min": 0, "max": 1}.
Spec = dict[str, Any]


class Choice:
    """A parameter with listed values. A point is an index, or with `probabilities` a quantile."""

    def __init__(self, spec: Spec) -> None:
        self.values = spec.get("values", [spec.get("value")])
        if not isinstance(self.values, list) or not self.values:
            raise TypeError(f"values {self.values!r} is no list of them")
        indices, chances = range(len(self.values)), spec.get("probabilities")
        self.distribution = chances and stats.rv_discrete(values=(indices, chances))
        self.space = _QUANTILES if self.distribution else CategoricalDistribution(indices)

    def value_at(self, point: Any) -> Any:
        return self.values[int(self.distribution.ppf(point)) if self.distribution else point]

    def point_of(self, value: Any) -> Any:
        """Returns a point that gives this value, or None if the parameter never takes it."""
        spellings = list(map(_normalised, self.values))
        if _normalised(value) not in spellings:
            return None
        index = spellings.index(_normalised(value))
        return (
            self.distribution.cdf(index) - self.distribution.pmf(index) / 2
            if self.distribution
            else index
        )

    def grid(self) -> Sequence[Any]:
        return self.values


class Number:
    """A parameter that is drawn from one of W&B's distributions. A point is a quantile of it.

    Attributes:
        kind: W&B's name for the distribution, such as "log_uniform_values".
        distribution: The same in SciPy, before any rounding.
        step: What a value is rounded to a multiple of; 0 for no rounding.
    """

    space = _QUANTILES

    def __init__(self, spec: Spec) -> None:
        has_integer_bounds = isinstance(spec.get("min"), int) and isinstance(spec.get("max"), int)
        self.spec = spec
        self.kind = spec.get("distribution", "int_uniform" if has_integer_bounds else "uniform")
        defaults = {"min": "nan", "max": "nan", "mu": 0, "sigma": 1, "a": 1, "b": 1, "q": 1}
        # YAML reads 1e-5 as text.
        low, high, mu, sigma, a, b, q = (float(spec.get(key, v)) for key, v in defaults.items())
        are_exponents = low <= 0 or (low >= _SMALLEST_EXPONENT and 1 < high <= _LARGEST_EXPONENT)
        if self.kind.endswith("log_uniform") and not are_exponents and not math.isnan(low + high):
            raise UsageError(
                f"a sweep's {self.kind} takes exponents of e as its min and max, which {low:g} and "
                f"{high:g} hardly are: use {self.kind}_values"
            )
        if high == low:  # scipy takes no empty range
            high = math.nextafter(low, math.inf)
        distributions = {
            "int_uniform": lambda: stats.randint(int(low), int(high) + 1),
            "uniform": lambda: stats.uniform(low, high - low),
            "log_uniform": lambda: stats.loguniform(math.exp(low), math.exp(high)),
            "log_uniform_values": lambda: stats.loguniform(low, high),
            "inv_log_uniform": lambda: stats.loguniform(math.exp(-high), math.exp(-low)),
            "inv_log_uniform_values": lambda: stats.loguniform(low, high),
            "normal": lambda: stats.norm(mu, sigma),
            "log_normal": lambda: stats.lognorm(sigma, scale=math.exp(mu)),
            "beta": lambda: stats.beta(a, b),
        }
        self.distribution = distributions[self.kind.removeprefix("q_")]()
        self.step = q if self.kind.startswith("q_") else int(self.kind == "int_uniform")
        if math.isnan(self.distribution.median()) or not q > 0:
            raise ValueError(f"{spec} has no values")

    def value_at(self, point: Any) -> Any:
        value = float(self.distribution.ppf(point))
        return round(round(value / self.step) * self.step, 12) if self.step else value

    def point_of(self, value: Any) -> Any:
        """Returns a point that gives this value, or None if the parameter never takes it."""
        (low, high), half = self.distribution.support(), self.step / 2
        if not isinstance(value, int | float) or not low - half <= value <= high + half:
            return None
        return float(
            self.distribution.cdf([value - half, value + half]).mean().clip(1e-12, 1 - 1e-12)
        )

    def grid(self) -> Sequence[Any]:
        """Returns every value that it can take, and raises a `ValueError` if it is continuous."""
        if self.kind not in ("int_uniform", "q_uniform"):
            raise ValueError(f"{self.spec} is continuous")
        low, high = (end.item() for end in self.distribution.support())
        steps = range(int((high - low) / self.step + 1e-9) + 1)[: MAX_RUNS + 1]
        return [round(low + step * self.step, 12) for step in steps]


def parameters_in(tree: Spec, prefix: str = "") -> Iterator[tuple[str, Choice | Number]]:
    """Yields each parameter of a file's nested `parameters`, with the dotted name of its flag."""
    for name, spec in tree.items():
        if "parameters" in spec:
            yield from parameters_in(spec["parameters"], f"{prefix}{name}.")
        elif "value" in spec or "values" in spec:
            yield f"{prefix}{name}", Choice(spec)
        else:
            yield f"{prefix}{name}", Number(spec)


def _normalised(value: Any) -> object:
    """Returns a value as a float or in lower case, so that 1, 1.0 and "1" compare as equal."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return str(value).lower()
