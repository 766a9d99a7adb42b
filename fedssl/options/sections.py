"""The options of one class, as a section of flags.

jsonargparse finds a constructor's arguments, also those that `**kwargs` passes on to its parents,
and converts text to their types.

A section is all the flags of one class, such as `--server.lr` and `--server.momentum`. A mark is a
fact that is attached to an option's type, such as that it may change on resume (`marks.py`). A need
is a kind of mark, which says that the option does nothing unless another flag has a certain value.
"""

import argparse
import copy
import json
import re
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

from jsonargparse import ArgumentError, ArgumentParser

from fedssl.errors import UsageError
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.layers import NO_VALUE
from fedssl.options.limits import Range, check_limits, constructor_hints, split_hint
from fedssl.options.marks import AnyMark, Cancels, Mark, Needs, spelled
from fedssl.options.user_code import is_shipped

_Made = TypeVar("_Made")

_OTHER_SPELLINGS = {"none": "null", "inf": ".inf", "-inf": "-.inf", "0": "false", "1": "true"}
_HELP_INDENT = " " * 24


@dataclass(frozen=True)
class Option:
    """All that is declared about one flag.

    Attributes:
        flag: Its name, without the leading hyphens.
        hint: Its type hint, as the class that last declares it has it.
        default: Its value where nothing sets it.
        help: What the class's docstring says of it.
        limits: The range of its values, if it is a number that has one.
        own_marks: The marks in its type.
        section_marks: The marks that it has because its whole section does.
        is_required: Whether it has no default.
        declared_by: The class that last declares it.
    """

    flag: str
    hint: Any = Any
    default: Any = None
    help: str = ""
    limits: Range | None = None
    own_marks: tuple[AnyMark, ...] = ()
    section_marks: tuple[AnyMark, ...] = ()
    is_required: bool = False
    declared_by: type | None = None

    @property
    def marks(self) -> tuple[AnyMark, ...]:
        """All its marks. `str` of each is a sentence for a reader."""
        return tuple(dict.fromkeys((*self.section_marks, *self.own_marks)))

    @property
    def needs(self) -> list[Needs]:
        """The conditions on other flags, without any one of which this option does nothing."""
        return [mark for mark in self.marks if isinstance(mark, Needs)]

    @property
    def type_name(self) -> str:
        """Its type as the help shows it, such as "float | null" or "sgd | adam"."""
        return _type_name(self.hint)

    def help_text(self) -> str:
        """Returns its entry in `--help`, wrapped to the terminal."""
        facts = [self.type_name, str(self.limits or "")]
        facts.append("required" if self.is_required else f"default: {spelled(self.default)}")
        needs = [str(mark).replace("`", "") for mark in self.own_marks if isinstance(mark, Needs)]
        words = " ".join([self.help, *needs, f"({'; '.join(filter(None, facts))})"])
        usage = f"  --{self.flag} {self.flag.rpartition('.')[2].upper()}"
        width = max(shutil.get_terminal_size().columns - 2 - len(_HELP_INDENT), 30)
        lines = [_HELP_INDENT + line for line in textwrap.wrap(words, width)]
        if len(usage) < len(_HELP_INDENT) - 1:
            return "\n".join([usage + lines[0][len(usage) :], *lines[1:]])
        return "\n".join([usage, *lines])


class Section:
    """The flags `--prefix.argument` of one class, or `--argument` where there is no prefix.

    Args:
        cls: The class whose constructor declares the options.
        prefix: What stands before the dot in its flags.
        skip: The arguments that are no flags.
        bare: The arguments whose flags go without the prefix.
        marks: Marks to put on all its flags. The flags in `bare` do not get the `Needs` among them.

    Attributes:
        options: Each option by its flag, in the order of the constructor with the bare ones first.
    """

    def __init__(
        self,
        cls: type,
        prefix: str = "",
        skip: tuple[str, ...] = (),
        bare: tuple[str, ...] = (),
        marks: tuple[AnyMark, ...] = (),
    ) -> None:
        self.cls, self.prefix = cls, prefix
        self._parser = ArgumentParser(exit_on_error=False, add_help=False, usage=argparse.SUPPRESS)
        add = partial(self._parser.add_class_arguments, cls, as_group=False, fail_untyped=False)
        prefixed = add(prefix or None, skip={*skip, *bare})
        unprefixed = add(skip={*skip, *map(self.argument, prefixed)}) if bare else []
        actions = {action.dest: action for action in self._parser._actions}
        required = {flag for flag, action in actions.items() if action.required}
        for action in actions.values():
            action.required = False  # as flags are converted one by one
        defaults = self._parser.get_defaults()
        self.options = {
            flag: replace(
                self._read_declaration(flag, marks, is_bare=flag in unprefixed),
                default=defaults.get(flag),
                help=" ".join((actions[flag].help or "").replace("%%", "%").split()),
                is_required=flag in required,
            )
            for flag in [*unprefixed, *prefixed]
        }
        # A site gets the same hundred flags with every message, and a sweep with every run.
        self._parse_cached = lru_cache(1024)(self._parse)

    @property
    def flags(self) -> list[str]:
        return list(self.options)

    @property
    def defaults(self) -> dict[str, Any]:
        return {flag: option.default for flag, option in self.options.items()}

    @property
    def required(self) -> set[str]:
        """The flags that have no default."""
        return {flag for flag, option in self.options.items() if option.is_required}

    def argument(self, flag: str) -> str:
        """Returns the name of the constructor argument that a flag sets."""
        return flag.removeprefix(f"{self.prefix}.")

    def arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the constructor's keyword arguments among values that are named by flags."""
        return {self.argument(flag): values[flag] for flag in self.options if flag in values}

    def convert(self, flag: str, text: str) -> Any:
        """Returns the value of the flag's type that the text spells, if it is within its limits."""
        value = copy.deepcopy(self._parse_cached(flag, text))
        check_limits(flag, value, self.options[flag].hint)
        return value

    def help(self) -> str:
        return "\n".join(option.help_text() for option in self.options.values())

    def _read_declaration(self, flag: str, marks: tuple[AnyMark, ...], is_bare: bool) -> Option:
        """Returns an option with what its type hints in the class and its ancestors say."""
        name = self.argument(flag)
        declaring = [cls for cls in self.cls.__mro__ if name in constructor_hints(cls)]
        hints = [constructor_hints(cls)[name] for cls in declaring] or [Any]
        annotated = [each for hint in hints for each in split_hint(hint)[1]]
        # A subclass that declares an argument again may use it in its own way. So the `Needs` come
        # from the last declaration alone, and all other marks from every declaration.
        needs = [each for each in split_hint(hints[0])[1] if isinstance(each, Needs)]
        others = [each for each in annotated if isinstance(each, Mark | Cancels)]
        return Option(
            flag,
            hints[0],
            limits=next((each for each in annotated if isinstance(each, Range)), None),
            own_marks=(*needs, *others),
            section_marks=_section_marks(marks, declaring, is_bare),
            declared_by=declaring[0] if declaring else None,
        )

    def _parse(self, flag: str, text: str) -> Any:
        """Returns the typed value of the first spelling of the text that the flag's type accepts.

        It refuses the `<Python ...>` text that a stored config has in place of a script's object.
        """
        refuse_stand_in(flag, text)
        option = self.options[flag]
        if text == NO_VALUE:
            if isinstance(option.default, bool):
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
        wanted = split_hint(option.hint)[0] if option.declared_by else type(option.default)
        name = wanted.__name__ if isinstance(wanted, type) else str(wanted).replace("typing.", "")
        raise UsageError(f"--{flag} cannot be {text!r}: give a value of type {name}")


# Returns the `Section` for these arguments. Reading a class takes milliseconds, so each is kept.
section = cache(Section)


def filled(cls: type[_Made], settings: Mapping[str, Any], origin: str) -> _Made:
    """Returns a dataclass that is filled from a file's settings.

    Args:
        cls: The dataclass.
        settings: Its fields by name, either typed or as text.
        origin: What error messages call the file.
    """
    fields = section(cls)  # type: ignore[arg-type]
    if unknown := settings.keys() - fields.options.keys():
        raise UsageError(f"{origin} has no setting {min(unknown)}: use {', '.join(fields.flags)}")
    if missing := fields.required - settings.keys():
        raise UsageError(f"{origin} lacks {min(missing)}: add it")
    texts = {key: v if isinstance(v, str) else json.dumps(v) for key, v in settings.items()}
    try:
        return cls(**{key: fields.convert(key, text) for key, text in texts.items()})
    except UsageError as error:
        raise UsageError(f"in {origin}, {str(error).removeprefix('--')}") from error


def _section_marks(
    marks: tuple[AnyMark, ...], declaring: list[type], is_bare: bool
) -> tuple[AnyMark, ...]:
    """Returns those of a section's marks that hold for one of its options.

    The section's needs hold only for prefixed options of fedssl's own classes. What a user's
    class does with its arguments is unknown, so they are never reported as doing nothing.
    """
    if declaring and is_shipped(declaring[0]) and not is_bare:
        return marks
    return tuple(mark for mark in marks if not isinstance(mark, Needs))


def _type_name(hint: Any) -> str:
    bare_type = split_hint(hint)[0]
    origin, arguments = get_origin(bare_type), get_args(bare_type)
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(_type_name, arguments)))
    if origin is Literal:
        return " | ".join(dict.fromkeys(map(spelled, arguments)))
    if origin in (list, tuple) and arguments:
        return f"list[{_type_name(arguments[0])}]"
    if bare_type is NoneType:
        return "null"
    return getattr(origin or bare_type, "__name__", str(bare_type))


def _spellings(text: str) -> Iterator[str]:
    """Yields the text, and then what a sweep agent or a person may have meant by it."""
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
