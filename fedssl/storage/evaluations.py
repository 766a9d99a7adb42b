"""`evaluations.json`: what `fedssl evaluate` found, for `fedssl compare` to show."""

import itertools
import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fedssl.errors import UsageError
from fedssl.runtime.files import check_format, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Evaluation:
    """One kind of evaluation, of a run's encoder after `round` rounds and of an untrained one."""

    round: int
    settings: dict[str, Any]
    trained: dict[str, float]
    untrained: dict[str, float]


class Evaluated(NamedTuple):
    """One metric of an `Evaluation`."""

    trained: float
    untrained: float
    settings: dict[str, Any]


def read_evaluations(path: Path) -> dict[str, Evaluation]:
    if not path.exists():
        return {}
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored.pop("format_version", None), FORMAT_VERSION)
        return {name: Evaluation(**fields) for name, fields in stored.items()}
    except (OSError, UnicodeError, json.JSONDecodeError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is damaged ({error}): delete it, and evaluate again") from error


def store_evaluation(path: Path, name: str, evaluation: Evaluation) -> None:
    """An earlier one of this name stays, with a number after it, and comes first."""
    evaluations = read_evaluations(path)
    if earlier := evaluations.pop(name, None):
        numbered = (f"{name} {number}" for number in itertools.count(1))
        evaluations[next(key for key in numbered if key not in evaluations)] = earlier
    evaluations = {key: each for key, each in evaluations.items() if each != evaluation}
    evaluations[name] = evaluation
    stored = {name: asdict(each) for name, each in evaluations.items()}
    with replacing(path) as file:
        text = json.dumps({"format_version": FORMAT_VERSION, **stored}, indent=2)
        file.write(text.encode() + b"\n")
