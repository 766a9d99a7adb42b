"""Types that say which values an option takes: `Positive[float]`, a `Range` or a `Literal`.

The same check serves flags and Python arguments, so both get the same one-line error.
"""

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
    """The limits of a finite number, as in `Annotated[int, Range(at_least=2)]`.

    None, which leaves an option unset, is within every range.
    """

    above: float | None = None
    at_least: float | None = None
    below: float | None = None
    at_most: float | None = None

    def __str__(self) -> str:
        return " and ".join(f"{words} {bound}" for words, _, bound in self._bounds())

    def check(self, flag: str, value: float | None) -> None:
        """Raises a `UsageError` that names the flag if the value is outside the range."""
        if value is None:
            return
        if not -math.inf < value < math.inf:
            raise UsageError(f"--{flag} must be finite, {self}, not {value}")
        if not all(holds(value, bound) for _, holds, bound in self._bounds()):
            raise UsageError(f"--{flag} must be {self}, not {value}")

    def _bounds(self) -> list[tuple[str, Callable[[float, float], bool], float]]:
        """Returns each bound that is set, with its words and its comparison."""
        bounds = [
            ("above", operator.gt, self.above),
            ("at least", operator.ge, self.at_least),
            ("below", operator.lt, self.below),
            ("at most", operator.le, self.at_most),
        ]
        return [(words, holds, bound) for words, holds, bound in bounds if bound is not None]


Positive = Annotated[_Number, Range(above=0)]
NonNegative = Annotated[_Number, Range(at_least=0)]
Count = Annotated[_Number, Range(at_least=1)]
Share = Annotated[_Number, Range(at_least=0, at_most=1)]
PositiveShare = Annotated[_Number, Range(above=0, at_most=1)]
BelowOne = Annotated[_Number, Range(at_least=0, below=1)]
Seed = Annotated[_Number, Range(at_least=0, below=2**63)]
# An amount of labels: a count, or up to 1 a share of those that there are.
Amount = Positive[int | float | None]

_FEWEST_LABELS = 2


def how_many(amount: float | None, total: float) -> int | None:
    """Returns the number of labels that an `Amount` asks for, and at least two.

    Args:
        amount: A count, or up to 1 a share. None means no limit, and is returned as it is.
        total: The number of labels that a share is taken of.
    """
    if amount is None:
        return None
    count = amount * total if amount <= 1 else amount
    return max(round(count), _FEWEST_LABELS)


def check_choice(flag: str, value: object, choices: Collection[object]) -> None:
    """Raises a `UsageError` unless the value is one of the choices, or None."""
    if value is not None and value not in choices and str(value) not in choices:
        names = ", ".join(str(c).lower() if isinstance(c, bool) else str(c) for c in choices)
        raise UsageError(f"--{flag} must be one of {names}, not {value!r}")


def check_limits(flag: str, value: Any, hint: Any) -> None:
    """Raises a `UsageError` if the value is outside the `Range` or `Literal` of its type hint."""
    bare_type, annotations = split_hint(hint)
    for limits in annotations:
        if not isinstance(limits, Range):
            continue
        if value is None and NoneType not in get_args(bare_type):
            raise UsageError(f"--{flag} cannot be None: give a number")
        limits.check(flag, value)
    if choices := _choices(bare_type):
        check_choice(flag, value, choices)


def check_arguments(cls: type, given: Mapping[str, Any], flag_of: Callable[[str], str]) -> None:
    """Checks the arguments of this class's own constructor against the limits in their types.

    Args:
        cls: The class. The arguments of its parents are left to their constructors.
        given: The values, by the names of the arguments.
        flag_of: Returns an argument's flag, for the error message.
    """
    for name, hint in constructor_hints(cls).items():
        if name in given:
            check_limits(flag_of(name), given[name], hint)


def check_fields(options: object, prefix: str = "") -> None:
    """Checks the fields of a dataclass, whose flags start with the prefix, against their limits."""
    check_arguments(type(options), vars(options), lambda name: prefix + name)


@functools.cache
def constructor_hints(cls: type) -> dict[str, Any]:
    """Returns the type hint of each argument of the class's own constructor, or else `Any`."""
    if not inspect.isfunction(constructor := vars(cls).get("__init__")):
        return {}
    untyped = dict.fromkeys(inspect.signature(constructor).parameters, Any)
    try:
        return untyped | get_type_hints(constructor, include_extras=True)
    except NameError:  # a type that is imported only for checking
        return untyped | constructor.__annotations__


def split_hint(hint: Any) -> tuple[Any, tuple[object, ...]]:
    """Returns the type within `Annotated[type, ...]`, and what is annotated on it."""
    if get_origin(hint) is not Annotated:
        return hint, ()
    bare_type, *annotations = get_args(hint)
    return bare_type, tuple(annotations)


def _choices(bare_type: Any) -> list[object]:
    """Returns every value of a type that lists them all in a `Literal`, and none for others."""
    is_union = get_origin(bare_type) in (Union, UnionType)
    members = get_args(bare_type) if is_union else [bare_type]
    literals = [member for member in members if get_origin(member) is Literal]
    others = {member for member in members if member not in literals}
    if not literals or not others <= {bool, NoneType}:
        return []
    choices = [value for literal in literals for value in get_args(literal)]
    return [*choices, True, False] if bool in others else choices
