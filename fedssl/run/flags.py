"""Every flag of a run, in sections: one for each class whose constructor declares some.

Some sections belong to a fixed class, such as `ImageData`. Those of a role (`roles.py`) belong to
the class that its flag chooses, so `--method BYOL` brings other flags than `--method SimCLR`.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from types import MappingProxyType
from typing import NamedTuple

from fedssl.callbacks import KNN, EffectiveRank, FederatedClassifier, LinearProbe
from fedssl.data import ImageData, Views
from fedssl.federation import Federation, Privacy
from fedssl.methods import Method
from fedssl.options.marks import (
    CHANGEABLE,
    FOR_SITES,
    INCIDENTAL,
    INHERITED,
    NEEDS_TRAINING,
    NEVER_SENT,
    PER_LAUNCH,
    PER_RUN,
    THINS_TRAINING,
    AnyMark,
)
from fedssl.options.sections import Option, Section, section
from fedssl.run.hardware import Hardware
from fedssl.run.options import RunOptions
from fedssl.run.roles import ROLES
from fedssl.run.tracking import Tracking

DEFAULT_CLASSES: Mapping[str, type] = MappingProxyType(
    {flag: role.default for flag, role in ROLES.items() if role.default}
)

# The arguments of a `Federation` that are objects, or that the run gives it, and so no flags.
_FEDERATION_PARTS = (*ROLES, "data", "views", "privacy", "client_folder", "clients", "elsewhere")
# The arguments that these measures share with the probe, and take from its flags.
_AS_THE_PROBE = ("every", "labels", "hidden_labels")
_CALLBACKS = Option(
    "callbacks",
    list[str],
    [],
    "More Lightning callbacks. --callbacks+ CLASS adds one, and a following --callbacks.NAME VALUE "
    "sets its argument.",
    own_marks=(CHANGEABLE, NEVER_SENT),
)


class Listing(NamedTuple):
    """The options of one class, for a reference of flags.

    Attributes:
        section: The name of the section, such as "run", "data" or "method".
        cls: The class that declares the options. It is None for the flag that chooses a class.
        options: Its options, with their types, defaults, help, limits and marks.
    """

    section: str
    cls: type | None
    options: list[Option]


def sections_for(classes: Mapping[str, type]) -> dict[str, Section]:
    """Returns each section by its name, given the class that is chosen for each role."""

    def of_role(flag: str) -> Section:
        return section_of_role(flag, classes[flag])

    classifier_parts = (*_AS_THE_PROBE, "task")
    return {
        "run": section(RunOptions),
        "hardware": section(Hardware, marks=(PER_LAUNCH, INCIDENTAL, NEVER_SENT)),
        "federation": section(Federation, skip=_FEDERATION_PARTS, marks=(FOR_SITES,)),
        "method": of_role("method"),
        "adapter": of_role("adapter"),
        # These options open files, so each one says for itself whether a site takes it.
        "data": section(ImageData, "data", marks=(INHERITED,)),
        "views": section(Views, "views", marks=(NEEDS_TRAINING, FOR_SITES)),
        "partition": of_role("partition"),
        "algorithm": of_role("algorithm"),
        "server": of_role("server"),
        "compression": of_role("compression"),
        "privacy": section(Privacy, "privacy", marks=(FOR_SITES,)),
        "probe": section(LinearProbe, "probe", ("every",), marks=(FOR_SITES,)),
        "knn": section(KNN, "knn", _AS_THE_PROBE, marks=(FOR_SITES,)),
        "classifier": section(
            FederatedClassifier, "classifier", classifier_parts, marks=(INHERITED, FOR_SITES)
        ),
        "task": of_role("task"),
        "rank": section(EffectiveRank, "rank", ("every",), marks=(FOR_SITES,)),
        "wandb": section(Tracking, "wandb", marks=(INCIDENTAL, NEVER_SENT)),
    }


def section_of_role(flag: str, cls: type) -> Section:
    """Returns the flags that a class brings when this flag chooses it."""
    marks = ROLES[flag].section_marks
    if flag == "method":
        return section(cls, flag, ("adapter",), tuple(Method.other_flags), marks)
    return section(cls, flag, marks=marks)


def options_for(classes: Mapping[str, type]) -> dict[str, Option]:
    """Returns each option by its flag, given the class that is chosen for each role."""
    options: dict[str, Option] = {}
    for name, part in sections_for(classes).items():
        if name in ROLES:
            options[name] = ROLES[name].option
        options |= part.options
    return options | {_CALLBACKS.flag: _CALLBACKS}


@cache
def default_options() -> Mapping[str, Option]:
    """Returns each option of a run in which every role has its default class."""
    return MappingProxyType(options_for(DEFAULT_CLASSES))


def marks_of(flag: str) -> tuple[AnyMark, ...]:
    """Returns the marks of a stored run's flag, without importing any class that the run names.

    A flag that only another class has, such as `--method.gamma`, gets those of its section.
    An unknown flag has none.
    """
    if option := default_options().get(flag):
        return option.marks
    role = ROLES.get(flag.partition(".")[0])
    return role.section_marks if role else ()


def is_inherited(flag: str) -> bool:
    """Returns whether `fedssl refit` and `fedssl distil` take a flag over from the run."""
    marks = marks_of(flag)
    return INHERITED in marks and PER_RUN not in marks and THINS_TRAINING not in marks


def list_options() -> Iterator[Listing]:
    """Yields every option of `fedssl train`, section by section.

    A role comes as its own flag, and then as each class that fedssl ships for it. The options that
    classes share are repeated for each; `Option.declared_by` tells which class declares one.
    """
    for name, part in sections_for(DEFAULT_CLASSES).items():
        if name not in ROLES:
            yield Listing(name, part.cls, list(part.options.values()))
            continue
        yield Listing(name, None, [ROLES[name].option])
        for cls in ROLES[name].built_in.values():
            yield Listing(name, cls, list(section_of_role(name, cls).options.values()))
    yield Listing("callbacks", None, [_CALLBACKS])
