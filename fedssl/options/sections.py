"""A class's constructor arguments as flags. jsonargparse reads their types, defaults and help."""

import argparse
import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, lru_cache, partial
from typing import Annotated, Any, TypeVar, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from fedssl.errors import UsageError
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.layers import NO_VALUE
from fedssl.options.limits import annotations, check_limits
from fedssl.options.marks import CHANGEABLE

Made = TypeVar("Made")
Names = tuple[str, ...]

_OTHER_SPELLINGS = {"none": "null", "inf": ".inf", "-inf": "-.inf", "0": "false", "1": "true"}


class Section:
    """The flags `--prefix.argument` of one class, or `--argument` where there is no prefix.

    Args:
        skip: The arguments that are no flags.
        bare: Those whose flags go without the prefix.
    """

    def __init__(self, cls: type, prefix: str = "", skip: Names = (), bare: Names = ()) -> None:
        self.cls, self.prefix = cls, prefix
        self._parser = ArgumentParser(exit_on_error=False, add_help=False, usage=argparse.SUPPRESS)
        add = partial(self._parser.add_class_arguments, cls, as_group=False, fail_untyped=False)
        self.flags = add(prefix or None, skip={*skip, *bare})
        if bare:
            self.flags = add(skip={*skip, *map(self.argument, self.flags)}) + self.flags
        self.required = {action.dest for action in self._parser._actions if action.required}
        for action in self._parser._actions:
            action.required = False  # as flags are read one by one
        defaults = self._parser.get_defaults()
        self.defaults = {flag: defaults.get(flag) for flag in self.flags}
        # A site gets the same hundred flags with every message, and a sweep with every run.
        self._converted = lru_cache(1024)(self._convert)

    def may_change(self, flag: str) -> bool:
        """Whether the argument is `Changeable`, here or in the classes above."""
        return any(CHANGEABLE in get_args(hint) for hint in self._hints(flag))

    def argument(self, flag: str) -> str:
        return flag.removeprefix(f"{self.prefix}.")

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        return {self.argument(flag): given[flag] for flag in self.flags if flag in given}

    def convert(self, flag: str, text: str) -> Any:
        """The value of the declared type that the text spells, if it is within its limits."""
        value = copy.deepcopy(self._converted(flag, text))
        check_limits(flag, value, next(self._hints(flag), Any))
        return value

    def _convert(self, flag: str, text: str) -> Any:
        refuse_stand_in(flag, text)
        if text == NO_VALUE:
            if isinstance(self.defaults[flag], bool):
                return True
            raise UsageError(f"--{flag} needs a value")
        for spelling in _spellings(text):
            try:
                value = self._parser.parse_args([f"--{flag}={spelling}"], defaults=False)[flag]
                if type(value) in (int, float):  # YAML would read 010 as eight, and 1:30 as ninety
                    return type(value)(spelling.replace(".inf", "inf"))
                return value
            except (ArgumentError, ValueError):
                continue
        raise UsageError(f"--{flag} cannot be {text!r}: give {self._wanted(flag)}")

    def help(self) -> str:
        return self._parser.format_help().partition("options:\n")[2]

    def _hints(self, flag: str) -> Iterator[Any]:
        name = self.argument(flag)
        return (hints[name] for hints in map(annotations, self.cls.__mro__) if name in hints)

    def _wanted(self, flag: str) -> str:
        hint = next(self._hints(flag), type(self.defaults[flag]))
        hint = get_args(hint)[0] if get_origin(hint) is Annotated else hint
        name = hint.__name__ if isinstance(hint, type) else str(hint)
        return f"a value of type {name.replace('typing.', '')}"


section = cache(Section)


def filled(cls: type[Made], settings: Mapping[str, Any], origin: str) -> Made:
    """A dataclass from a file's settings, whose values may be typed or text."""
    own = section(cls)  # type: ignore[arg-type]
    if unknown := settings.keys() - set(own.flags):
        raise UsageError(f"{origin} has no setting {min(unknown)}: use {', '.join(own.flags)}")
    if missing := own.required - settings.keys():
        raise UsageError(f"{origin} lacks {min(missing)}: add it")
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    try:
        return cls(**{key: own.convert(key, text) for key, text in texts.items()})
    except UsageError as error:
        raise UsageError(f"in {origin}, {str(error).removeprefix('--')}") from error


def _spellings(text: str) -> Iterator[str]:
    """The text, then what a sweep agent or a person may have meant by it."""
    if text == "None":
        yield "null"
    yield text
    lower = text.strip().lower()
    yield lower
    yield _OTHER_SPELLINGS.get(lower, lower)
    with suppress(ValueError):
        number = float(text)
        yield str(int(number)) if number.is_integer() else repr(number)
    yield f"[{text}]"
    if re.fullmatch(r"\[.+\]|[^\[\]]+", text):  # a list of names, of which some look like numbers
        yield json.dumps([name.strip(" '\"") for name in text.strip("[]").split(",")])
