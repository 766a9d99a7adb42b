"""An option's type says which values it takes: `Positive[float]`, a `Range` or a `Literal`."""

import functools
import inspect
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from fedssl.errors import UsageError

_Number = TypeVar("_Number")


@dataclass(frozen=True, kw_only=True)
class Range:
    """As `Annotated[int, Range(at_least=2)]`. None, an unset option, is always within it."""

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def check(self, flag: str, value: float | None) -> None:
        if value is None:
            return
        given = [
            ("above", operator.gt, self.above),
            ("at least", operator.ge, self.at_least),
            ("below", operator.lt, self.below),
            ("at most", operator.le, self.at_most),
        ]
        bounds = [(words, holds, bound) for words, holds, bound in given if bound is not None]
        finite = "" if -math.inf < value < math.inf else "finite, "
        if finite or not all(holds(value, bound) for _, holds, bound in bounds):
            wanted = " and ".join(f"{words} {bound}" for words, _, bound in bounds)
            raise UsageError(f"--{flag} must be {finite}{wanted}, not {value}")


Positive = Annotated[_Number, Range(above=0)]
NonNegative = Annotated[_Number, Range(at_least=0)]
Count = Annotated[_Number, Range(at_least=1)]
Share = Annotated[_Number, Range(at_least=0, at_most=1)]
PositiveShare = Annotated[_Number, Range(above=0, at_most=1)]
BelowOne = Annotated[_Number, Range(at_least=0, below=1)]
Seed = Annotated[_Number, Range(at_least=0, below=2**63)]
# Of labels: a count, or a share of those that there are.
Amount = Positive[int | float | None]

_FEWEST_LABELS = 2


def how_many(amount: float | None, total: float) -> int | None:
    """Up to 1 it is a share. None stays, as no limit."""
    if amount is None:
        return None
    return max(round(amount * total if amount <= 1 else amount), _FEWEST_LABELS)


def check_choice(flag: str, value: object, choices: Collection[object]) -> None:
    """None, an unset option, passes."""
    if value is not None and value not in choices and str(value) not in choices:
        names = ", ".join(str(c).lower() if isinstance(c, bool) else str(c) for c in choices)
        raise UsageError(f"--{flag} must be one of {names}, not {value!r}")


def check_limits(flag: str, value: Any, hint: Any) -> None:
    kind, *marks = get_args(hint) if get_origin(hint) is Annotated else [hint]
    for limit in (mark for mark in marks if isinstance(mark, Range)):
        if value is None and NoneType not in get_args(kind):
            raise UsageError(f"--{flag} cannot be None: give a number")
        limit.check(flag, value)
    if choices := _choices(kind):
        check_choice(flag, value, choices)


def check_arguments(cls: type, given: Mapping[str, Any], flag_of: Callable[[str], str]) -> None:
    """Hold the arguments of this class's own constructor to their types' limits."""
    for name, hint in annotations(cls).items():
        if name in given:
            check_limits(flag_of(name), given[name], hint)


def check_fields(options: object, prefix: str = "") -> None:
    """The same for a dataclass whose flags start with this prefix."""
    check_arguments(type(options), vars(options), lambda name: prefix + name)


@functools.cache
def annotations(cls: type) -> dict[str, Any]:
    if not inspect.isfunction(constructor := vars(cls).get("__init__")):
        return {}
    untyped = dict.fromkeys(inspect.signature(constructor).parameters, Any)
    try:
        return untyped | get_type_hints(constructor, include_extras=True)
    except NameError:  # a type that is imported only for checking
        return untyped | constructor.__annotations__


def _choices(kind: Any) -> list[object]:
    """Empty unless the type lists all its values."""
    parts = get_args(kind) if get_origin(kind) in (Union, UnionType) else [kind]
    others = {part for part in parts if get_origin(part) is not Literal}
    named = [value for part in parts if part not in others for value in get_args(part)]
    is_closed = named and others <= {bool, NoneType}
    return named + [True, False] * (bool in others) if is_closed else []
