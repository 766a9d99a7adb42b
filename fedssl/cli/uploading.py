"""What `fedssl evaluate` found, as a W&B run beside that of the training."""

import os
from collections.abc import Mapping
from dataclasses import replace

from fedssl.options.layers import Layer
from fedssl.run.config import Config
from fedssl.run.tracking import Tracking
from fedssl.storage import RunRecord


def upload(figures: Mapping[str, float], run: RunRecord, layers: list[Layer]) -> None:
    """Unless the user asks, it goes online only if the training did."""
    given = {f: text for layer in layers for f, text in layer.items() if f.startswith("wandb.")}
    stored = {f: text for f, text in run.folder.read_flags().items() if f.startswith("wandb.")}
    name = run.config.get("wandb.name") or run.folder.path.resolve().name
    own = {"wandb.name": f"{name}-evaluate", "wandb.job_type": "evaluate", "wandb.mode": "null"}
    tracking: Tracking = Config([stored | own | given]).make("wandb")
    if not (tracking.mode or os.environ.get("WANDB_MODE")):
        kinds = {file.name.partition("-")[0] for file in run.folder.path.glob("wandb/*run-*")}
        if "run" not in kinds:
            tracking = replace(tracking, mode="offline" if kinds else "disabled")
    if tracking.choose_mode() != "disabled":
        with tracking.started(run.folder.path, run.config, None) as logged:
            totals = {name: v for name, v in run.results.items() if name.startswith("total/")}
            logged.log({**figures, **totals, "round": run.summary["round"]})
            logged.finish()
