"""Warns of differences between compared runs, other than their options, that could sway results."""

from collections.abc import Iterator, Sequence

from fedssl.reporting.columns import by_seed
from fedssl.reporting.grouping import Conditions
from fedssl.runtime.text import listed
from fedssl.storage import RunRecord

# Runs may differ by this share in the number of images that they trained on, without a warning.
_IMAGES_TOLERANCE = 0.02


def confounds(conditions: Conditions, metrics: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each way in which the runs differ, as in their data, code or length.

    Args:
        conditions: The sets of runs that are compared, by name. Those of one set differ only by
            seed.
        metrics: The metrics that are shown. The first is the one that is compared.
    """
    runs = [run for members in conditions.values() for run in members]
    images = [run.results.get("total/images", 0) for run in runs]
    if max(images) > (1 + _IMAGES_TOLERANCE) * min(images):
        yield (
            f"the runs saw different numbers of images, from {min(images):,.0f} to "
            f"{max(images):,.0f}"
        )
    if len({run.summary.get("data_fingerprint") for run in runs}) > 1:
        yield "the runs used different splits or different images"
    if len({run.summary.get("probe/labels") for run in runs}) > 1:
        yield "the probes were fitted on different numbers of labels"
    yield from _code_differences(runs)
    for metric in metrics:
        evaluations = (run.evaluated[metric] for run in runs if metric in run.evaluated)
        if len({str(each.settings) for each in evaluations}) > 1:
            yield f"{metric} was evaluated with different settings: run one fedssl evaluate on all"
    for name, members in conditions.items():
        if len(by_seed(members, lambda run: 0)) < len(members):
            yield f"some runs of {name} share their seeds, and count as one"
    for run in runs:
        rounds, planned = run.curve(metrics[0])[0], run.config["rounds"]
        last = rounds[-1] if len(rounds) else run.summary["round"]
        if last < planned:
            ending = ", where a callback stopped it" if "stopped_by" in run.summary else ""
            yield f"{run.folder.path} was last measured at round {last} of {planned}{ending}"


def _code_differences(runs: Sequence[RunRecord]) -> Iterator[str]:
    """Yields a clause for each of the user's files that changed during or between runs."""
    versions: dict[str, dict[str, str]] = {}  # for each file and each hash of it, a run that has it
    for run in runs:
        for file, digest in run.summary.get("code", {}).items():
            versions.setdefault(file, {}).setdefault(digest, str(run.folder.path))
        for round in run.summary.get("code_changed_after", []):
            yield f"the code of {run.folder.path} changed after its round {round}"
    for file, examples in versions.items():
        if len(examples) > 1:
            yield (
                f"the runs used {len(examples)} versions of {file}: see the copies under code/ in "
                f"{listed(list(examples.values()))}"
            )
