"""Logging a run to Weights & Biases (W&B), which never prompts and is offline without a login."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from fedssl.data.sources import BUILT_IN
from fedssl.errors import UsageError
from fedssl.options.limits import check_fields
from fedssl.options.marks import CHANGEABLE, INHERITED, Changeable

# The metric on the x axis of W&B's charts, for each value of --wandb.x.
_AXES = {
    "rounds": "round",
    "images": "total/images",
    "bytes": "total/bytes",
    "simulated": "time/simulated_s",
}


@dataclass(frozen=True, kw_only=True)
class Tracking:
    """The settings of Weights & Biases, which `Run` takes as `wandb`.

    W&B's own variables, such as WANDB_MODE, fill what is not set here.

    Args:
        mode: By default online when logged in, and otherwise offline.
        project: The project; by default fedssl.
        entity: The user or team.
        name: The run's name; by default its folder's.
        group: A group of related runs.
        tags: Labels to filter runs by.
        job_type: The kind of run; by default train.
        x: The axis of its charts. The others can be chosen in W&B.
        artifact: Whether to upload the encoder when the run has finished.
        images: Whether to upload pictures of your own data: images, features and each client's
            classes. Those of the built-in data sets are always uploaded.

    Example:
        >>> import fedssl
        >>> fedssl.Tracking(mode="offline", project="retina").choose_mode()
        'offline'
    """

    mode: Annotated[Literal["online", "offline", "disabled"] | None, CHANGEABLE, INHERITED] = None
    project: Changeable[str | None] = None
    entity: Changeable[str | None] = None
    name: Changeable[str | None] = None
    group: Changeable[str | None] = None
    tags: Changeable[list[str] | None] = None
    job_type: Changeable[str | None] = None
    x: Changeable[Literal["rounds", "images", "bytes", "simulated"]] = "rounds"
    artifact: Changeable[bool] = False
    images: Changeable[bool] = False

    def __post_init__(self) -> None:
        check_fields(self, "wandb.")

    @contextmanager
    def started(self, folder: Path, config: Mapping[str, Any], run_id: str | None) -> Iterator[Any]:
        """Starts the W&B run and yields it. If the block leaves it open, it ends as failed.

        Args:
            folder: The run's folder, which gets W&B's files.
            config: The run's options by their flags.
            run_id: The id of the W&B run to go on with, if any.
        """
        import wandb

        mode = self.choose_mode()
        with _one_line_errors():
            run = wandb.init(
                mode=mode,
                project=self.project or os.environ.get("WANDB_PROJECT", "fedssl"),
                entity=self.entity,
                name=self.name or os.environ.get("WANDB_NAME", folder.resolve().name),
                group=self.group,
                tags=self.tags,
                job_type=self.job_type or os.environ.get("WANDB_JOB_TYPE", "train"),
                dir=os.environ.get("WANDB_DIR", folder),
                id=run_id,
                resume="allow" if run_id and mode == "online" else None,
                settings=wandb.Settings(silent=True, console="off"),
            )
        # A sweep has locked its own parameters, and warns of each one that is set again.
        changed = {k: v for k, v in config.items() if k not in run.config or run.config[k] != v}
        run.config.update(changed, allow_val_change=True)
        for axis in _AXES.values():
            run.define_metric(axis)
        run.define_metric("*", step_metric=_AXES[self.x])
        if mode == "online":
            print(f"W&B: {run.url}")
        elif mode == "offline":
            print("W&B is offline. To upload this run: wandb login, then wandb sync its folder.")
        try:
            yield run
        finally:
            if wandb.run is run:  # not finished, so something went wrong
                run.finish(exit_code=1)

    def shows_images(self, source: str) -> bool:
        """Returns whether W&B may get pictures of the data from this `--data.source`."""
        return self.images or source in BUILT_IN

    def choose_mode(self) -> Any:
        """Returns online, offline or disabled, and refuses online without a login."""
        # Otherwise W&B's service reports to its makers even when offline.
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        mode = self.mode or os.environ.get("WANDB_MODE", "").lower()
        if mode not in ("", "online"):
            return mode
        import wandb

        with _one_line_errors():
            if wandb.login(prompt=False, verify=False):
                return "online"
        if mode:
            raise UsageError("online W&B needs a login: run wandb login, or --wandb.mode offline")
        return "offline"


@contextmanager
def _one_line_errors() -> Iterator[None]:
    """Turns W&B's errors within the block into a `UsageError`."""
    import wandb

    try:
        yield
    except (wandb.Error, ValueError) as error:
        raise UsageError(
            f"W&B did not start ({error}): check its settings, or use --wandb.mode disabled"
        ) from error
