"""From the name of a class to the class. There is no registry to edit."""

import inspect
from dataclasses import dataclass
from types import ModuleType

import lightning.pytorch.callbacks

from fedssl import baselines, callbacks, federation, methods
from fedssl.data import partitions
from fedssl.errors import UsageError
from fedssl.heads import tasks
from fedssl.heads.task import Task
from fedssl.models import adapters
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.sections import section
from fedssl.options.user_code import import_named


@dataclass(frozen=True)
class Role:
    """A part of a run that a flag fills with a class."""

    flag: str
    base: type
    default: type | None
    modules: tuple[ModuleType, ...]

    @property
    def built_in(self) -> dict[str, type]:
        found = {name: getattr(module, name) for module in self.modules for name in module.__all__}
        usable = {name: cls for name, cls in found.items() if self._fits(cls)}
        return {
            name: cls for name, cls in usable.items() if cls is not self.base or cls is self.default
        }

    def find(self, name: str) -> type:
        """A built-in class, in any letter case, or `module.Class`."""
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
            f"not {name.strip(chr(0))!r}"
        )

    def name_of(self, cls: type) -> str:
        is_built_in = self.built_in.get(cls.__name__) is cls
        return cls.__name__ if is_built_in else f"{cls.__module__}.{cls.__qualname__}"

    def lost_in_switch(self, old: type, new: type) -> list[str]:
        """The flags of the old class that do not pass to the new one.

        Those of the base always pass. A shipped class otherwise starts from its own defaults, and
        a user's subclass keeps what its shipped ancestor would keep, so that it is compared with
        that ancestor on equal terms.
        """
        if old is new:
            return []
        shared = tuple(name for base in self.base.__mro__ for name in _own_keywords(base))
        before, after = (section(cls, self.flag, shared).defaults for cls in (old, new))
        if _shipped_ancestor(old) is not _shipped_ancestor(new):
            return list(before)
        common = section(next(c for c in new.__mro__ if issubclass(old, c)), self.flag, shared)
        # An argument that is declared again with another default is the new class's own.
        kept = {flag for flag in common.flags if flag in after and after[flag] == before.get(flag)}
        return [flag for flag in before if flag not in kept]

    def _import(self, path: str) -> type:
        cls = import_named(self.flag, path)
        if not self._fits(cls):
            raise UsageError(f"--{self.flag} {path} must be a subclass of {self.base.__name__}")
        return cls

    def _fits(self, cls: object) -> bool:
        return isinstance(cls, type) and issubclass(cls, self.base)


def _own_keywords(cls: type) -> list[str]:
    if not cls.__module__.startswith("fedssl.") or "__init__" not in vars(cls):
        return []
    return inspect.getfullargspec(inspect.unwrap(vars(cls)["__init__"])).kwonlyargs


def _shipped_ancestor(cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__.startswith("fedssl."))


ROLES = {
    role.flag: role
    for role in [
        Role("method", methods.Method, methods.SimCLR, (methods, baselines)),
        Role("adapter", adapters.Adapter, adapters.Full, (adapters,)),
        Role("partition", partitions.Partition, partitions.IID, (partitions,)),
        Role("algorithm", federation.Average, federation.Average, (federation, baselines)),
        Role("compression", federation.Compression, federation.Uncompressed, (federation,)),
        Role("server", federation.Server, federation.FedAdam, (federation,)),
        Role("task", Task, tasks.Auto, (tasks,)),
    ]
}
CALLBACK = Role(
    "callbacks", lightning.pytorch.Callback, None, (lightning.pytorch.callbacks, callbacks)
)
