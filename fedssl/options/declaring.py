"""An option is a typed constructor argument. These say the rest about it, in the same place."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Number
from pathlib import PurePath
from typing import Annotated, Any, TypeVar

_Type = TypeVar("_Type")

MAY_CHANGE = "may change on resume"
Changeable = Annotated[_Type, MAY_CHANGE]


@dataclass(frozen=True)
class Formerly:
    """As `Annotated[T, Formerly(value)]`: what runs from before the option go on with."""

    value: Any


class Configurable:
    """Remembers what it was made with, so that a run can store its options.

    Attributes:
        made_with: What each constructor in the class's ancestry was given, by name. Where two
            were given the same name, the outermost counts.
    """

    made_with: dict[str, Any]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__init__" in vars(cls):
            cls.__init__ = _remembering(cls.__init__, cls)  # type: ignore[method-assign]


def _remembering(constructor: Callable[..., None], cls: type) -> Callable[..., None]:
    positional = inspect.getfullargspec(constructor).args[1:]

    @functools.wraps(constructor)
    def remember(self: Configurable, *args: Any, **kwargs: Any) -> None:
        __class__ = cls  # noqa: F841 - lets Lightning's save_hyperparameters see past this frame
        given = dict(zip(positional, args, strict=False)) | kwargs
        plain = {name: value for name, value in given.items() if _is_plain(value)}
        # A value that no file could hold stands as its kind, and is not kept alive or copied.
        kinds = {name: f"<{type(value).__name__}>" for name, value in given.items()}
        vars(self)["made_with"] = kinds | plain | vars(self).get("made_with", {})
        constructor(self, *args, **kwargs)

    return remember


def _is_plain(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    return isinstance(value, str | Number | PurePath | None)
