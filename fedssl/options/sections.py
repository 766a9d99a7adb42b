"""A class's constructor arguments as flags. jsonargparse reads their types, defaults and help."""

import argparse
import copy
import functools
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, TypeVar, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from fedssl.errors import UsageError
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.layers import NO_VALUE
from fedssl.options.limits import annotations, check_fields

Made = TypeVar("Made")


class Section:
    """The flags `--prefix.argument` of one class, or `--argument` where there is no prefix."""

    def __init__(self, cls: type, prefix: str = "", skip: frozenset[str] = frozenset()) -> None:
        self.cls, self.prefix = cls, prefix
        self._parser = _Parser()
        self.flags = self._parser.add_class_arguments(
            cls, prefix or None, as_group=False, skip=set(skip), fail_untyped=False
        )
        self.required = self._parser.without_default
        defaults = self._parser.get_defaults()
        self.defaults = {flag: defaults.get(flag) for flag in self.flags}
        # A site gets the same hundred flags with every message, and a sweep with every run.
        self._converted = functools.lru_cache(1024)(self._convert)

    def marks(self, flag: str) -> tuple[Any, ...]:
        """What `Annotated` says of the argument, here and in the classes above."""
        marked = (hint for hint in self._hints(flag) if get_origin(hint) is Annotated)
        return tuple(mark for hint in marked for mark in get_args(hint)[1:])

    def argument(self, flag: str) -> str:
        return flag.removeprefix(f"{self.prefix}.")

    def convert(self, flag: str, text: str) -> Any:
        """The value of the declared type that the text spells."""
        return copy.deepcopy(self._converted(flag, text))

    def _convert(self, flag: str, text: str) -> Any:
        refuse_stand_in(flag, text)
        if text == NO_VALUE:
            if isinstance(self.defaults[flag], bool):
                return True
            raise UsageError(f"--{flag} needs a value")
        for spelling in _spellings(text):
            try:
                value = self._parser.parse_args([f"--{flag}={spelling}"], defaults=False)[flag]
                # YAML would read 010 as eight, and 1:30 as ninety.
                return (
                    type(value)(spelling.replace(".inf", "inf"))
                    if type(value) in (int, float)
                    else value
                )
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
        return f"a value of type {hint.__name__ if isinstance(hint, type) else hint}".replace(
            "typing.", ""
        )


@functools.cache
def section(cls: type, prefix: str = "", skip: frozenset[str] = frozenset()) -> Section:
    return Section(cls, prefix, skip)


def filled(cls: type[Made], settings: Mapping[str, Any], origin: str) -> Made:
    """A dataclass from a file's settings, whose values may be typed or text."""
    own = section(cls)  # type: ignore[arg-type]
    if unknown := settings.keys() - set(own.flags):
        raise UsageError(f"{origin} has no setting {min(unknown)}: use {', '.join(own.flags)}")
    if missing := own.required - settings.keys():
        raise UsageError(f"{origin} lacks {min(missing)}: add it")
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    try:
        made = cls(**{key: own.convert(key, text) for key, text in texts.items()})
        check_fields(made)
    except UsageError as error:
        raise UsageError(f"in {origin}, {str(error).removeprefix('--')}") from error
    return made


class _Parser(ArgumentParser):
    """Requires nothing, as flags are read one by one."""

    def __init__(self, **options: Any) -> None:
        self.without_default: set[str] = set()
        quiet: dict[str, Any] = {
            "exit_on_error": False,
            "add_help": False,
            "usage": argparse.SUPPRESS,
        }
        super().__init__(**quiet | options)

    def add_argument(self, *names: str, **options: Any) -> Any:
        if options.pop("required", False):
            self.without_default.add(names[0].removeprefix("--"))
        return super().add_argument(*names, **options)


def _spellings(text: str) -> Iterator[str]:
    """The text, then what a sweep agent or a person may have meant by it."""
    if text == "None":
        yield "null"
    yield text
    lower = text.strip().lower()
    yield lower
    yield {"none": "null", "inf": ".inf", "-inf": "-.inf", "0": "false", "1": "true"}.get(
        lower, lower
    )
    with suppress(ValueError):
        number = float(text)
        yield str(int(number)) if number.is_integer() else repr(number)
    yield f"[{text}]"
