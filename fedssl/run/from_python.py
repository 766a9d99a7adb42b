"""Finds the `Config` that describes the objects of a script, so that its run can store one.

Whatever no flag could make is named by a stand-in, such as `<Python MyDataset>`. The commands still
open such a run, but only its script can resume it.
"""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback

from fedssl import callbacks
from fedssl.errors import UsageError
from fedssl.federation import FedAvg, Federated, Pooled
from fedssl.methods import Method
from fedssl.options.declaring import Configurable, stand_in
from fedssl.options.sections import section
from fedssl.options.user_code import is_shipped
from fedssl.run.config import Config, changed_arguments
from fedssl.run.flags import DEFAULT_CLASSES, sections_for
from fedssl.run.parsing import convert_flags
from fedssl.run.roles import CALLBACK, ROLES
from fedssl.run.tracking import Tracking

_SECTION_OF_MEASURE = {
    callbacks.LinearProbe: "probe",
    callbacks.KNN: "knn",
    callbacks.FederatedClassifier: "classifier",
    callbacks.EffectiveRank: "rank",
}


def describe_objects(
    model: Federated | Method,
    pooled: Pooled | None,
    measures: Sequence[Callback],
    other_callbacks: Sequence[Callback],
    wandb: Tracking | None,
    options: Mapping[str, Any],
) -> Config:
    """Returns the config whose flags would make the same run. The arguments are those of `Run`."""
    objects = _objects_by_section(model, pooled, measures, wandb)
    chosen = {role: type(objects[role]) for role in ROLES.keys() & objects.keys()}
    classes = {**DEFAULT_CLASSES, **chosen}
    sections = sections_for(classes)
    given: dict[str, Any] = {}
    without_flags = []
    for name, made in objects.items():
        given |= changed_arguments(sections[name], made)
        if type(made) is not sections[name].cls:
            without_flags.append(type(made).__name__)
    own_measures = [type(m) for m in measures if not is_shipped(type(m))]
    without_flags += [cls.__name__ for cls in own_measures]
    if pooled:
        arguments = pooled.made_with
        given |= {name: arguments[name] for name in ("batch_size", "seed", "compile")}
        given["centralized"] = True
        without_flags.append(f"Pooled(images_per_epoch={arguments['images_per_epoch']})")
    config = Config(classes, given, python_objects=tuple(without_flags))
    config = replace(config, python_callbacks=tuple(map(_callback_entry, other_callbacks)))
    return config.with_values(_run_options(config, options, is_pooled=bool(pooled)))


def _objects_by_section(
    model: Federated | Method,
    pooled: Pooled | None,
    measures: Sequence[Callback],
    wandb: Tracking | None,
) -> dict[str, Any]:
    """Returns the script's objects under the names of their flags' sections, such as "server"."""
    objects: dict[str, Any]
    if isinstance(model, Federated):
        names = ("method", "data", "views", "partition", "algorithm", "server", "compression")
        objects = {name: getattr(model, name) for name in (*names, "privacy")}
        objects["federation"] = model
    else:
        assert pooled is not None
        objects = {"method": model, "data": pooled.data, "views": pooled.views, "server": FedAvg()}
    objects |= {"wandb": wandb, "adapter": objects["method"].adapter}
    for measure in measures:
        if name := _SECTION_OF_MEASURE.get(type(measure)):
            objects[name] = measure
    if "classifier" in objects:
        objects["task"] = objects["classifier"].task
    return {name: made for name, made in objects.items() if made is not None}


def _run_options(config: Config, options: Mapping[str, Any], is_pooled: bool) -> dict[str, Any]:
    """Returns the typed values of the keywords that `Run` takes, and refuses any other."""
    known = [*config.sections["run"].flags, *config.sections["hardware"].flags]
    known.remove("centralized")
    if is_pooled:  # a federation has its own
        known.append("precision")
    for name in options.keys() - known:
        close = difflib.get_close_matches(name, known, n=1)
        remedy = f"did you mean {close[0]}?" if close else f"it takes {', '.join(known)}"
        raise UsageError(f"Run has no option {name}; {remedy}")
    if options.get("resume") is True and not options.get("out"):
        raise UsageError("resume=True needs out: the folder of the run")
    if isinstance(options.get("resume"), bool):
        options = {**options, "resume": options["out"] if options["resume"] else None}
    texts = {name: str(value) for name, value in options.items()}
    return convert_flags(texts, config.sections.values())


def _callback_entry(callback: object) -> dict[str, Any]:
    """Returns a callback as a config file lists it, or a stand-in if its arguments are unknown."""
    cls: type = type(callback)
    if not isinstance(callback, Configurable):
        return {"class_path": stand_in(cls.__name__)}
    return {"class_path": CALLBACK.name_of(cls)} | changed_arguments(section(cls), callback)
