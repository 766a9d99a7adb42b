"""`evaluations.json`: what `fedssl evaluate` found, for `fedssl compare` to show."""

import itertools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedssl.runtime.files import read_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """One kind of evaluation, of a run's encoder after `round` rounds and of an untrained one."""

    round: int
    settings: dict[str, Any]
    trained: dict[str, float]
    untrained: dict[str, float]


def read_evaluations(path: Path) -> dict[str, Evaluation]:
    def make(**stored: Any) -> dict[str, Evaluation]:
        return {name: Evaluation(**fields) for name, fields in stored.items()}

    return read_json(path, FORMAT_VERSION, make, "delete it, and evaluate again")


def store_evaluation(path: Path, name: str, evaluation: Evaluation) -> None:
    """An earlier one of this name stays, with a number after it, and comes first."""
    evaluations = read_evaluations(path)
    if earlier := evaluations.pop(name, None):
        numbered = (f"{name} {number}" for number in itertools.count(1))
        evaluations[next(key for key in numbered if key not in evaluations)] = earlier
    evaluations = {key: each for key, each in evaluations.items() if each != evaluation}
    evaluations[name] = evaluation
    stored = {name: asdict(each) for name, each in evaluations.items()}
    write_json(path, stored, FORMAT_VERSION, indent=2)
