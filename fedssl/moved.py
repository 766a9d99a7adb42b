"""Keeps the modules of earlier releases importable under the paths that they had."""

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

# Each former module, and those that now hold its names.
MODULES = {
    "callbacks.exhibitor": ["callbacks.report_samples"],
    "cli.classes": ["run.roles"],
    "cli.config": ["run.config"],
    "cli.experiment": ["cli.former", "run.building", "run.settings"],
    "evaluation.intervals": ["intervals"],
    "federation.keeping": ["federation.subsets"],
    "federation.report": ["federation.round_metrics"],
    "federation.sites": ["federation.simulator"],
    "federation.steps": ["federation.loss_runners"],
    "federation.uploads": ["federation.round"],
    "runs": ["storage", "storage.checkpoints"],
    **{f"cli.{name}": [f"options.{name}"] for name in ("layers", "sections")},
    **{f"cli.{name}": [f"run.{name}"] for name in ("hardware", "options", "tracking")},
    **{f"cli.{name}": ["cli.former", f"run.{name}"] for name in ("describe", "resume", "run")},
    **{
        f"runs.{name}": [f"storage.{name}"]
        for name in ("checkpoints", "exhibits", "folder", "metrics", "record")
    },
}
# The names that changed as they moved.
NAMES = {"Exhibitor": "ReportSamples", "RoundReport": "RoundMetrics", "Sites": "Simulator"}


def keep_importable() -> None:
    sys.meta_path.append(_Forwarding())


class _Forwarding(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, former = name.partition(".")
        is_former = package == "fedssl" and former in MODULES
        return ModuleSpec(name, self, is_package=True) if is_former else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("fedssl."))


def _find(former: str, name: str) -> object:
    for home in MODULES[former]:
        module = import_module(f"fedssl.{home}")
        if hasattr(module, NAMES.get(name, name)):
            return getattr(module, NAMES.get(name, name))
    raise AttributeError(f"module 'fedssl.{former}' has no attribute {name!r}")
