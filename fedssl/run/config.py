"""A run's settings as frozen, typed data, from which its objects are made.

`parsing.parse` makes a `Config` from flags, and `from_python.describe_objects` from the objects of
a script. Nothing edits one: `with_values` and `resolving.resolve` return another.

A section is the flags of one class, under a name such as "data" or "server". A role is a section
whose class a flag chooses, as `--method BYOL` does. A layer is the flags of one config file or of
the command line, still as text.
"""

import copy
import dataclasses
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from fedssl.data.levels import Levels
from fedssl.errors import UsageError
from fedssl.models.adapters import Full
from fedssl.models.export import is_exported
from fedssl.models.origin import Origin
from fedssl.models.published import hub_name, names_weights
from fedssl.options.declaring import Configurable, is_stand_in, plain, stand_in
from fedssl.options.layers import Layer
from fedssl.options.marks import Mark
from fedssl.options.sections import Option, Section, section
from fedssl.options.user_code import is_import_path
from fedssl.run.flags import DEFAULT_CLASSES, options_for, sections_for
from fedssl.run.roles import CALLBACK, ROLES

# The key under which a stored config names the objects of a script that no flag describes.
PYTHON_OBJECTS = "python_objects"


class CallbackConfig(NamedTuple):
    """One callback that flags ask for.

    Attributes:
        section: The flags of its class, which start with "callbacks.".
        given: The typed values that were given to those flags.
        texts: The same values as they were written.
    """

    section: Section
    given: Mapping[str, Any]
    texts: Layer


class DroppedFlag(NamedTuple):
    """A flag whose value was lost when a later layer chose another class in place of `owner`."""

    flag: str
    text: str
    owner: str


@dataclass(frozen=True, eq=False)
class Config:
    """Every option of a run under its flag's name, as in `config["server.lr"]`.

    Attributes:
        classes: The class that is chosen for each role, such as "method".
        given: The typed value of each flag that is set. The others have their defaults.
        texts: How those values were written, for the few that YAML cannot hold.
        callbacks: The callbacks that flags ask for.
        layers: The layers of text that it was parsed from, which tell who gave a flag.
        dropped: The flags that were unset when a later layer chose another class for their role.
        substitutes: Values that objects are made with in place of those of their flags. In this way
            a resumed run loads its own saved encoder, while `--encoder` still names the original.
        python_objects: The names of a script's objects that no flag describes.
        python_callbacks: A script's callbacks, as a config file would list them.
    """

    classes: Mapping[str, Any] = field(default_factory=lambda: DEFAULT_CLASSES)
    given: Mapping[str, Any] = field(default_factory=dict)
    texts: Mapping[str, str] = field(default_factory=dict)
    callbacks: tuple[CallbackConfig, ...] = ()
    layers: tuple[Layer, ...] = ()
    dropped: tuple[DroppedFlag, ...] = ()
    substitutes: Mapping[str, Any] = field(default_factory=dict)
    python_objects: tuple[str, ...] = ()
    python_callbacks: tuple[dict[str, Any], ...] = ()

    def __post_init__(self) -> None:
        for name in ("classes", "given", "texts", "substitutes"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))

    # Reading the settings.

    def __getitem__(self, flag: str) -> Any:
        return copy.deepcopy(self._values[flag])

    def get(self, flag: str, default: Any = None) -> Any:
        """Returns a flag's value, or the default if a user's class lacks that flag."""
        return self[flag] if flag in self._values else default

    def values(self) -> dict[str, Any]:
        """Returns all options as plain data under their flags, apart from `out` and `resume`."""
        return copy.deepcopy(self._values)

    def nested(self) -> dict[str, Any]:
        """Returns `values` as a config file has them, with a map for each prefix."""
        values = self.values()
        tree = {flag: v for flag, v in values.items() if "." not in flag and flag not in ROLES}
        for flag, value in values.items():
            prefix, _, name = flag.partition(".")
            if name or prefix in ROLES:
                tree.setdefault(prefix, {})[name or "class_path"] = value
        return tree

    def defaults(self) -> dict[str, Any]:
        """Returns each flag's default, which is also what a stored run did if it lacks the flag."""
        sections = self.sections.values()
        return {flag: plain(v) for part in sections for flag, v in part.defaults.items()}

    def is_changed(self, name: str) -> bool:
        """Returns whether any flag of a section differs from its default."""
        defaults = self.sections[name].defaults
        return any(self.given.get(flag, default) != default for flag, default in defaults.items())

    @property
    def resume(self) -> str | None:
        """The folder of the run that is to go on, if any."""
        return self.given.get("resume")

    @property
    def start(self) -> str | None:
        """The file or run folder that `--encoder` names, or None if it names an architecture."""
        encoder = self._effective("encoder")
        return encoder if encoder and is_exported(encoder) else None

    @property
    def origin(self) -> Origin:
        """Where the encoder's architecture and first weights come from."""
        name = hub_name(self._effective("encoder") or "resnet18")
        pretrained = self.given.get("pretrained", self.get("pretrained") or names_weights(name))
        weights, blocks = self._effective("encoder_weights"), self.get("encoder_blocks")
        return Origin(name, pretrained, weights, blocks)

    def levels(self) -> Levels:
        """Returns how the raw values of image files become pixels."""
        if self["data.shape"]:
            return Levels.of_arrays(self["data.shape"])
        options = (self[f"data.{key}"] for key in ("channels", "range", "fit", "alpha"))
        return replace(Levels.parse(*options), tile=self["data.tile"])

    def code_for_sites(self) -> list[type | str]:
        """Returns the classes, and the import paths of the functions, that clients train with."""
        encoder = self.get("encoder") or ""
        functions = [encoder] if Origin(encoder).is_own else []
        if is_import_path(transform := self["views.transform"] or ""):
            functions.append(transform)
        return [*self.classes.values(), *functions]

    def chosen_code(self) -> list[type | str]:
        """Returns `code_for_sites` and the classes of the callbacks."""
        return [*self.code_for_sites(), *(callback.section.cls for callback in self.callbacks)]

    # What is declared about the flags.

    @cached_property
    def sections(self) -> Mapping[str, Section]:
        return sections_for(self.classes)

    @cached_property
    def options(self) -> Mapping[str, Option]:
        return options_for(self.classes)

    def flags_marked(self, mark: Mark) -> set[str]:
        return {flag for flag, option in self.options.items() if mark in option.marks}

    def help(self, sections: Iterable[str]) -> str:
        """Returns the help of these sections. That of a role also lists the classes to choose."""
        texts = []
        for name in sections:
            heading = f"{name}:"
            if name in ROLES:
                choices = ", ".join([*ROLES[name].built_in, "module.Class"])
                heading = f"{name}, for {self[name]}:\n  --{name} CLASS\n{' ' * 24}{choices}"
            texts.append(f"{heading}\n{self.sections[name].help()}".rstrip())
        return "\n\n".join(texts)

    # Making other configs.

    def with_values(self, values: Mapping[str, Any]) -> "Config":
        """Returns a copy in which these flags have these typed values."""
        return replace(self, given={**self.given, **values})

    def completed_by(self, parts: Mapping[str, Any]) -> "Config":
        """Returns a copy that also has the arguments which the objects' classes filled in.

        A subclass may choose its parents' arguments, as a method does for a trained encoder. A
        stored config must say so, or it would repeat the run with other values.

        Args:
            parts: Objects that were made from this config, by the names of their sections.
        """
        if "method" in parts:
            parts = {**parts, "adapter": parts["method"].adapter}
        filled = {
            flag: value
            for name, made in parts.items()
            for flag, value in changed_arguments(self.sections[name], made).items()
            if not is_stand_in(value)
        }
        return replace(self, given={**filled, **self.given})

    # Making objects.

    def arguments(self, name: str) -> dict[str, Any]:
        """Returns the keyword arguments that are set for a section's class."""
        return copy.deepcopy(self.sections[name].arguments(self.given))

    def make(self, name: str, **more: Any) -> Any:
        """Returns a new object of a section's class, made with its flags and with `more`."""
        # The default adapter is not passed, as a user's method need not take that argument.
        if name == "method" and self.classes["adapter"] is not Full:
            if "adapter" not in section(self.classes[name]).options:
                raise UsageError(not_taken_by_method("adapter"))
            more["adapter"] = self.make("adapter")
        return _instantiate(self.sections[name], {**self.given, **self.substitutes}, more)

    def make_callbacks(self) -> list[Any]:
        return [_instantiate(callback.section, callback.given, {}) for callback in self.callbacks]

    def _effective(self, flag: str) -> Any:
        """Returns the value that objects are made with."""
        return self.substitutes.get(flag, self.get(flag))

    @cached_property
    def _values(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, part in self.sections.items():
            if name in ROLES:
                values[name] = ROLES[name].name_of(self.classes[name])
            chosen = {flag: self.given.get(flag, v) for flag, v in part.defaults.items()}
            values |= _storable(chosen, self.texts)
        values["callbacks"] = [*self.python_callbacks, *map(_callback_entry, self.callbacks)]
        if self.python_objects:
            values[PYTHON_OBJECTS] = stand_in(", ".join(self.python_objects))
        return {flag: value for flag, value in values.items() if flag not in ("out", "resume")}


def changed_arguments(part: Section, made: Any) -> dict[str, Any]:
    """Returns the section's flags for which an object was made with another value than the default.

    An object that neither is a dataclass nor remembers its arguments has none.
    """
    if dataclasses.is_dataclass(made) and not isinstance(made, Configurable):
        arguments = {f.name: plain(getattr(made, f.name)) for f in dataclasses.fields(made)}
    else:
        arguments = getattr(made, "made_with", {})
    return {
        flag: arguments[name]
        for flag, default in part.defaults.items()
        if (name := part.argument(flag)) in arguments and arguments[name] != plain(default)
    }


def not_taken_by_method(flag: str) -> str:
    """Returns the error for a flag of every shipped method, which a user's method lacks."""
    return f"--method does not take --{flag}: let its __init__ pass **kwargs on to super()"


def _instantiate(part: Section, given: Mapping[str, Any], more: dict[str, Any]) -> Any:
    cls = part.cls
    if missing := part.required - given.keys():
        raise UsageError(f"{cls.__name__} needs --{min(missing)}: give it a value")
    try:
        return cls(**copy.deepcopy(part.arguments(given)) | more)
    except UsageError:
        raise
    except (ValueError, MisconfigurationException) as error:
        raise UsageError(f"{cls.__name__} refused its settings: {error}") from error


def _callback_entry(callback: CallbackConfig) -> dict[str, Any]:
    """Returns a callback as a config file lists it."""
    arguments = callback.section.arguments(_storable(callback.given, callback.texts))
    return {"class_path": CALLBACK.name_of(callback.section.cls), **arguments}


def _storable(values: Mapping[str, Any], texts: Mapping[str, str]) -> dict[str, Any]:
    """Returns the values in types that YAML can hold.

    A value that has no such form is replaced by its flag's text in `texts`, or left out without
    one.
    """
    storable = {}
    for flag, value in values.items():
        try:
            is_simple = value is None or type(value) in (bool, int, float, str)
            storable[flag] = value if is_simple else json.loads(json.dumps(value))
        except TypeError:
            if flag in texts:
                storable[flag] = texts[flag]
    return storable
