"""An option is a typed constructor argument. These say the rest about it, in the same place."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from fedssl.errors import UsageError
from fedssl.options.limits import check_arguments
from fedssl.options.marks import Changeable as Changeable

_STAND_IN = re.compile("<Python (.+)>", re.DOTALL)
_LONGEST_LIST = 5000  # a config file holds twice as many values


class Configurable:
    """Holds its arguments to their limits, and remembers them so that a run can store them.

    Attributes:
        flag_prefix: What stands before the name of an argument in its flag.
        other_flags: The flags of the arguments that do not follow that rule.
        made_with: The arguments of each constructor in the class's ancestry, as plain values.
            Where two have the same name, the outermost counts.
    """

    flag_prefix: ClassVar[str] = ""
    other_flags: ClassVar[Mapping[str, str]] = {}
    made_with: dict[str, Any]

    @classmethod
    def flag_of(cls, argument: str) -> str:
        return cls.other_flags.get(argument, cls.flag_prefix + argument)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _remembering(cls.__init__, cls)  # type: ignore[method-assign]


def stand_in(description: str) -> str:
    """What a stored config says in place of an object that no flag can make."""
    return f"<Python {description}>"


def is_stand_in(value: object) -> bool:
    return isinstance(value, str) and bool(_STAND_IN.fullmatch(value))


def refuse_stand_in(flag: str, text: str) -> None:
    if found := _STAND_IN.fullmatch(text):
        raise UsageError(
            f"this run was made in Python with {found[1]}, which flags cannot rebuild: "
            + (f"give --{flag} anew, or " if flag else "")
            + "go on from its script, with resume=True"
        )


def plain(value: object) -> Any:
    """The value as a config file can hold it, or else a stand-in."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_LIST:
        parts = list(map(plain, value.values() if isinstance(value, dict) else value))
        if not any(map(is_stand_in, parts)):
            is_map = isinstance(value, dict)
            return dict(zip(map(str, value), parts, strict=True)) if is_map else parts
    return stand_in(type(value).__name__)


def _remembering(constructor: Callable[..., None], cls: type) -> Callable[..., None]:
    positional = inspect.getfullargspec(constructor).args[1:]
    parameters = inspect.signature(constructor).parameters.values()
    defaults = {p.name: v for p in parameters if not is_stand_in(v := plain(p.default))}

    @functools.wraps(constructor)
    def remember(self: Configurable, *args: Any, **kwargs: Any) -> None:
        __class__ = cls  # noqa: F841 - lets Lightning's save_hyperparameters see past this frame
        given = dict(zip(positional, args, strict=False)) | kwargs
        check_arguments(cls, given, self.flag_of)
        known = defaults | {name: plain(value) for name, value in given.items()}
        vars(self)["made_with"] = known | vars(self).get("made_with", {})
        constructor(self, *args, **kwargs)

    return remember
