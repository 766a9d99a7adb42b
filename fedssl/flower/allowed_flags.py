"""The flags, and the values of them, that a site takes from a deployment's server.

A site takes only the options that are marked `FOR_SITES`, and only with values that cannot name a
file: numbers, truth values, and the words that the option's type lists. Anything else needs the
operator's approval in `site.toml`. Each value is judged by its text alone, so a refusal says
nothing about what is on the site's disk.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, get_args, get_origin

from fedssl.errors import UsageError
from fedssl.models import timm_models
from fedssl.models.encoders import ARCHITECTURES
from fedssl.models.published import IN_TIMM
from fedssl.options.layers import Layer
from fedssl.options.limits import constructor_hints, split_hint
from fedssl.options.marks import FOR_SITES, NAMES_FILE, NEVER_SENT
from fedssl.run.flags import default_options, marks_of
from fedssl.run.roles import ROLES

# The arguments of a timm model that may be a word, by which timm looks up a layer.
_TIMM_WORDS = ("global_pool", "act_layer", "norm_layer", "mlp_layer")


def is_never_sent(flag: str) -> bool:
    """Returns whether each machine chooses this flag itself, so that no run may send it."""
    return NEVER_SENT in marks_of(flag) or flag.startswith("callbacks")


def needing_approval(flags: Layer) -> dict[str, str]:
    """Returns each flag whose value is not allowed, with the entry of `approved` that allows it.

    The flags that choose a class are left out, as the policy approves code separately.
    """
    return {
        flag: f"{flag}={text}"
        for flag, text in flags.items()
        if flag not in ROLES and not _is_allowed(flag, text)
    }


def _is_allowed(flag: str, text: str) -> bool:
    """Returns whether a site accepts the value `text` for this flag without approval."""
    marks = marks_of(flag)
    if FOR_SITES not in marks or NAMES_FILE in marks:
        return False
    if flag == "encoder":
        return _is_architecture(text)
    option = default_options().get(flag)
    choices = _shipped_choices().get(flag, set())
    if text == "null" or text in choices:
        return True
    if str in choices:
        # Only a mark of its own vouches that the text names classes or the like, and no file.
        return option is not None and FOR_SITES in option.own_marks
    try:
        return _has_no_text(json.loads(text))
    except ValueError:
        return False


def _is_architecture(text: str) -> bool:
    """Returns whether `--encoder` names an architecture, with no argument that could be a path."""
    if not text.startswith(timm_models.PREFIX):
        return text in ARCHITECTURES or text in IN_TIMM
    try:
        timm_models.check_timm_name(text)
    except UsageError:
        return False
    return all(
        _has_no_text(value) or (name in _TIMM_WORDS and re.fullmatch(r"\w*", str(value)))
        for name, value in timm_models.parsed(text)[1].items()
    )


def _has_no_text(value: object) -> bool:
    """Returns whether a value is None, a number, or a (nested) list of only those."""
    if isinstance(value, list):
        return all(map(_has_no_text, value))
    return value is None or isinstance(value, int | float)


@cache
def _shipped_choices() -> dict[str, set[object]]:
    """Returns the `Literal` values that each flag of a built-in class accepts, by flag.

    A flag's set also holds the type `str` if the flag accepts any text.
    """
    choices: dict[str, set[object]] = defaultdict(set)
    for flag, option in default_options().items():
        choices[flag].update(_choices_in(option.hint))
    for role in ROLES.values():
        for cls in {base for shipped in role.built_in.values() for base in shipped.__mro__}:
            for name, hint in constructor_hints(cls).items():
                choices[f"{role.flag}.{name}"].update(_choices_in(hint))
    return dict(choices)


def _choices_in(hint: Any) -> Iterator[object]:
    """Yields the values of each `Literal` within a type hint, and `str` if it takes any text."""
    bare_type = split_hint(hint)[0]
    if bare_type is str:
        yield str
    elif get_origin(bare_type) is Literal:
        yield from get_args(bare_type)
    else:
        for inner in get_args(bare_type):
            yield from _choices_in(inner)
