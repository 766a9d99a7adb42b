"""A MkDocs hook that writes the reference from the code.

It replaces each `<!-- generated: NAME -->` in a page by the text that `_SECTIONS[NAME]` yields.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import fedssl
from fedssl.exchange.uploads import Uploads
from fedssl.site.messages import Client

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
    *(fedssl.Round, Client, fedssl.Site, fedssl.Message, fedssl.Update, Uploads),
    *(fedssl.Average, fedssl.Server, fedssl.UpdateStep),
)


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"<!-- generated: (\w+) -->", lambda m: "\n\n".join(_SECTIONS[m[1]]()), markdown)


def _api() -> Iterator[str]:
    public = {name: getattr(fedssl, name) for name in fedssl.__all__}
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
    return (_docstring_of(thing, level=2) for thing in _OF_HOOKS)


def _docstring_of(thing: Any, level: int) -> str:
    """Returns the directive by which mkdocstrings shows a class or a function."""
    path = f"{thing.__module__}.{inspect.unwrap(thing).__qualname__}"
    return f"::: {path}\n    options: {{heading_level: {level}}}"


def _flags() -> Iterator[str]:
    yield ""


def _commands() -> Iterator[str]:
    yield ""


_SECTIONS: dict[str, Callable[[], Iterator[str]]] = {
    "api": _api,
    "hooks": _hooks,
    "flags": _flags,
    "commands": _commands,
}
