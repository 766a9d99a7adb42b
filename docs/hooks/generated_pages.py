"""A MkDocs hook that writes the reference from the code.

It replaces each `<!-- generated: NAME -->` in a page by the text that `_SECTIONS[NAME]` yields.
"""

import html
import inspect
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from types import ModuleType
from typing import Any

import fedssl
from fedssl.cli import commands
from fedssl.options.marks import CHANGEABLE, Needs, spelled
from fedssl.options.sections import Option, Section
from fedssl.run.flags import list_options

# The heading under which the API page lists the names that each package defines.
_HEADINGS = {
    "run": "Runs",
    "cli": "Commands as functions",
    "data": "Data, views and partitions",
    "methods": "Methods",
    "models": "Encoders, adapters and classifiers",
    "federation": "Federations, algorithms and servers",
    "exchange": "Compression and privacy",
    "heads": "Tasks",
    "storage": "Tasks",
    "errors": "Errors",
}
_OF_HOOKS = (
    *(fedssl.Round, fedssl.Client, fedssl.Site, fedssl.Message, fedssl.Update, fedssl.Uploads),
    *(fedssl.Average, fedssl.Server, fedssl.UpdateStep),
)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda m: "\n\n".join(_SECTIONS[m[1]]()), markdown)


def _api() -> Iterator[str]:
    public = {name: getattr(fedssl, name) for name in dir(fedssl)}
    by_heading: dict[str, list[Any]] = {heading: [] for heading in _HEADINGS.values()}
    for name, thing in public.items():
        if isinstance(thing, ModuleType):
            by_heading[f"fedssl.{name}"] = [getattr(thing, own) for own in thing.__all__]
        elif callable(thing) and thing not in _OF_HOOKS:
            by_heading[_HEADINGS[thing.__module__.split(".")[1]]].append(thing)
    for heading, things in by_heading.items():
        yield f"## {heading}"
        yield from (_docstring_of(thing, level=3) for thing in things)


def _hooks() -> Iterator[str]:
    for thing in _OF_HOOKS:
        # A round inherits `log` and `state` from a base class that users never see.
        yield _docstring_of(thing, level=2, inherited=thing is fedssl.Round)


def _docstring_of(thing: Any, level: int, inherited: bool = False) -> str:
    """Returns the directive by which mkdocstrings shows a class or a function."""
    path = f"{thing.__module__}.{inspect.unwrap(thing).__qualname__}"
    return f"::: {path}\n    options: {{heading_level: {level}, inherited_members: {inherited}}}"


def _flags() -> Iterator[str]:
    for section, of_section in groupby(list_options(), key=lambda listing: listing.section):
        yield f"## {section.capitalize()}"
        first, *classes = of_section
        yield _table(first.options)
        # An option that every class of a role inherits is listed once, before the classes.
        options = [option for listing in classes for option in listing.options]
        counts = Counter((option.flag, option.declared_by) for option in options)
        shared = {o.flag: o for o in options if counts[o.flag, o.declared_by] == len(classes)}
        if shared:
            yield _table(shared.values())
        for listing in classes:
            assert listing.cls is not None
            yield f"### {listing.cls.__name__}"
            yield _summary(listing.cls)
            if own := [option for option in listing.options if option.flag not in shared]:
                yield _table(own)


def _commands() -> Iterator[str]:
    for name in commands.PURPOSES:
        command = commands.command(name)
        yield f"### `{f'fedssl {name} {command.paths}'.strip()}`"
        yield _summary(command)
        if options := Section(command).options.values():
            yield _table(options)


def _summary(cls: type) -> str:
    return _escaped((inspect.getdoc(cls) or "").partition("\n\n")[0])


def _table(options: Iterable[Option]) -> str:
    rows = ["| Flag | Default | Meaning |", "|---|---|---|"]
    for option in options:
        default = "required" if option.is_required else f"`{spelled(option.default)}`"
        values = ", ".join(filter(None, [option.type_name, str(option.limits or "")]))
        conditions = [str(mark) for mark in option.own_marks if isinstance(mark, Needs)]
        if CHANGEABLE in option.marks:
            conditions.append(str(CHANGEABLE))
        meaning = " ".join([option.help, *conditions])
        rows.append(
            f"| `--{option.flag}` | {default} | {_escaped(meaning)} *({_escaped(values)})* |"
        )
    return "\n".join(rows)


def _escaped(text: str) -> str:
    """Returns plain text as it can stand in one cell of a Markdown table."""
    return re.sub(r"([|*\[\]])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


_SECTIONS: dict[str, Callable[[], Iterator[str]]] = {
    "api": _api,
    "hooks": _hooks,
    "flags": _flags,
    "commands": _commands,
}
