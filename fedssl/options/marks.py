"""Marks on an option's type, which say where the option applies and what it needs.

An option is a typed constructor argument, and its marks stand in `Annotated` beside its limits:

    hold: Annotated[BelowOne[float], Needs("server.schedule", "cosine", "linear")] = 0.0

Which flags do nothing, what a resumed run may change, what a refit keeps and what a site accepts
all follow from these marks. A mark can also be given to all flags of a class, in `run/flags.py`.

A layer is one source of flags, such as a config file or the command line. Later layers override
earlier ones.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Annotated, Any, TypeVar

_Type = TypeVar("_Type")


class Mark(Enum):
    """A fact about an option. The value says it in a sentence, for the reference of flags."""

    CHANGEABLE = "It may change on resume."
    DEFINING = "It tells a sweep's runs apart, although it may change on resume."
    INCIDENTAL = "It changes no result, so `fedssl compare` does not tell runs apart by it."
    PER_LAUNCH = "A resumed run does not inherit it."
    AUTOMATIC = "Left unset, it is filled in from the data, and the run stores what it came to."
    NAMES_FILE = "It can name a file or folder, which the run stores as an absolute path."
    INHERITED = "`fedssl refit` and `fedssl distil` take it over from the run."
    PER_RUN = "`fedssl refit` and `fedssl distil` do not take it over from the run."
    THINS_TRAINING = "It thins what this run trains on. Commands that reuse its data drop it."
    FOR_SUGGEST = "`fedssl suggest` takes it over from the run, to read a site's images alike."
    FOR_SITES = "A deployment's sites take it from the server."
    NEVER_SENT = "It is never sent to a deployment's sites, and a site refuses it."

    def __str__(self) -> str:
        return self.value


CHANGEABLE = Mark.CHANGEABLE
DEFINING = Mark.DEFINING
INCIDENTAL = Mark.INCIDENTAL
PER_LAUNCH = Mark.PER_LAUNCH
AUTOMATIC = Mark.AUTOMATIC
NAMES_FILE = Mark.NAMES_FILE
INHERITED = Mark.INHERITED
PER_RUN = Mark.PER_RUN
THINS_TRAINING = Mark.THINS_TRAINING
FOR_SUGGEST = Mark.FOR_SUGGEST
FOR_SITES = Mark.FOR_SITES
NEVER_SENT = Mark.NEVER_SENT


class Needs:
    """Says that an option does nothing unless another flag, its switch, has a suitable value.

    An option may have several of these, and needs all. `Needs("a") | Needs("b")` needs either.

    Args:
        switch: The other flag, by its full name.
        values: The values that suit. By default all do but null, false and 0.
        other_than: The values that do not suit, if all others do.
        test: Returns whether a value suits. For a flag that chooses a class, it gets the class.
        words: What `test` asks for, as it would follow "It needs".
    """

    def __init__(
        self,
        switch: str,
        *values: object,
        other_than: tuple[object, ...] = (),
        test: Callable[[Any], object] | None = None,
        words: str = "",
    ) -> None:
        self.switch, self.values, self.other_than = switch, values, other_than
        self.test, self.words = test, words

    def __or__(self, other: "Needs") -> "NeedsEither":
        return NeedsEither(self, other)

    def __str__(self) -> str:
        return f"It needs {self.wanted()}."

    def is_met(self, values: Mapping[str, Any]) -> bool:
        """Returns whether the switch has a suitable value in `values`, or is not among them."""
        if self.switch not in values:
            return True
        value = values[self.switch]
        if self.test:
            return bool(self.test(value))
        if self.values:
            return value in self.values
        return value not in self.other_than if self.other_than else bool(value)

    def wanted(self) -> str:
        """Returns what is needed in words, such as "`--optimizer` sgd or lars"."""
        if self.words:
            return self.words
        if self.other_than:
            return f"`--{self.switch}` other than {' or '.join(map(spelled, self.other_than))}"
        return f"`--{self.switch}` {' or '.join(map(spelled, self.values))}".strip()


class NeedsEither(Needs):
    """Says that one of two needs must be met. A message names the first one's switch."""

    def __init__(self, first: Needs, second: Needs) -> None:
        super().__init__(first.switch, words=f"{first.wanted()}, or {second.wanted()}")
        self.first, self.second = first, second

    def is_met(self, values: Mapping[str, Any]) -> bool:
        return self.first.is_met(values) or self.second.is_met(values)


class ReplacedBy(Needs):
    """Says that another flag takes this option's place, as --local_steps does for --local_epochs.

    The option does nothing while that flag is set. Of the two, the later layer's counts.
    """

    def __init__(self, switch: str) -> None:
        super().__init__(switch, None)

    def __str__(self) -> str:
        return f"`--{self.switch}` replaces it. Of the two, the later layer's counts."


@dataclass(frozen=True)
class Cancels:
    """Says that a layer which sets this option unsets what earlier layers gave to another flag."""

    flag: str

    def __str__(self) -> str:
        return f"It unsets an earlier layer's `--{self.flag}`."


AnyMark = Mark | Needs | Cancels


def spelled(value: object) -> str:
    """Returns a value as a user would type it after its flag."""
    if value is None:
        return "null"
    return str(value).lower() if isinstance(value, bool) else str(value)


NEEDS_CLIENTS = Needs("centralized", False)
# For a part of a loss that only a baseline's own algorithm feeds.
NEEDS_AN_ALGORITHM = Needs(
    "algorithm", test=lambda algorithm: algorithm.__name__ != "Average", words="its `--algorithm`"
)
NEEDS_TRAINING = Needs(
    "adapter", test=lambda adapter: adapter.trains, words="an `--adapter` that trains the encoder"
)

# An option that a resumed run may give another value.
Changeable = Annotated[_Type, CHANGEABLE]
# An option that a deployment's sites take from the server.
ForSites = Annotated[_Type, FOR_SITES]
# An option that does nothing where the encoder is frozen.
IfTrained = Annotated[_Type, NEEDS_TRAINING]
# An option that does nothing unless clients train: not on pooled data, nor with a frozen encoder.
IfFederated = Annotated[_Type, NEEDS_CLIENTS, NEEDS_TRAINING]
