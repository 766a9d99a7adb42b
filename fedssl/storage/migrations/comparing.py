"""Makes runs of older releases comparable with new ones, for `fedssl compare` and for sweeps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

from fedssl.storage.migrations.run_options import FAULTS, OLD_READING, Options

# A run's summary lists its options that have no effect on its result. These three tables stand in
# for that list where a summary has none, so they name no option that came later than it.
_INCIDENTAL = {
    *("accelerator", "devices", "num_nodes", "rank_timeout", "parallel", "compile", "eval_every"),
    *("data.root", "data.download", "data.cache", "data.split", "data.alpha", "data.size_multiple"),
    *("stop_after", "report", "keep_best", "classifier.enabled", "classifier.alone"),
}
_REPLACED_BY = {"rounds": "image_budget", "clients_per_round": "participation"}
# The flag that gives each of these its effect, and the test that its value must then pass.
_SWITCHES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "method.lars_trust": ("optimizer", lambda name: name == "lars"),
    "method.user_vectors": ("method.user_verification", bool),
    "method.user_temperature": ("method.user_verification", bool),
    "method.user_images": ("method.user_vectors", lambda kind: kind == "cohort"),
    "method.head_lr": ("method.head_warmup", bool),
    "views.growth": ("views.first_scale", lambda scale: scale not in (None, 1)),
    "secure_threshold": ("secure_aggregation", bool),
    "secure_bits": ("secure_aggregation", bool),
    "data.keep_by": ("data.keep", lambda share: share not in (None, 1)),
    "data.labels_by": ("data.label_fraction", bool),
    "fault": ("faulty", bool),
    "fault_scale": ("fault", lambda kind: kind != "nonfinite"),
}


class StoredRun(Protocol):
    """What this file reads of a `RunRecord`."""

    config: Options
    summary: dict[str, Any]


def comparable_options(runs: Sequence[StoredRun]) -> list[Options]:
    """Returns, for each run, the options that decide its result, whichever release stored it.

    An older run lacks the options that were added later, and gets their defaults. These come from
    the newer runs, whose summaries list under `if_absent` the default of each option that they
    changed.

    Each result has two entries that are no flags. `FAULTS` names the known mistakes that the run
    trained with, and `OLD_READING` says whether it read the same data differently from a newer run.
    """
    if_absent = {
        _with_class(run, flag): run.summary["if_absent"].get(flag, value)
        for run in runs
        if "if_absent" in run.summary
        for flag, value in run.config.items()
    }
    complete = [
        {key[0]: value for key, value in if_absent.items() if _with_class(run, key[0]) == key}
        | run.config
        for run in runs
    ]
    without_effect = [
        _flags_without_effect(run, options) for run, options in zip(runs, complete, strict=True)
    ]
    misread = _read_differently(runs, complete, set().union(*without_effect))
    return [
        {flag: value for flag, value in options.items() if flag not in left_out}
        | {FAULTS: options.get(FAULTS, "no fault"), OLD_READING: is_misread}
        for options, left_out, is_misread in zip(complete, without_effect, misread, strict=True)
    ]


def lacks_totals(summary: Mapping[str, Any]) -> bool:
    """Returns whether a summary is from before it had totals, which its rows must then give."""
    return "total/images" not in summary


def differences_of_age(
    stored: Mapping[str, Any], has_other_images: Callable[[], bool]
) -> Iterator[tuple[str, Any, Any]]:
    """Yields what sets a stored run apart from a new one with the same options.

    Each is a name, its value for the stored run, and its value for a new run.

    Args:
        stored: The run's upgraded options.
        has_other_images: Returns whether its data now has another fingerprint, which is slow.
    """
    if FAULTS in stored:
        yield FAULTS, stored[FAULTS], "no fault"
    if OLD_READING in stored and has_other_images():
        yield OLD_READING, True, False


def _with_class(run: StoredRun, flag: str) -> tuple[str, Any]:
    """Returns the flag and the run's class for its prefix, as in ("method.tau", "BYOL").

    Two classes may have different defaults for one flag. Without such a class, the second is None.
    """
    return flag, run.config.get(flag.partition(".")[0]) if "." in flag else None


def _flags_without_effect(run: StoredRun, options: Options) -> set[str]:
    if "without_effect" in run.summary:
        return set(run.summary["without_effect"])
    replaced = {flag for flag, other in _REPLACED_BY.items() if options.get(other)}
    tracking = {flag for flag in options if flag.startswith("wandb.")}
    switched_off = {flag for flag in _SWITCHES if _is_switched_off(flag, options)}
    return _INCIDENTAL | replaced | tracking | switched_off


def _is_switched_off(flag: str, options: Options) -> bool:
    """Returns whether the flag does nothing, given the flag that it depends on in `_SWITCHES`."""
    if flag not in _SWITCHES:
        return False
    switch, is_on = _SWITCHES[flag]
    return _is_switched_off(switch, options) or not is_on(options.get(switch))


def _read_differently(
    runs: Sequence[StoredRun], options: Sequence[Options], ignored: set[str]
) -> list[bool]:
    """Returns for each run whether it read its images differently from a newer run.

    That is so if it has `OLD_READING`, and a newer run with the same data flags, apart from those
    in `ignored`, has another fingerprint of its data.
    """

    def data_flags(own: Options) -> str:
        flags = sorted(own.keys() - ignored - {OLD_READING})
        return str([(flag, own[flag]) for flag in flags if flag.startswith("data.")])

    fingerprints = [run.summary.get("data_fingerprint") for run in runs]
    pairs = list(zip(options, fingerprints, strict=True))
    today = {data_flags(own): fingerprint for own, fingerprint in pairs if OLD_READING not in own}
    return [
        OLD_READING in own and today.get(data_flags(own), fingerprint) != fingerprint
        for own, fingerprint in pairs
    ]
