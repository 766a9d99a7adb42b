"""What may change when a run goes on."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError
from fedssl.federation import Average, Federated, Pooled
from fedssl.methods import Method
from fedssl.options.declaring import is_stand_in
from fedssl.run.config import Config
from fedssl.storage import RunFolder
from fedssl.storage.migrations import (
    FAULTS,
    OLD_READING,
    going_on,
    may_be_read_otherwise,
    same_as_auto,
)


def keep_precision(config: Config, experiment: Federated | Pooled, folder: RunFolder) -> None:
    """Give a resumed script the precision that its run has, where `auto` might choose another.

    A masked run that began with 32 bits for each weight goes on with those.
    """
    is_masked = isinstance(experiment, Federated) and experiment.secure_threshold
    if is_masked and folder.config.exists() and folder.read_flags().get("secure_bits") == "32":
        config.given["secure_bits"] = experiment.secure_bits = 32  # type: ignore[union-attr]
    if config["precision"] == "auto" and folder.config.exists():
        config.given["precision"] = folder.read_flags().get("precision", "auto")
        if isinstance(experiment, Federated):
            experiment.client_precision = config["precision"]


def check_resumable(
    checkpoint: Mapping[str, Any],
    now: Mapping[str, Any],
    config: Config,
    method: Method,
    algorithm: Average | None,
) -> list[str]:
    """Refuse whatever would make the rest of the run differ from an uninterrupted one.

    Returns a line if it must differ all the same, because the run began with a fault.
    """
    before, after = going_on(checkpoint["config"]), now["config"]
    is_same_data = checkpoint["data_fingerprint"] == now["data_fingerprint"]
    has_same_clients = "assignment" not in now or checkpoint["assignment"] == now["assignment"]
    free = config.changeable()
    if not after.get("method.user_verification"):
        free |= {"method.user_vectors", "method.user_temperature"}
    if is_stand_in(before.get("encoder")):
        free.add("encoder")  # a flag may name the code that a script gave as an object
    if is_same_data:
        free.add("data.fit")  # which does nothing to square images
    for flag, value in same_as_auto(method, algorithm).items():
        if (before.get(flag), after.get(flag)) == (value, "auto"):
            free.add(flag)
    for flag, value in after.items():
        if before.get(flag, value) != value and flag not in free:
            raise UsageError(
                f"--{flag} cannot change from {before[flag]} to {value} on --resume: drop it, "
                "or start a new run with --config on this one's config.yaml"
            )
    notes = [f"It began with {before[FAULTS]}, and goes on without."] if FAULTS in before else []
    if not is_same_data:
        names = {Path(options["data.source"]).name for options in (before, after)}
        if OLD_READING not in before or len(names) > 1:
            complaint = (
                f"the images in {after['data.source']} are not the ones that this run began with: "
                "give the original --data.source, or use fedssl refit for new labels or sites"
            )
            if may_be_read_otherwise(checkpoint["config"]):
                complaint += (
                    ". If they have not changed, the fedssl that began the run misread their "
                    "labels or pixels: see fedssl inspect, and refit or start a new run"
                )
            raise UsageError(complaint)
        if method.per_image and not has_same_clients:
            raise UsageError(
                f"--method {after['method']} keeps a row for each image, and the data now has "
                "other images: start a new run, with this one as --encoder"
            )
        notes.append(
            "Its images have changed or are now read correctly, so held-out ones may have been "
            "trained on."
        )
    elif not has_same_clients:
        raise UsageError(
            "the clients would hold other images than this run began with: restore its "
            "--data.proxy or --partition"
        )
    if after["rounds"] != before["rounds"]:
        bound = [
            f for f, v in after.items() if f.endswith("schedule") and v in ("cosine", "linear")
        ]
        bound += ["privacy.epsilon"] * bool(after.get("privacy.epsilon"))
        bound += ["views.first_scale"] * (after.get("views.first_scale", 1) != 1)
        bound += ["algorithm"] * bool(algorithm and algorithm.needs_horizon)
        if bound:
            raise UsageError(
                f"--rounds cannot change on --resume, as --{bound[0]} {after[bound[0]]} depends on "
                f"it: keep {before['rounds']}, and use --stop_after to pause"
            )
    done, stop_round = checkpoint["round"], config.make("run").stop_round
    if after["rounds"] < done:
        raise UsageError(f"--rounds {after['rounds']} is below the {done} already done: raise it")
    if stop_round <= done < after["rounds"]:
        raise UsageError(f"--stop_after {stop_round} is not past round {done}: raise it")
    return [" ".join(["Warning: this run is from an older fedssl.", *notes])] if notes else []
