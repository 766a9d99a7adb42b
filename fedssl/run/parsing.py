"""Turns layers of text into one typed `Config`. Later layers override earlier ones.

A layer maps flags to their text, and comes from one config file or from the command line. A role is
a part of the run whose class a flag chooses, as `--method BYOL` does.
"""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

from fedssl.data.partitions import Natural
from fedssl.errors import UsageError
from fedssl.methods import Method
from fedssl.options.declaring import refuse_stand_in
from fedssl.options.layers import Layer, is_set, read_callbacks
from fedssl.options.marks import Cancels, ReplacedBy
from fedssl.options.sections import Section, section
from fedssl.run.config import (
    PYTHON_OBJECTS,
    CallbackConfig,
    Config,
    DroppedFlag,
    not_taken_by_method,
)
from fedssl.run.flags import DEFAULT_CLASSES, options_for, sections_for
from fedssl.run.roles import CALLBACK, ROLES
from fedssl.storage.migrations.run_options import upgrade_layer


def parse(layers: Sequence[Layer]) -> Config:
    """Returns the config that these layers give, with nothing but the defaults beneath them.

    It imports the classes that they name, and refuses an unknown flag or a value that is not of
    its flag's type or within its limits. `building.configure` adds what a training run starts from.
    """
    merger = _Merger()
    for layer in layers:
        merger.apply(upgrade_layer(layer))
    given = convert_flags(merger.texts, sections_for(merger.classes).values())
    return Config(
        merger.classes,
        given | _asked_of_data(merger.classes, given),
        merger.texts,
        _convert_callbacks(merger.callbacks),
        tuple(layers),
        tuple(each for each in merger.dropped.values() if each.flag not in merger.texts),
    )


def convert_flags(texts: Layer, sections: Iterable[Section]) -> dict[str, Any]:
    """Returns the typed value of each flag, which must belong to one of the sections."""
    owners = {flag: part for part in sections for flag in part.options}
    for flag in texts:
        if flag not in owners:
            raise UsageError(_unknown_flag_error(flag, owners))
    return {flag: owners[flag].convert(flag, text) for flag, text in texts.items()}


class _Merger:
    """Lays one layer over another, while the values are still text.

    Attributes:
        classes: The class that is chosen for each role so far.
        texts: The text of each other flag that is set so far.
        callbacks: A layer for each callback.
        dropped: The flags that were unset because a later layer chose another class.
    """

    def __init__(self) -> None:
        self.classes = dict(DEFAULT_CLASSES)
        self.texts: Layer = {}
        self.callbacks: list[Layer] = []
        self.dropped: dict[str, DroppedFlag] = {}

    def apply(self, layer: Layer) -> None:
        refuse_stand_in("", layer.get(PYTHON_OBJECTS, ""))
        for role in ROLES.keys() & layer.keys():
            self._switch_class(role, ROLES[role].find(layer[role]))
        self._unset_cancelled(layer)
        for flag, text in layer.items():
            if flag.startswith("callbacks"):
                self._edit_callbacks(flag.partition("#")[0], text)
            elif flag not in ROLES:
                self.texts[flag] = text

    def _switch_class(self, role: str, cls: type) -> None:
        old, self.classes[role] = self.classes[role], cls
        for flag in ROLES[role].flags_lost_in_switch(old, cls):
            if flag in self.texts:
                self.dropped[flag] = DroppedFlag(flag, self.texts.pop(flag), old.__name__)

    def _unset_cancelled(self, layer: Layer) -> None:
        """Unsets the earlier flags that would hide or contradict those of this layer."""
        if not self.texts:
            return
        for flag, option in options_for(self.classes).items():
            for mark in option.marks if is_set(layer, flag) else ():
                if isinstance(mark, Cancels):
                    self.texts.pop(mark.flag, None)
                elif isinstance(mark, ReplacedBy):
                    self.texts.pop(mark.switch, None)

    def _edit_callbacks(self, flag: str, text: str) -> None:
        if flag == "callbacks":
            self.callbacks = read_callbacks(text, f"--{flag}")
        elif flag == "callbacks+":
            self.callbacks += read_callbacks(text, f"--{flag}")
        elif self.callbacks:
            self.callbacks[-1][flag] = text
        else:
            raise UsageError(f"--{flag} belongs to no callback: put --callbacks+ CLASS before it")


def _asked_of_data(classes: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Returns the data flags that the chosen partition and task set."""
    asked = {f"data.{name}": value for name, value in classes["task"].data_options.items()}
    asked = {flag: value for flag, value in asked.items() if given.get(flag) is None}
    if issubclass(classes["partition"], Natural):
        asked["data.sites"] = True
    return asked


def _convert_callbacks(layers: list[Layer]) -> tuple[CallbackConfig, ...]:
    callbacks: list[CallbackConfig] = []
    for layer in layers:
        part = section(CALLBACK.find(layer.get("callbacks", "")), "callbacks")
        texts = {flag: text for flag, text in layer.items() if flag != "callbacks"}
        given = convert_flags(texts, [part])
        # A command that is run again with --resume names its callbacks a second time.
        if not any(known.section is part and known.given == given for known in callbacks):
            callbacks.append(CallbackConfig(part, given, texts))
    return tuple(callbacks)


def _unknown_flag_error(flag: str, owners: dict[str, Section]) -> str:
    """Returns the error for a flag that none of the sections has, with the closest that one has."""
    if flag in Method.other_flags:
        return not_taken_by_method(flag)
    prefix, _, name = flag.rpartition(".")
    if prefix == "adapter":
        return f"this --adapter has no option --{flag}: LoRA has rank and blocks, LastBlocks blocks"
    known = [*owners, *ROLES, "config", "callbacks+"]
    close = [other for other in known if other.rpartition(".")[2] == name]
    close += difflib.get_close_matches(flag, known, n=1, cutoff=0.8)
    remedy = f"did you mean --{close[0]}?" if close else "--help lists the flags"
    owner = next((part.cls.__name__ for part in owners.values() if part.prefix == prefix), None)
    scope = f" for {owner}" if owner and prefix in (*ROLES, "callbacks") else ""
    return f"unknown option --{flag}{scope}; {remedy}"
