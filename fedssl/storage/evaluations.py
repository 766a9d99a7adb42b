"""`evaluations.json`: what `fedssl evaluate` found, for `fedssl compare` to show."""

import itertools
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from fedssl.runtime.files import read_json, write_json

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """The figures of one kind of evaluation, such as a probe or fine-tuning.

    Attributes:
        round: The rounds that the run had trained when it was evaluated.
        settings: All else that the figures depend on.
        trained: The figures of the run's encoder, by metric.
        untrained: Those of the same architecture with random weights.
    """

    round: int
    settings: dict[str, Any]
    trained: dict[str, float]
    untrained: dict[str, float]


def read_evaluations(path: Path) -> dict[str, Evaluation]:
    """Returns the stored evaluations by name, in the order of storing; none without the file."""

    def make(**stored: Any) -> dict[str, Evaluation]:
        return {name: Evaluation(**fields) for name, fields in stored.items()}

    return read_json(path, FORMAT_VERSION, make, "delete it, and evaluate again")


def store_evaluation(path: Path, name: str, evaluation: Evaluation) -> None:
    """Adds an evaluation as the last. An earlier one of this name stays, with a number added."""
    evaluations = read_evaluations(path)
    if earlier := evaluations.pop(name, None):
        numbered = (f"{name} {number}" for number in itertools.count(1))
        evaluations[next(key for key in numbered if key not in evaluations)] = earlier
    evaluations = {key: each for key, each in evaluations.items() if each != evaluation}
    evaluations[name] = evaluation
    stored = {name: asdict(each) for name, each in evaluations.items()}
    write_json(path, stored, FORMAT_VERSION, indent=2)
