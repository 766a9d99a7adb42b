"""The names of all metrics that fedssl's own code logs, to catch a wrong one before any work.

Whether a run really has a metric also depends on its data and settings. The callbacks that read
one check that when it is first due.
"""

from fnmatch import fnmatchcase

from fedssl.callbacks.guards import check_metric, monitored_metrics
from fedssl.run.config import Config

_PROBE_SCORES = ("accuracy", "top5_accuracy")
_CLASSIFIER_SCORES = (
    *("accuracy", "balanced_accuracy", "auroc", "calibration_error", "mean_error"),
    *("iou", "dice", "false_alarm_rate", "recall", "images", "groups"),
)
# The names after the slash, by the word before it. A * stands for any letters.
_NAMES = {
    "train": (
        *("loss", "objective", "lr", "images", "clients", "dropped", "skipped_share", "spread"),
        *("staleness", "labels_in_use", "pseudo_labels"),
    ),
    "server": ("lr",),
    "comm": ("bytes_up", "bytes_down", "frozen_bytes", "cut_share"),
    "update": ("norm",),
    "drift": ("mean", "agreement"),
    "privacy": ("epsilon", "clip", "correlation_epsilon"),
    "time": ("round_s", "simulated_s"),
    "total": ("*",),
    "probe": (
        *(*_PROBE_SCORES, *(f"val_{name}" for name in _PROBE_SCORES)),
        *("accuracy_low", "accuracy_high", "labels"),
    ),
    "probe_clients": ("mean", "worst_tenth"),
    "knn": ("accuracy", "val_accuracy"),
    "head": ("accuracy", "val_accuracy"),
    "classifier": (
        *(*_CLASSIFIER_SCORES, *(f"val_{name}" for name in _CLASSIFIER_SCORES)),
        *("cv_loss", "frozen_loss", "waiting_labels", "waiting_held_out"),
        *("is_adapted", "adapted_accuracy", "adapted_auroc", "fair_*"),
        *("block", "class_token", "spectral", "turned_views", "self_trained", "evened"),
    ),
    "sites": ("*",),
    "rank": ("effective", "projection", "collapsed"),
    "target": ("first_share",),
    "temperature": ("mean", "entropy", "hardest_share", "p[0-9][0-9]"),
    "temperature_by_class": ("*",),
    "mi": ("local", "client", "bound", "ceiling"),
    "verification": ("*",),
    "geometry": ("alignment", "uniformity"),
    "spectrum_*": ("*",),
}
_PATTERNS = ["round", *(f"{kind}/{name}" for kind, names in _NAMES.items() for name in names)]
# The names that a mistaken one may have been meant for.
EXACT_NAMES = [pattern for pattern in _PATTERNS if not {"*", "["} & set(pattern)]


def is_shipped_metric(name: str) -> bool:
    """Returns whether any of fedssl's own classes can log a metric of this name."""
    return any(fnmatchcase(name, pattern) for pattern in _PATTERNS)


def check_metric_flags(config: Config) -> None:
    """Refuses a `--keep_best` or a callback's `monitor` that names no metric."""
    for name in monitored_metrics(config.make_callbacks()):
        if not may_log(config, name):
            check_metric("callbacks.monitor", name, EXACT_NAMES)
    if config["keep_best"] not in (None, "auto") and not may_log(config, config["keep_best"]):
        check_metric("keep_best", config["keep_best"], EXACT_NAMES)


def may_log(config: Config, name: str) -> bool:
    """Returns whether a run might have this metric. A class of the user's may log anything."""
    classes = [each for each in config.chosen_code() if isinstance(each, type)]
    has_own_class = not all(cls.__module__.startswith(("fedssl.", "lightning.")) for cls in classes)
    return has_own_class or is_shipped_metric(name)
