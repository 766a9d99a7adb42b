"""Objects that remember the arguments they were made with, so that a run can store its options.

A config file holds only plain values. In place of any other argument it gets a stand-in: a text
such as `<Python MyDataset>`, which says what was there but cannot make it again.
"""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from fedssl.errors import UsageError
from fedssl.options.limits import check_arguments

_STAND_IN = re.compile("<Python (.+)>", re.DOTALL)
_LONGEST_LIST = 5000  # a config file holds twice as many values


class Configurable:
    """The base of classes whose constructor arguments are options of a run.

    Each constructor of a subclass checks its arguments against the limits in their types, and
    records them in `made_with`.

    Attributes:
        flag_prefix: What stands before the name of an argument in its flag, such as "server.".
        other_flags: The flag of each argument that does not follow that rule.
        made_with: The arguments of each constructor in the class's ancestry, as plain values.
            Where two have the same name, the subclass's counts.
    """

    flag_prefix: ClassVar[str] = ""
    other_flags: ClassVar[Mapping[str, str]] = {}
    made_with: dict[str, Any]

    @classmethod
    def flag_of(cls, argument: str) -> str:
        """Returns the flag that sets a constructor argument, without its leading hyphens."""
        return cls.other_flags.get(argument, cls.flag_prefix + argument)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _checking_and_recording(cls.__init__, cls)  # type: ignore[method-assign]


def stand_in(description: str) -> str:
    """Returns the text that a stored config has in place of an object that no flag can make."""
    return f"<Python {description}>"


def is_stand_in(value: object) -> bool:
    return isinstance(value, str) and bool(_STAND_IN.fullmatch(value))


def refuse_stand_in(flag: str, text: str) -> None:
    """Raises a `UsageError` if the text is a stand-in, since its object cannot be made again.

    Args:
        flag: The flag that could replace the object, or "" if none could.
        text: The value that a stored config has.
    """
    if match := _STAND_IN.fullmatch(text):
        raise UsageError(
            f"this run was made in Python with {match[1]}, which flags cannot rebuild: "
            + (f"give --{flag} anew, or " if flag else "")
            + "go on from its script, with resume=True"
        )


def plain(value: object) -> Any:
    """Returns the value as a config file can hold it, or a stand-in if a file cannot."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, list | tuple) and len(value) <= _LONGEST_LIST:
        items = [plain(item) for item in value]
        if not any(map(is_stand_in, items)):
            return items
    if isinstance(value, dict) and len(value) <= _LONGEST_LIST:
        entries = {str(key): plain(item) for key, item in value.items()}
        if not any(map(is_stand_in, entries.values())):
            return entries
    return stand_in(type(value).__name__)


def _checking_and_recording(constructor: Callable[..., None], cls: type) -> Callable[..., None]:
    """Returns a constructor that first checks its arguments and adds them to `made_with`."""
    positional_names = inspect.getfullargspec(constructor).args[1:]
    parameters = inspect.signature(constructor).parameters
    defaults = {name: plain(parameter.default) for name, parameter in parameters.items()}
    defaults = {name: value for name, value in defaults.items() if not is_stand_in(value)}

    @functools.wraps(constructor)
    def construct(self: Configurable, *args: Any, **kwargs: Any) -> None:
        __class__ = cls  # noqa: F841 - lets Lightning's save_hyperparameters see past this frame
        given = dict(zip(positional_names, args, strict=False)) | kwargs
        check_arguments(cls, given, self.flag_of)
        arguments = defaults | {name: plain(value) for name, value in given.items()}
        vars(self)["made_with"] = arguments | vars(self).get("made_with", {})
        constructor(self, *args, **kwargs)

    return construct
