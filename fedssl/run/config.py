"""Layers of text become one typed configuration, which makes the objects of a run."""

import dataclasses
import difflib
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning.pytorch.utilities.exceptions import MisconfigurationException

from fedssl.callbacks import KNN, EffectiveRank, FederatedClassifier, LinearProbe
from fedssl.data import ImageData, Views
from fedssl.data.levels import Levels
from fedssl.data.partitions import Natural
from fedssl.errors import UsageError
from fedssl.federation import Federation, Privacy
from fedssl.methods import Method
from fedssl.models.adapters import Full
from fedssl.models.export import is_exported
from fedssl.models.origin import Origin
from fedssl.models.published import hub_name, names_weights
from fedssl.options.declaring import Configurable, is_stand_in, plain, refuse_stand_in, stand_in
from fedssl.options.layers import Layer, is_set, read_entries
from fedssl.options.sections import Section, section
from fedssl.run.hardware import Hardware
from fedssl.run.options import RunOptions
from fedssl.run.roles import CALLBACK, ROLES
from fedssl.run.tracking import Tracking
from fedssl.storage.migrations import as_flags

_PARTS = (*ROLES, "data", "views", "privacy", "client_folder", "clients", "elsewhere")
_AS_THE_PROBE = ("every", "labels", "hidden_labels")
# A layer that sets the first cancels an earlier layer's others, which would hide or contradict it.
_CANCELS = {
    "local_epochs": ["local_steps"],
    "rounds": ["image_budget"],
    "clients_per_round": ["participation"],
    "privacy.epsilon": ["privacy.noise_multiplier"],
    "privacy.noise_multiplier": ["privacy.epsilon"],
    "encoder": ["encoder_blocks", "candidates"],
}
# The key under which a run from Python names the objects that no flag describes.
_OBJECTS = "python_objects"


class Config:
    """Every option of a run under its flag's name. Later layers override earlier ones."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.classes: dict[str, Any] = {flag: role.default for flag, role in ROLES.items()}
        self._texts: Layer = {}
        self._callbacks: list[Layer] = []
        self._python_callbacks: list[dict[str, Any]] = []
        self.python_objects: list[str] = []
        # The encoder is made from these in place of its flags, which still tell where it came from.
        self.stand_ins: dict[str, Any] = {}
        self.remarks: list[str] = []
        self._dropped: dict[str, tuple[str, str]] = {}
        self.layers = layers
        for layer in layers:
            self._apply(dict(as_flags(layer)))
        self.sections = _sections(self.classes)
        self.given: dict[str, Any] = {}
        self.give(self._texts)
        if issubclass(self.classes["partition"], Natural):
            self.given["data.sites"] = True
        for name, value in self.classes["task"].data_options.items():
            if self.given.get(f"data.{name}") is None:
                self.given[f"data.{name}"] = value

    @classmethod
    def describing(cls, objects: Mapping[str, Any], callbacks: Sequence[Any]) -> "Config":
        """The options that would make these objects, each given under its group's name."""
        config = cls([])
        config.classes |= {name: type(objects[name]) for name in ROLES.keys() & objects.keys()}
        config.sections = _sections(config.classes)
        for name, made in objects.items():
            config.given |= _changed(config.sections[name], made)
            if type(made) is not config.sections[name].cls:
                config.python_objects.append(type(made).__name__)
        config._python_callbacks = list(map(_entry_for, callbacks))
        return config

    def give(self, layer: Layer) -> None:
        """Give values to flags of the classes that are chosen."""
        self.given |= _convert(layer, self.sections.values())

    def __getitem__(self, flag: str) -> Any:
        return self.values()[flag]

    @property
    def start(self) -> str | None:
        """The file or run that `--encoder` names, if any. A user's method may lack that flag."""
        encoder = (self.values() | self.stand_ins).get("encoder")
        return encoder if encoder and is_exported(encoder) else None

    @property
    def origin(self) -> Origin:
        """That of the encoder, before any method is made."""
        values = self.values() | self.stand_ins
        name = hub_name(values.get("encoder") or "resnet18")
        pretrained = self.given.get("pretrained", values.get("pretrained") or names_weights(name))
        return Origin(name, pretrained, values.get("encoder_weights"), values.get("encoder_blocks"))

    def make(self, name: str, **more: Any) -> Any:
        """The object that a group of flags describes."""
        part = self.sections[name]
        # Only then, as a user's method need not take one.
        if name == "method" and self.classes["adapter"] is not Full:
            if "adapter" not in section(self.classes[name]).flags:
                raise UsageError(_unknown("adapter", {}))
            more["adapter"] = self.make("adapter")
        made = _instantiate(part, self.given | self.stand_ins, more)
        # A subclass may fill in its parents' arguments, and the stored config must say so.
        for flag, value in _changed(part, made).items():
            if not is_stand_in(value):
                self.given.setdefault(flag, value)
        return made

    def changeable(self) -> set[str]:
        """The flags to which a resumed run may give another value."""
        flags = (f for part in self.sections.values() for f in part.flags if part.may_change(f))
        return {"callbacks", *flags}

    def defaults(self) -> dict[str, Any]:
        """Which is also what a stored run did about each option that it does not name."""
        return {f: plain(v) for part in self.sections.values() for f, v in part.defaults.items()}

    def dropped(self) -> list[str]:
        """A line for each setting that a switch of class took away, and that was not set again."""
        lines, values = [], self.values()
        for flag, (text, old) in self._dropped.items():
            if flag not in self._texts and str(values.get(flag)) != text:
                role = flag.partition(".")[0]
                now = f"uses {values[flag]}" if flag in values else "has no such option"
                lines.append(f"Dropped --{flag} {text}, which was for {old}: {values[role]} {now}.")
        return lines

    def code_for_sites(self) -> list[type | str]:
        """Returns the classes, and the import paths of the functions, that clients train with."""
        encoder = self.values().get("encoder") or ""
        return [*self.classes.values(), *([encoder] if Origin(encoder).is_own else [])]

    def chosen_code(self) -> list[type | str]:
        """Returns `code_for_sites` and the classes of the callbacks."""
        return [*self.code_for_sites(), *(part.cls for part, _, _ in self._callback_settings())]

    def arguments(self, name: str) -> dict[str, Any]:
        """What `make` would give the group's class."""
        return self.sections[name].arguments(self.given)

    def levels(self) -> Levels:
        options = (self[f"data.{key}"] for key in ("channels", "range", "fit", "alpha"))
        return dataclasses.replace(Levels.parse(*options), tile=self["data.tile"])

    def is_changed(self, name: str) -> bool:
        """Whether any flag of a group differs from its default."""
        defaults = self.sections[name].defaults
        return any(self.given.get(flag, default) != default for flag, default in defaults.items())

    def make_callbacks(self) -> list[Any]:
        return [_instantiate(part, given, {}) for part, given, _ in self._callback_settings()]

    def values(self) -> dict[str, Any]:
        """All options as plain data, under their flags' names."""
        values: dict[str, Any] = {}
        for name, part in self.sections.items():
            if name in ROLES:
                values[name] = ROLES[name].name_of(self.classes[name])
            chosen = {flag: self.given.get(flag, part.defaults[flag]) for flag in part.flags}
            values |= _plain(chosen, self._texts)
        values["callbacks"] = self._python_callbacks + [
            {"class_path": CALLBACK.name_of(part.cls)}
            | {part.argument(flag): value for flag, value in _plain(given, texts).items()}
            for part, given, texts in self._callback_settings()
        ]
        if self.python_objects:
            values[_OBJECTS] = stand_in(", ".join(self.python_objects))
        return {flag: value for flag, value in values.items() if flag not in ("out", "resume")}

    def nested(self) -> dict[str, Any]:
        """The same, grouped as in a config file."""
        values = self.values()
        tree = {flag: v for flag, v in values.items() if "." not in flag and flag not in ROLES}
        for flag, value in values.items():
            group, _, name = flag.partition(".")
            if name or group in ROLES:
                tree.setdefault(group, {})[name or "class_path"] = value
        return tree

    def help(self, groups: Iterable[str]) -> str:
        """Each group's flags, and for a class the others that can be chosen."""
        texts = []
        for name in groups:
            heading = f"{name}:"
            if name in ROLES:
                choices = ", ".join([*ROLES[name].built_in, "module.Class"])
                heading = f"{name}, for {self[name]}:\n  --{name} CLASS\n{' ' * 24}{choices}"
            texts.append(f"{heading}\n{self.sections[name].help().rstrip()}")
        return "\n\n".join(texts)

    def _apply(self, layer: Layer) -> None:
        refuse_stand_in("", layer.get(_OBJECTS, ""))
        for flag in ROLES.keys() & layer.keys():
            self._switch(flag, ROLES[flag].find(layer.pop(flag)))
        for flag in _CANCELS.keys() & layer.keys():
            for other in _CANCELS[flag] if is_set(layer, flag) else ():
                self._texts.pop(other, None)
        for flag, text in layer.items():
            if flag.startswith("callbacks"):
                self._edit_callbacks(flag.partition("#")[0], text)
            else:
                self._texts[flag] = text

    def _switch(self, flag: str, cls: type) -> None:
        old, self.classes[flag] = self.classes[flag], cls
        for lost in ROLES[flag].lost_in_switch(old, cls):
            if lost in self._texts:
                self._dropped[lost] = self._texts.pop(lost), old.__name__

    def _edit_callbacks(self, flag: str, text: str) -> None:
        if flag in ("callbacks", "callbacks+"):
            kept = self._callbacks if flag == "callbacks+" else []
            self._callbacks = kept + read_entries(text, f"--{flag}")
        elif self._callbacks:
            self._callbacks[-1][flag] = text
        else:
            raise UsageError(f"--{flag} belongs to no callback: put --callbacks+ CLASS before it")

    def _callback_settings(self) -> list[tuple[Section, dict[str, Any], Layer]]:
        settings: list[tuple[Section, dict[str, Any], Layer]] = []
        for entry in map(dict, self._callbacks):
            part = section(CALLBACK.find(entry.pop("callbacks", "")), "callbacks")
            given = _convert(entry, [part])
            # A command that is run again with --resume names its callbacks a second time.
            if (part, given) not in [known[:2] for known in settings]:
                settings.append((part, given, entry))
        return settings


def _sections(classes: dict[str, type]) -> dict[str, Section]:
    return {
        "run": section(RunOptions),
        "hardware": section(Hardware),
        "federation": section(Federation, "", _PARTS),
        "method": section(classes["method"], "method", ("adapter",), tuple(Method.other_flags)),
        "adapter": section(classes["adapter"], "adapter"),
        "data": section(ImageData, "data"),
        "views": section(Views, "views"),
        **{role: section(classes[role], role) for role in ("partition", "algorithm", "server")},
        "compression": section(classes["compression"], "compression"),
        "privacy": section(Privacy, "privacy"),
        "probe": section(LinearProbe, "probe", ("every",)),
        "knn": section(KNN, "knn", _AS_THE_PROBE),
        "classifier": section(FederatedClassifier, "classifier", (*_AS_THE_PROBE, "task")),
        "task": section(classes["task"], "task"),
        "rank": section(EffectiveRank, "rank", ("every",)),
        "wandb": section(Tracking, "wandb"),
    }


def _changed(part: Section, made: Any) -> dict[str, Any]:
    """The flags for which the object was made with another value than the default."""
    if dataclasses.is_dataclass(made) and not isinstance(made, Configurable):
        arguments = {f.name: plain(getattr(made, f.name)) for f in dataclasses.fields(made)}
    else:
        arguments = getattr(made, "made_with", {})
    known = {f: arguments[part.argument(f)] for f in part.flags if part.argument(f) in arguments}
    return {flag: value for flag, value in known.items() if value != plain(part.defaults[flag])}


def _entry_for(callback: object) -> dict[str, Any]:
    """Lightning's own callbacks do not remember their arguments."""
    cls: type = type(callback)
    if not isinstance(callback, Configurable):
        return {"class_path": stand_in(cls.__name__)}
    return {"class_path": CALLBACK.name_of(cls)} | _changed(section(cls), callback)


def _convert(texts: Layer, sections: Iterable[Section]) -> dict[str, Any]:
    owners = {flag: part for part in sections for flag in part.flags}
    for flag in texts:
        if flag not in owners:
            raise UsageError(_unknown(flag, owners))
    return {flag: owners[flag].convert(flag, text) for flag, text in texts.items()}


def _unknown(flag: str, owners: dict[str, Section]) -> str:
    if flag in Method.other_flags or flag == "adapter":
        return f"--method does not take --{flag}: let its __init__ pass **kwargs on to super()"
    group, _, name = flag.rpartition(".")
    if group == "adapter":
        return f"this --adapter has no option --{flag}: LoRA has rank and blocks, LastBlocks blocks"
    known = [*owners, *ROLES, "config", "callbacks+"]
    close = [other for other in known if other.rpartition(".")[2] == name]
    close += difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
    remedy = f"did you mean --{close[0]}?" if close else "--help lists the flags"
    owner = next((part.cls.__name__ for part in owners.values() if part.prefix == group), None)
    scope = f" for {owner}" if owner and group in (*ROLES, "callbacks") else ""
    return f"unknown option --{flag}{scope}; {remedy}"


def _instantiate(part: Section, given: dict[str, Any], more: dict[str, Any]) -> Any:
    cls = part.cls
    if missing := part.required - given.keys():
        raise UsageError(f"{cls.__name__} needs --{min(missing)}: give it a value")
    try:
        return cls(**part.arguments(given) | more)
    except UsageError:
        raise
    except (ValueError, MisconfigurationException) as error:
        raise UsageError(f"{cls.__name__} refused its settings: {error}") from error


def _plain(values: dict[str, Any], texts: Layer) -> dict[str, Any]:
    """An object that YAML cannot hold stands as the text that made it, or else is left out."""
    plain = {}
    for flag, value in values.items():
        try:
            is_simple = value is None or type(value) in (bool, int, float, str)
            plain[flag] = value if is_simple else json.loads(json.dumps(value))
        except TypeError:
            if flag in texts:
                plain[flag] = texts[flag]
    return plain
