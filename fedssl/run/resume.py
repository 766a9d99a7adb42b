"""Checks that a resumed run would end as an uninterrupted one does."""

from collections.abc import Mapping
from typing import Any

from fedssl.errors import UsageError
from fedssl.federation import Average, Federated, Pooled
from fedssl.methods import Method
from fedssl.options.declaring import is_stand_in
from fedssl.options.marks import CHANGEABLE
from fedssl.run.config import Config
from fedssl.run.idle import idle_flags, written_layers
from fedssl.storage import RunFolder
from fedssl.storage.migrations.resuming import StoredOptions


def keep_stored_precision(
    config: Config, experiment: Federated | Pooled, folder: RunFolder
) -> Config:
    """Returns the config of a resumed script with the precision that its run was stored with.

    On another machine `auto` might choose another precision. Likewise, a run whose secure
    aggregation used 32 bits keeps those. A federation is changed in place to match.
    """
    if not folder.config.exists():
        return config
    stored, values = folder.read_flags(), dict[str, Any]()
    if config["precision"] == "auto":
        values["precision"] = stored.get("precision", "auto")
    if isinstance(experiment, Federated):
        experiment.client_precision = values.get("precision", experiment.client_precision)
        if experiment.secure_threshold and stored.get("secure_bits") == "32":
            values["secure_bits"] = experiment.secure_bits = 32
    return config.with_values(values)


def check_resumable(
    checkpoint: Mapping[str, Any],
    identity: Mapping[str, Any],
    config: Config,
    method: Method,
    algorithm: Average | None,
) -> list[str]:
    """Refuses whatever would make the rest of the run differ from an uninterrupted one.

    Args:
        checkpoint: The run's checkpoint, which has the `identity` that the run began with.
        identity: The `data_fingerprint` of the images now and, in a simulation, the checksum of
            their `assignment` to clients.
        config: The resolved settings with which the run is to go on.
        method: The run's method.
        algorithm: The run's algorithm, or None for pooled training.

    Returns:
        Warnings to print, if the run must differ all the same.
    """
    stored, now = StoredOptions(checkpoint["config"]), config.values()
    has_same_images = checkpoint["data_fingerprint"] == identity["data_fingerprint"]
    has_same_clients = (
        "assignment" not in identity or checkpoint["assignment"] == identity["assignment"]
    )
    free = _free_flags(config) | stored.equivalent_flags(now, method, algorithm)
    if is_stand_in(stored.values.get("encoder")):
        free.add("encoder")  # a flag may name the code that a script gave as an object
    if has_same_images:
        free.add("data.fit")  # which does nothing to square images
    for flag, value in now.items():
        if stored.values.get(flag, value) != value and flag not in free:
            raise UsageError(
                f"--{flag} cannot change from {stored.values[flag]} to {value} on --resume: "
                "drop it, or start a new run with --config on this one's config.yaml"
            )
    if not has_same_images:
        _check_other_images(stored, now, method, has_same_clients)
    elif not has_same_clients:
        raise UsageError(
            "the clients would hold other images than this run began with: restore its "
            "--data.proxy or --partition"
        )
    _check_rounds(config, stored.values["rounds"], checkpoint["round"], algorithm)
    return stored.warnings(has_other_images=not has_same_images)


def _free_flags(config: Config) -> set[str]:
    """Returns the flags that may differ from the stored ones.

    Besides those marked `CHANGEABLE`, these are the flags that do nothing for the whole run and
    that the user does not give now. A script's defaults for them may have changed.
    """
    changeable = config.flags_marked(CHANGEABLE)
    written = {flag for layer in written_layers(config) for flag in layer}
    always_idle = {flag for flag, switch in idle_flags(config).items() if switch not in changeable}
    return changeable | (always_idle - written)


def _check_other_images(
    stored: StoredOptions, now: Mapping[str, Any], method: Method, has_same_clients: bool
) -> None:
    """Refuses to resume on images that differ from the run's first ones, with few exceptions."""
    if not stored.allows_other_images(now["data.source"]):
        raise UsageError(
            f"the images in {now['data.source']} are not the ones that this run began with: "
            "give the original --data.source, or use fedssl refit for new labels or sites"
            + stored.advice_on_other_images()
        )
    if method.per_image and not has_same_clients:
        raise UsageError(
            f"--method {now['method']} keeps a row for each image, and the data now has "
            "other images: start a new run, with this one as --encoder"
        )


def _check_rounds(config: Config, planned: int, done: int, algorithm: Average | None) -> None:
    """Refuses a new `--rounds` that would bend a schedule, and an end that is already past."""
    rounds, stop_round = config["rounds"], config.make("run").stop_round
    if rounds != planned and (flags := _flags_bound_to_last_round(config, algorithm)):
        raise UsageError(
            f"--rounds cannot change on --resume, as --{flags[0]} {config[flags[0]]} depends on "
            f"it: keep {planned}, and use --stop_after to pause"
        )
    if rounds < done:
        raise UsageError(f"--rounds {rounds} is below the {done} already done: raise it")
    if stop_round <= done < rounds:
        raise UsageError(f"--stop_after {stop_round} is not past round {done}: raise it")


def _flags_bound_to_last_round(config: Config, algorithm: Average | None) -> list[str]:
    """Returns the flags by which each round depends on how many there are in all."""
    schedules = {flag: v for flag, v in config.values().items() if flag.endswith("schedule")}
    flags = [flag for flag, schedule in schedules.items() if schedule in ("cosine", "linear")]
    if config["privacy.epsilon"]:
        flags.append("privacy.epsilon")
    if config["views.first_scale"] != 1:
        flags.append("views.first_scale")
    if algorithm and algorithm.needs_horizon:
        flags.append("algorithm")
    return flags
