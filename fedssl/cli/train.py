"""`fedssl train`: from arguments to a checked experiment and its folder."""

import dataclasses
import time
from collections.abc import Sequence

from fedssl.cli.experiment import Experiment
from fedssl.cli.help import help_text
from fedssl.cli.run import Run
from fedssl.config.flags import Config
from fedssl.errors import UsageError
from fedssl.options.layers import NO_VALUE, Layer, read_arguments, read_file, shipped_config
from fedssl.quiet import quiet_lightning
from fedssl.run.hardware import Hardware
from fedssl.storage import RunFolder

_NOT_INHERITED = {"stop_after", *(field.name for field in dataclasses.fields(Hardware))}


def train(arguments: Sequence[str]) -> int:
    """Returns 0 when done or paused, 1 after a failure, and 128 + its number after a signal."""
    started = time.monotonic()
    layers = read_arguments(arguments)
    wants_help = any([layers[-1].pop("help", None), layers[-1].pop("h", None)])
    config = configure(layers)
    if wants_help:
        print(help_text(config))
        return 0
    with quiet_lightning():
        run = Run(config, started)
        return run.train(Experiment(config, run.options, run.hardware.device_type, run.folder))


def configure(layers: list[Layer]) -> Config:
    return Config([_base_layer(layers), *layers])


def _base_layer(layers: list[Layer]) -> Layer:
    """What lies beneath the user's files and flags: the resumed run, or the demo's recipe."""
    merged = {flag: text for layer in layers for flag, text in layer.items()}
    resume = merged.get("resume", "null")
    if resume not in ("null", "None", NO_VALUE):
        stored = RunFolder(resume).config
        if not stored.is_file():
            raise UsageError(f"--resume {resume} holds no config.yaml: give a run's folder")
        return {k: text for k, text in read_file(stored).items() if k not in _NOT_INHERITED}
    is_demo = merged.get("data.source", "demo") == "demo"
    return read_file(shipped_config("configs/demo.yaml")) if is_demo else {}
