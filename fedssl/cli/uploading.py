"""Logs the scores of `fedssl evaluate` as a W&B run of their own, beside the training's."""

import os
from collections.abc import Mapping

from fedssl.errors import UsageError
from fedssl.options.layers import Layer, merged
from fedssl.run.parsing import parse
from fedssl.run.tracking import Tracking
from fedssl.runtime.text import printable
from fedssl.storage import RunRecord


def tracking_for(run: RunRecord, layers: list[Layer]) -> Tracking | None:
    """Returns the W&B settings for a run's evaluation, or None if W&B is to stay off.

    They are those of the run. So the scores go online only if the training did, or a flag asks.
    """
    stored, given = (merged(own, ("wandb.",)) for own in ([run.folder.read_flags()], layers))
    name = run.config.get("wandb.name") or run.folder.path.resolve().name
    mode = run.summary.get("wandb_mode", "disabled")
    if mode == "online" or os.environ.get("WANDB_MODE", "").lower() == "disabled":
        mode = "null"
    own = {"wandb.name": f"{name}-evaluate", "wandb.job_type": "evaluate", "wandb.mode": mode}
    tracking = parse([stored | own | given]).make("wandb")
    return None if tracking.choose_mode() == "disabled" else tracking


def upload(figures: Mapping[str, float], run: RunRecord, tracking: Tracking) -> None:
    """Logs the scores, by metric, at the run's last round. A failure of W&B only warns."""
    totals = {name: value for name, value in run.results.items() if name.startswith("total/")}
    try:
        with tracking.started(run.folder.path, run.config, None) as logged:
            logged.log({**figures, **totals, "round": run.summary["round"]})
            logged.finish()
    except UsageError as error:
        print(f"Warning: {printable(error)}.")
