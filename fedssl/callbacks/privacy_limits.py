"""Finds what in a run would void the guarantee of a private classifier.

`--classifier.epsilon` promises that adding or removing one group of images, such as a patient,
barely changes the head. That holds only if the group changes nothing but its own part of the noised
sums: not the encoder, the split, the scaling of the pixels, or who else forms a group.
"""

from fedssl.data import ImageData
from fedssl.federation import Federated, Pooled
from fedssl.models.origin import Origin

# The `--data.*` options that draw a random share of the images, each with the value that draws
# none.
WHOLE = {f"{kind}_fraction": "0" for kind in ("test", "val", "label", "public")} | {"limit": "null"}
NEEDS_A_GROUP = (
    "groups that are found from the images, which one more could change: give --data.group the "
    "column of patients, or folder, or none"
)


def beyond_privacy(run: Federated | Pooled) -> str | None:
    """Returns what the guarantee cannot cover, with the remedy, or None if it covers the run.

    The text completes the sentence "--classifier.epsilon cannot cover ...".
    """
    is_noised = isinstance(run, Federated) and run.privacy and run.privacy.noise_multiplier != 0
    if not isinstance(run, Federated) or (run.method.adapter.trains and not is_noised):
        return "an encoder that learns from the images: add --adapter Frozen, or --privacy"
    if Origin(run.method.architecture).is_ours:  # which may be a teacher
        return "a run's encoder, which may have learned from them: start from a published one"
    options = getattr(run.data, "made_with", {})
    if flags := [f"--data.{name} {value}" for name, value in WHOLE.items() if options.get(name)]:
        remedy = " ".join(flags)
        return f"a random share of the images, which one more would reshuffle: give {remedy}"
    if any(target.is_number for target in run.data.targets):
        return "numbers, which have no bound: leave them out of --data.targets"
    if run.data.has_own_range:
        return "a range that is found from the images: give --data.range"
    return _unstated_groups(run.data) if isinstance(run.data, ImageData) else None


def _unstated_groups(data: ImageData) -> str | None:
    """Returns the text for `beyond_privacy` if `--data.group` names no usable groups, or None."""
    if not (column := data.made_with["group"]):
        return NEEDS_A_GROUP
    # Under reading rules that are not strict, a missing column passes with a warning.
    if any(f"--data.group {column.strip()} is no column" in note for note in data.notes):
        return (
            f"patients by --data.group {column}, which is no column with values: give the column "
            "of patients, or folder, or none"
        )
    return None
