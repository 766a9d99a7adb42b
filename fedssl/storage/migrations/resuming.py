"""What it takes for a run to go on, if an older release began it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedssl.runtime.files import SPLIT_FILE
from fedssl.storage.metrics import MetricsTable
from fedssl.storage.migrations.run_options import (
    FAULTS,
    OLD_READING,
    format_of,
    upgrade_for_training,
)


class StoredOptions:
    """The options that a run began with, and what may differ on resume because the run is old.

    For a run of today's format, it allows no difference.

    Args:
        stored: The options in the run's checkpoint or `config.yaml`, by their flags.

    Attributes:
        values: Those options in today's format.
    """

    def __init__(self, stored: Mapping[str, Any]) -> None:
        self.values = upgrade_for_training(stored)
        self._version = int(format_of(stored))

    @property
    def needs_recount(self) -> bool:
        """Whether a deployment's sites must tell their numbers of images and ranges again."""
        return OLD_READING in self.values

    def equivalent_flags(
        self, now: Mapping[str, Any], method: object, algorithm: object
    ) -> set[str]:
        """Returns the flags whose default has become `auto`, where that does what the run did.

        Args:
            now: The options with which the run is to go on.
            method: The run's method, once it has replaced its own `auto` by a value.
            algorithm: The run's algorithm likewise, or None for pooled training.
        """
        settled = {"algorithm.reset_absent": getattr(algorithm, "reset_absent", None)}
        if getattr(method, "target_state", None) == getattr(method, "default_target_state", None):
            settled["method.target_state"] = None
        return {
            flag
            for flag, value in settled.items()
            if self.values.get(flag) == value and now.get(flag) == "auto"
        }

    def allows_other_images(self, source: str) -> bool:
        """Returns whether the run may go on although the images of this source have changed."""
        is_same_source = Path(source).name == Path(self.values["data.source"]).name
        return OLD_READING in self.values and is_same_source

    def advice_on_other_images(self) -> str:
        """Returns what to add to the refusal of changed images; mostly nothing."""
        if self._version >= 5:
            return ""
        return (
            ". If they have not changed, the fedssl that began the run misread their "
            "labels or pixels: see fedssl inspect, and refit or start a new run"
        )

    def warnings(self, has_other_images: bool) -> list[str]:
        """Returns a line if the rest of the run must differ from its start, and else none."""
        notes = []
        if FAULTS in self.values:
            notes.append(f"It began with {self.values[FAULTS]}, and goes on without.")
        if has_other_images:
            notes.append(
                "Its images have changed or are now read correctly, so held-out ones may have been "
                "trained on."
            )
        return [" ".join(["Warning: this run is from an older fedssl.", *notes])] if notes else []


def may_stand_in_for_start(folder: Path) -> bool:
    """Returns whether a resumed run can do without the file of weights that it began from.

    It is then built from its own saved encoder. That needs a checkpoint which holds all the first
    weights, as those of every run that stored its split do.
    """
    return (folder / SPLIT_FILE).exists()


def upgrade_checkpoint(checkpoint: dict[str, Any], path: Path) -> None:
    """Gives a checkpoint that was just read from `path` the entries that today's code expects."""
    if "config" in checkpoint:  # so that `upgrade_options` knows their format
        checkpoint["config"].setdefault("format_version", format_of(checkpoint))
    if (state := checkpoint.get("callbacks", {}).get("FederatedClassifier")) and "census" in state:
        # Its frozen head was judged by leaving out single images, so it must be fitted again.
        census, state["lacks_frozen"] = state.pop("census"), bool(state["frozen"])
        settled = {name: census[name] for name in ("share", "with_val") if census["counts"]}
        state |= {"settled": settled, "frozen": None}
    if checkpoint.get("format_version") == 1 and "metrics" not in checkpoint:
        table = MetricsTable(path.with_name("metrics.csv"))
        rows = (row for row in table.read() if row["round"] <= checkpoint["round"])
        checkpoint["metrics"] = {name: value for row in rows for name, value in row.items()}
