"""Fills in the options that were left automatic, so that a stored config repeats its run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedssl.data import ImageData
from fedssl.data.facts import DataFacts
from fedssl.data.sources import BUILT_IN
from fedssl.errors import UsageError
from fedssl.federation import Federated, Pooled
from fedssl.options.declaring import is_stand_in
from fedssl.options.marks import CHANGEABLE, DEFINING, INCIDENTAL, NAMES_FILE
from fedssl.options.sizes import parse_size
from fedssl.run.config import Config
from fedssl.run.idle import idle_flags
from fedssl.site.precision import resolve_precision


def resolve(
    config: Config,
    data: DataFacts | None,
    parts: Mapping[str, Any] | None = None,
    experiment: Federated | Pooled | None = None,
) -> Config:
    """Returns the config with all that is automatic filled in, as far as these arguments tell.

    Paths become absolute, and the arguments that classes chose for themselves become flags.

    Args:
        config: The settings that the objects were made from.
        data: The data, which tells the size and range of the images. None if it is not read yet.
        parts: Other objects, such as the method, by the names of their sections.
        experiment: The federation or the pooled data. It tells the clients in a round, the rounds
            of an `--image_budget` and, unless its sites choose their own, the precision.
    """
    parts = dict(parts or {})
    if isinstance(data, ImageData):
        parts["data"] = data
    config = config.completed_by(parts)
    values = absolute_paths(config)
    if "method" in parts and "method.user_temperature" in config.options:
        values["method.user_temperature"] = parts["method"].user_temperature
    if data is None:
        values |= _data_options_as_stored(config)
    else:
        values |= {f"data.{name}": value for name, value in data.size_options.items()}
        values["data.alpha"] = data.levels.alpha
        if data.range:
            values["data.range"] = list(map(float, data.range))
        if config.resume:
            values["data.split"] = None  # it is the run's own, wherever the folder is moved
    if experiment is None:
        return config.with_values(values)
    if budget := config["image_budget"]:
        values["rounds"] = _rounds_for_budget(budget, experiment)
    if isinstance(experiment, Federated):
        values["clients_per_round"] = experiment.clients_per_round
    if not (isinstance(experiment, Federated) and experiment.is_deployed):
        device_type = config.make("hardware").device_type
        values["precision"] = resolve_precision(config["precision"], device_type)
    return config.with_values(values)


def absolute_paths(config: Config) -> dict[str, Any]:
    """Returns the absolute path, or list of them, for each flag that names files to read."""
    flags = config.flags_marked(NAMES_FILE)
    if config.start and not config.substitutes:
        flags.add("encoder")
    paths: dict[str, Any] = {}
    for flag in flags:
        value = config.get(flag)
        if not value or is_stand_in(value) or value in list(BUILT_IN):
            continue
        is_list = isinstance(value, list) or flag == "data.labels"  # a script may give one table
        names = value if isinstance(value, list) else [value]
        absolute = [str(Path(name).expanduser().resolve()) for name in names]
        paths[flag] = absolute if is_list else absolute[0]
    return paths


def facts_for_comparing(config: Config) -> dict[str, Any]:
    """Returns the entries of `summary.json` by which `fedssl compare` groups the run with others.

    `compare` loads no class, so it cannot read the options' declarations itself. The entries are:

    - `seeds`: those of the run, the partition and the data.
    - `if_absent`: the default of each option that the run changes.
    - `without_effect`: the flags that make no difference to the run's result.
    """
    values = config.values()
    free = config.flags_marked(CHANGEABLE) - config.flags_marked(DEFINING)
    changed = {
        flag: default
        for flag, default in config.defaults().items()
        if flag not in free and values.get(flag, default) != default
    }
    partition_seed = values.get("partition.seed")
    seeds = {
        "run": values["seed"],
        "partition": values["seed"] if partition_seed is None else partition_seed,
        "data": values["data.seed"],
    }
    without_effect = sorted(config.flags_marked(INCIDENTAL) | idle_flags(config).keys())
    return {"seeds": seeds, "if_absent": changed, "without_effect": without_effect}


def _data_options_as_stored(config: Config) -> dict[str, Any]:
    """Returns a given image size and range as a run stores them, such as [256, 128] for 256x128."""
    values: dict[str, Any] = {}
    if config["data.image_size"] is not None:
        size = parse_size(config["data.image_size"])
        values["data.image_size"] = size if isinstance(size, int) else list(size)
    if ends := config.levels().range:
        values["data.range"] = list(ends)
    return values


def _rounds_for_budget(budget: int, experiment: Federated | Pooled) -> int:
    """Returns the number of rounds in which training sees about `budget` images.

    It is fixed in advance from the images of a mean round, as schedules must know the last round.
    """
    if isinstance(experiment, Pooled):
        images = float(experiment.images_per_epoch or sum(map(len, experiment.assignment.members)))
    elif experiment.privacy:
        raise UsageError(
            "--privacy cannot cover --image_budget, as the number of rounds would tell how many "
            "images the clients hold: give --rounds"
        )
    else:
        images = experiment.images_per_round() * (1 - experiment.dropout)
    if not 0 < images <= 2 * budget:
        raise UsageError(
            f"--image_budget {budget} fits no round, as one sees {images:,.0f} images: change it, "
            "or give --rounds"
        )
    return max(round(budget / images), 1)
