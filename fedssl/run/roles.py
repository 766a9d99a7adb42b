"""The parts of a run that a flag fills with a class, such as `--method BYOL`.

Each such part is a role. A class that fedssl ships is found by its name in the role's modules, and
a user's by `module.Class`, so there is no registry to edit.

A mark is a fact about a flag, such as that a deployment's sites take it from the server
(`options/marks.py`).
"""

import inspect
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import lightning.pytorch.callbacks

from fedssl import baselines, callbacks, federation, methods
from fedssl.data import partitions
from fedssl.errors import UsageError
from fedssl.heads import tasks
from fedssl.heads.task import Task
from fedssl.models import adapters
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.layers import NO_VALUE
from fedssl.options.marks import (
    FOR_SITES,
    INHERITED,
    NEEDS_CLIENTS,
    NEEDS_TRAINING,
    AnyMark,
    Needs,
)
from fedssl.options.sections import Option, section
from fedssl.options.user_code import import_named, is_shipped


@dataclass(frozen=True)
class Role:
    """A part of a run that a flag fills with a class.

    Attributes:
        flag: The flag, which is also the prefix of the class's own flags.
        base: The class that every choice must derive from.
        default: The class where the flag is not given.
        modules: The modules whose `__all__` has the classes that fedssl ships for it.
        help: What the class decides.
        marks: The marks of the flag, and of the flags of its class.
        class_marks: Further marks of the flags of its class.
    """

    flag: str
    base: type
    default: type | None
    modules: tuple[ModuleType, ...]
    help: str = ""
    marks: tuple[AnyMark, ...] = ()
    class_marks: tuple[AnyMark, ...] = ()

    @cached_property
    def built_in(self) -> dict[str, type]:
        """The classes that fedssl ships for the role, by name. An abstract base is left out."""
        exported = {n: getattr(module, n) for module in self.modules for n in module.__all__}
        return {
            name: cls
            for name, cls in exported.items()
            if self._is_subclass(cls) and (cls is not self.base or cls is self.default)
        }

    @property
    def section_marks(self) -> tuple[AnyMark, ...]:
        """The marks that every flag of the chosen class has."""
        return (*self.marks, *self.class_marks)

    @cached_property
    def option(self) -> Option:
        """The flag that chooses the class."""
        words = f"{self.help} One of {', '.join(self.built_in)} or module.Class."
        default = self.default and self.default.__name__
        return Option(self.flag, type, default, words, own_marks=self.marks)

    def find(self, name: str) -> type:
        """Returns the shipped class of that name, in any letter case, or imports `module.Class`."""
        refuse_stand_in(self.flag, name)
        if "." in name:
            return self._import(name)
        if self.default is federation.Uncompressed and name.lower() in ("none", "null"):
            return self.default
        for known, cls in self.built_in.items():
            if known.lower() == name.lower().replace("_", "").replace("-", ""):
                return cls
        raise UsageError(
            f"--{self.flag} must be one of {', '.join(self.built_in)} or module.Class, "
            f"not {name.strip(NO_VALUE)!r}"
        )

    def name_of(self, cls: type) -> str:
        """Returns the name under which `find` finds the class."""
        is_built_in = self.built_in.get(cls.__name__) is cls
        return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"

    def flags_lost_in_switch(self, old: type, new: type) -> list[str]:
        """Returns the flags to unset when a later file or flag replaces class `old` by `new`.

        For example, `--method BYOL` over a config for SimCLR drops its `--method.temperature`.
        The flags of the role's base class are always kept. One of fedssl's own classes otherwise
        starts from its defaults. A user's subclass keeps the values that were set for its ancestor
        in fedssl, so that the two are compared on equal terms.
        """
        if old is new:
            return []
        of_base = tuple(name for base in self.base.__mro__ for name in _keyword_arguments(base))
        old_defaults = section(old, self.flag, of_base).defaults
        if _shipped_ancestor(old) is not _shipped_ancestor(new):
            return list(old_defaults)
        new_defaults = section(new, self.flag, of_base).defaults
        common_ancestor = next(cls for cls in new.__mro__ if issubclass(old, cls))
        # An argument that is declared again with another default is the new class's own.
        kept = {
            flag
            for flag in section(common_ancestor, self.flag, of_base).flags
            if flag in new_defaults and new_defaults[flag] == old_defaults.get(flag)
        }
        return [flag for flag in old_defaults if flag not in kept]

    def _import(self, path: str) -> type:
        cls = import_named(self.flag, path)
        if not self._is_subclass(cls):
            raise UsageError(f"--{self.flag} {path} must be a subclass of {self.base.__name__}")
        return cls

    def _is_subclass(self, cls: object) -> bool:
        return isinstance(cls, type) and issubclass(cls, self.base)


def _keyword_arguments(cls: type) -> list[str]:
    """Returns the keyword-only arguments of a shipped class's own constructor."""
    if not is_shipped(cls) or "__init__" not in vars(cls):
        return []
    return inspect.getfullargspec(inspect.unwrap(vars(cls)["__init__"])).kwonlyargs


def _shipped_ancestor(cls: type) -> type:
    """Returns the class itself if fedssl ships it, and else its nearest ancestor that it ships."""
    return next(base for base in cls.__mro__ if is_shipped(base))


ROLES = {
    role.flag: role
    for role in [
        Role(
            "method",
            methods.Method,
            methods.SimCLR,
            (methods, baselines),
            "The loss that each client minimises.",
            marks=(FOR_SITES,),
            class_marks=(NEEDS_TRAINING,),
        ),
        Role(
            "adapter",
            adapters.Adapter,
            adapters.Full,
            (adapters,),
            "Which part of the encoder trains.",
            marks=(FOR_SITES,),
        ),
        Role(
            "partition",
            partitions.Partition,
            partitions.IID,
            (partitions,),
            "Which client holds which images.",
            marks=(FOR_SITES,),
        ),
        Role(
            "algorithm",
            federation.Average,
            federation.Average,
            (federation, baselines),
            "What clients and server exchange, and how it is combined.",
            marks=(NEEDS_CLIENTS, NEEDS_TRAINING, FOR_SITES),
        ),
        Role(
            "compression",
            federation.Compression,
            federation.Uncompressed,
            (federation,),
            "How a client's update is made smaller.",
            marks=(NEEDS_CLIENTS, NEEDS_TRAINING, FOR_SITES),
        ),
        Role(
            "server",
            federation.Server,
            federation.FedAdam,
            (federation,),
            "The server's step on the combined update.",
            marks=(NEEDS_TRAINING, FOR_SITES),
        ),
        Role(
            "task",
            Task,
            tasks.Auto,
            (tasks,),
            "What the classifier predicts, and how its head is fitted.",
            marks=(INHERITED, FOR_SITES),
            class_marks=(Needs("classifier.enabled"),),
        ),
    ]
}
CALLBACK = Role(
    "callbacks", lightning.pytorch.Callback, None, (lightning.pytorch.callbacks, callbacks)
)
