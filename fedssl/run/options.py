"""The options that belong to a run as a whole, not to one of its parts."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

from fedssl.errors import UsageError
from fedssl.options.limits import Count, Range, check_fields
from fedssl.options.marks import (
    CHANGEABLE,
    DEFINING,
    FOR_SITES,
    INCIDENTAL,
    NEVER_SENT,
    PER_LAUNCH,
    ForSites,
    ReplacedBy,
)

# A set of flags, each under its name.
Candidate = dict[str, bool | int | float | str | None]

_SECONDS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
# One amount with its unit, such as "1.5h" or "30 minutes".
_PART = r"(\d+(?:\.\d+)?)\s*(d|h|m|s)(?:ays?|ours?|rs?|ins?|inutes?|ecs?|econds?)?\s*"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How long a run trains, where it goes, and what it keeps.

    Args:
        rounds: Rounds to train. It is also the horizon of every schedule.
        image_budget: Images to train on in all. It sets the rounds, to the nearest whole one.
        centralized: Train on pooled data instead, with the same optimisers and images a round.
        eval_every: Rounds between evaluations. Round 0 and the last are always evaluated.
        out: The run folder. By default a new one under runs/.
        resume: A run folder to go on with.
        stop_after: A round, or a duration such as 90m, 2h or 01:30:00, at which to save and stop.
        keep_best: The metric whose best round is also kept, in best/. auto is the validation
            accuracy or, with few labels, their cross-validated loss, unless the run is private;
            null keeps none.
        report: Whether to write report.html, and the sample images that it shows.
        candidates: Sets of flags, such as encoders and sizes, of which the one that best predicts
            the labels is used.
    """

    rounds: Annotated[Count[int], CHANGEABLE, DEFINING, ReplacedBy("image_budget"), FOR_SITES] = 100
    image_budget: Annotated[
        int | None, Range(at_least=1, at_most=10**15), CHANGEABLE, DEFINING, FOR_SITES
    ] = None
    centralized: ForSites[bool] = False
    eval_every: Annotated[Count[int], CHANGEABLE, INCIDENTAL, FOR_SITES] = 50
    out: Annotated[str | None, NEVER_SENT] = None
    resume: Annotated[str | None, NEVER_SENT] = None
    stop_after: Annotated[str | None, CHANGEABLE, PER_LAUNCH, INCIDENTAL, FOR_SITES] = None
    keep_best: Annotated[str | None, CHANGEABLE, INCIDENTAL, FOR_SITES] = "auto"
    report: Annotated[bool, CHANGEABLE, INCIDENTAL, FOR_SITES] = True
    candidates: Annotated[list[Candidate] | None, NEVER_SENT] = None

    def __post_init__(self) -> None:
        check_fields(self)
        if min(self.stop_round, self.stop_seconds) == 0:
            raise UsageError("--stop_after must be above 0")

    @property
    def stop_round(self) -> float:
        """The round after which `stop_after` stops the run; infinite if it names none."""
        whole_number = re.fullmatch(r"(\d+)(\.0)?", self.stop_after or "")
        return int(whole_number[1]) if whole_number else math.inf

    @property
    def stop_seconds(self) -> float:
        """The seconds after which `stop_after` stops the run; infinite if it is no duration."""
        if self.stop_after is None or self.stop_round < math.inf:
            return math.inf
        return parse_duration(self.stop_after, "stop_after", "a round, such as 200, or ")


def parse_duration(duration: str, flag: str, alternative: str = "") -> float:
    """Returns the seconds in a duration such as "90m", "1h30m" or "01:30:00".

    Args:
        duration: The text.
        flag: The flag that it was given to, for the error message.
        alternative: What else that flag takes, as the error message should put it first.
    """
    text = duration.strip().lower()
    if re.fullmatch(r"(\d+:)?\d+:\d\d:\d\d", text):
        fields = zip(reversed(text.split(":")), reversed(_SECONDS.values()), strict=False)
        return sum(int(count) * seconds for count, seconds in fields)
    if re.fullmatch(f"({_PART})+", text):
        return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_PART, text))
    raise UsageError(
        f"--{flag} cannot be {duration}: write {alternative}a duration, "
        "such as 90m, 1h30m or 01:30:00"
    )
