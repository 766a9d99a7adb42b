"""Which settings stay when a later layer chooses another class."""

import inspect

from fedssl.options.sections import section
from fedssl.run.roles import Role


def lost_in_switch(role: Role, old: type, new: type) -> list[str]:
    """The flags of the old class that do not pass to the new one.

    Those of the role's base always pass. A shipped class otherwise starts from its own defaults,
    and a user's subclass keeps what its shipped ancestor would keep, so that it is compared with
    that ancestor on equal terms.
    """
    if old is new:
        return []
    shared = frozenset(name for base in role.base.__mro__ for name in _own_keywords(base))
    before, after = (section(cls, role.flag, shared).defaults for cls in (old, new))
    if _shipped_ancestor(old) is not _shipped_ancestor(new):
        return list(before)
    common = section(next(cls for cls in new.__mro__ if issubclass(old, cls)), role.flag, shared)
    # An argument that is declared again with another default is the new class's own.
    kept = {flag for flag in common.flags if flag in after and after[flag] == before.get(flag)}
    return [flag for flag in before if flag not in kept]


def _own_keywords(cls: type) -> list[str]:
    if not cls.__module__.startswith("fedssl.") or "__init__" not in vars(cls):
        return []
    return inspect.getfullargspec(inspect.unwrap(vars(cls)["__init__"])).kwonlyargs


def _shipped_ancestor(cls: type) -> type:
    return next(base for base in cls.__mro__ if base.__module__.startswith("fedssl."))
