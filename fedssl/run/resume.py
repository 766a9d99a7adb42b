"""What may change when a run goes on."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from fedssl.errors import UsageError
from fedssl.run.config import Config
from fedssl.storage.migrations import FAULTS, OLD_READING, going_on

_OF_VERIFICATION = ("method.user_vectors", "method.user_temperature")


def check_resumable(
    checkpoint: Mapping[str, Any],
    now: Mapping[str, Any],
    stop_round: float,
    needs_horizon: bool,
    has_image_rows: bool,
    come_to: Collection[tuple[str, object]],
    config: Config,
) -> list[str]:
    """Refuse whatever would make the rest of the run differ from an uninterrupted one.

    Returns a line if it must differ all the same, because the run began with a fault.

    Args:
        come_to: Flags with the values that mean the same here as auto.
    """
    before, after = going_on(checkpoint["config"]), now["config"]
    is_same_data = checkpoint["data_fingerprint"] == now["data_fingerprint"]
    for flag, value in after.items():
        is_idle = flag in _OF_VERIFICATION and not after["method.user_verification"]
        is_idle = is_idle or (value == "auto" and (flag, before.get(flag)) in come_to)
        is_idle = is_idle or (flag == "data.fit" and is_same_data)  # as square images are
        if before.get(flag, value) != value and not config.may_change(flag) and not is_idle:
            raise UsageError(
                f"--{flag} cannot change from {before[flag]} to {value} on --resume: drop it, "
                "or start a new run with --config on this one's config.yaml"
            )
    notes = [f"It began with {before[FAULTS]}, and goes on without."] if FAULTS in before else []
    if not is_same_data:
        names = {Path(options["data.source"]).name for options in (before, after)}
        if OLD_READING not in before or len(names) > 1:
            raise UsageError(
                f"the images in {after['data.source']} are not the ones that this run began with: "
                "give the original --data.source, or use fedssl refit for new labels or sites"
            )
        if has_image_rows and "assignment" in now and checkpoint["assignment"] != now["assignment"]:
            raise UsageError(
                f"--method {after['method']} keeps a row for each image, and the data now has "
                "other images: start a new run, with this one as --encoder"
            )
        notes.append(
            "Its images have changed or are now read correctly, so held-out ones may have been "
            "trained on."
        )
    elif "assignment" in now and checkpoint["assignment"] != now["assignment"]:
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
        bound += ["algorithm"] * needs_horizon
        if bound:
            raise UsageError(
                f"--rounds cannot change on --resume, as --{bound[0]} {after[bound[0]]} depends on "
                f"it: keep {before['rounds']}, and use --stop_after to pause"
            )
    done = checkpoint["round"]
    if after["rounds"] < done:
        raise UsageError(f"--rounds {after['rounds']} is below the {done} already done: raise it")
    if stop_round <= done < after["rounds"]:
        raise UsageError(f"--stop_after {stop_round} is not past round {done}: raise it")
    return [" ".join(["Warning: this run is from an older fedssl.", *notes])] if notes else []
