"""A class's constructor arguments as flags. jsonargparse reads their types, defaults and help."""

import argparse
import functools
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

from jsonargparse import ArgumentError, ArgumentParser

from fedssl.errors import UsageError
from fedssl.options.layers import NO_VALUE


class Section:
    """The flags `--prefix.argument` of one class, or `--argument` where there is no prefix."""

    def __init__(self, cls: type, prefix: str = "", skip: frozenset[str] = frozenset()) -> None:
        self.cls, self.prefix = cls, prefix
        self._parser = ArgumentParser(exit_on_error=False, add_help=False, usage=argparse.SUPPRESS)
        self.flags = self._parser.add_class_arguments(
            cls, prefix or None, as_group=False, skip=set(skip), fail_untyped=False
        )
        self.declared = set(inspect.signature(cls).parameters)
        self._actions = {action.dest: action for action in self._parser._actions}
        self.required = {flag for flag in self.flags if self._actions[flag].required}
        for flag in self.required:
            self._actions[flag].required = False  # flags are read one by one
        defaults = self._parser.get_defaults()
        self.defaults = {flag: defaults.get(flag) for flag in self.flags}

    def argument(self, flag: str) -> str:
        return flag.removeprefix(f"{self.prefix}.")

    def convert(self, flag: str, text: str) -> Any:
        """The value of the declared type that the text spells."""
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

    def _wanted(self, flag: str) -> str:
        hint = getattr(self._actions[flag], "_typehint", "")
        return f"a value of type {hint.__name__ if isinstance(hint, type) else hint}".replace(
            "typing.", ""
        )


@functools.cache
def section(cls: type, prefix: str = "", skip: frozenset[str] = frozenset()) -> Section:
    return Section(cls, prefix, skip)


@contextmanager
def arguments_passed_up(cls: type) -> Iterator[dict[str, Any]]:
    """While open, notes the keywords that a user's class gives to our constructors above it."""
    passed: dict[str, Any] = {}
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fedssl.")]
    with ExitStack() as stack:
        if ours and ours[0] is not cls:
            original = ours[0].__init__  # type: ignore[misc]

            def noting(self: object, *args: Any, **kwargs: Any) -> None:
                passed.update(kwargs)
                original(self, *args, **kwargs)

            stack.enter_context(mock.patch.object(ours[0], "__init__", noting))
        yield passed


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
