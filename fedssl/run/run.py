"""`Run` trains a model and keeps its run folder, from Python, the command line or Flower."""

import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ProgressBar

from fedssl.callbacks import FederatedClassifier, Measure
from fedssl.callbacks.budget import BudgetKeeper
from fedssl.callbacks.early_stop import MeasureOnEarlyStop
from fedssl.callbacks.guards import FiniteWeights, KnownMonitors
from fedssl.callbacks.model_files import ModelFiles
from fedssl.callbacks.pooled import PooledRounds
from fedssl.callbacks.progress import RoundBar
from fedssl.callbacks.recorder import Recorder, RoundLogger
from fedssl.callbacks.report_samples import ReportSamples
from fedssl.callbacks.saver import Saver, StopSignals
from fedssl.callbacks.site_table import SiteTable
from fedssl.data import ImageData
from fedssl.data.stored_split import write_split
from fedssl.errors import Diverged, UsageError
from fedssl.federation import Federated, Pooled
from fedssl.heads.gate.ledger import Ledgers
from fedssl.methods import Method
from fedssl.run.config import Config
from fedssl.run.describe import describe_lost_rows, describe_results, describe_start
from fedssl.run.ending import error_in_one_line, publish_report
from fedssl.run.from_python import describe_objects
from fedssl.run.idle import remarks_on_flags
from fedssl.run.parts import make_measures
from fedssl.run.resolving import facts_for_comparing, resolve
from fedssl.run.resume import check_resumable, keep_stored_precision
from fedssl.run.tracking import Tracking
from fedssl.run.workspace import Workspace
from fedssl.runtime.products import quick_products
from fedssl.runtime.quiet import quiet_lightning
from fedssl.runtime.shortage import shortage
from fedssl.runtime.text import escape_what_cannot_be_shown
from fedssl.storage import RunRecord, code
from fedssl.storage.ledger import Spent
from fedssl.storage.migrations.splits import check_script_split

# By the shell's convention, a process that a signal ends exits with this plus the signal's number.
_SIGNALLED = 128


class Run:
    """Trains, and keeps a run folder that can be resumed and that every command opens.

    It does for a script what `fedssl train` does: it measures, logs, saves between rounds, stops
    cleanly on Ctrl-C or SIGTERM, and writes the report.

    Args:
        model: A federation, or a method to train on `pooled`.
        pooled: The data of a method that trains without federation.
        measures: The callbacks that evaluate the encoder; by default those of `fedssl train`.
        callbacks: More Lightning callbacks.
        wandb: The settings of Weights & Biases.
        config: The flags that made these objects, if flags did. It takes the place of `options`.
        **options: The flags of the run and its hardware: rounds, image_budget, out, resume,
            stop_after, eval_every, keep_best, report, accelerator, devices, num_nodes and
            rank_timeout, and precision for pooled data. `resume=True` goes on with the run in
            `out`, if there is one.

    Attributes:
        config: Every option of the run, with the automatic ones filled in.
        folder: The files of the run; `folder.path` is the folder itself.
        failure: The error that ended `train`, if one did.

    Example:
        ```python
        import fedssl

        data = fedssl.ImageData("demo")
        method = fedssl.SimCLR(encoder="small_cnn", hidden_dim=256)
        federation = fedssl.Federation(method, data, partition=fedssl.IID(clients=10))
        summary = fedssl.Run(federation, rounds=2, out="runs/mine").fit()
        print(summary["probe/accuracy"])
        ```
    """

    def __init__(
        self,
        model: Federated | Method,
        pooled: Pooled | None = None,
        *,
        measures: Sequence[Callback] | None = None,
        callbacks: Sequence[Callback] = (),
        wandb: Tracking | None = None,
        config: Config | None = None,
        **options: Any,
    ) -> None:
        experiment = model if isinstance(model, Federated) else pooled
        if experiment is None or (pooled and not isinstance(model, Method)):
            raise UsageError("give Run a Federation alone, or a method and its Pooled(data)")
        if isinstance(model, Method) and not model.adapter.trains:
            raise UsageError("--adapter Frozen leaves --centralized nothing to train: drop one")
        self.model, self.pooled, self.experiment = model, pooled, experiment
        self.method = model.method if isinstance(model, Federated) else model
        is_script = config is None
        if config is None:
            config = describe_objects(model, pooled, measures or (), callbacks, wandb, options)
        self.workspace = Workspace(config)
        self.folder = self.workspace.folder
        if is_script and config.resume:
            config = keep_stored_precision(config, experiment, self.folder)
        self._remarks = [] if config.resume else remarks_on_flags(config)
        self.config = resolve(config, experiment.data, {"method": self.method}, experiment)
        self.options = self.config.make("run")
        self.resume_command = self.workspace.resume_command(is_script)
        self.started = time.monotonic()
        self.failure: Exception | None = None
        self._gather_callbacks(measures, callbacks)
        self._connect_to_folder()

    def fit(self) -> dict[str, Any]:
        """Trains, and returns what `summary.json` holds. Ranks after the first get an empty dict.

        An error, Ctrl-C or SIGTERM is raised once the folder is in order.
        """
        status = self.train()
        if self.failure:
            raise self.failure
        if status == _SIGNALLED + signal.SIGINT:
            raise KeyboardInterrupt
        if status:
            raise SystemExit(status)
        return RunRecord(self.folder.path).summary if self.workspace.is_first else {}

    def train(self) -> int:
        """Trains, and returns an exit status in place of raising an error.

        That is 0 when done or paused, 1 after a failure, and 128 + its number after a signal.
        """
        options, folder, is_first = self.options, self.folder, self.workspace.is_first
        # What a checkpoint holds of the run, and a resumed run is checked against.
        identity: dict[str, Any] = {"config": self.config.values(), **self.experiment.identity()}
        with ExitStack() as stack:
            stack.enter_context(quiet_lightning())
            escape_what_cannot_be_shown()
            if is_first:
                stack.enter_context(folder.claimed())
                self.workspace.check_unused()  # another process may have come while the data loaded
            done, identity["wandb_id"] = self._find_start(identity)
            if done == options.rounds:
                self._load_weights()
                self._say(f"All {done} rounds of {folder.path} are done. Raise --rounds to go on.")
                return 0
            logger, callbacks = RoundLogger(str(folder.path)), list(self.callbacks)
            facts = {"data_fingerprint": identity["data_fingerprint"]}
            if is_first:
                tracking = self.workspace.tracking
                tracked = tracking.started(folder.path, identity["config"], identity["wandb_id"])
                logger.experiment = stack.enter_context(tracked)
                identity["wandb_id"] = logger.experiment.id
                facts |= self._begin_folder(done)
                if not _has_bar(callbacks):
                    callbacks.append(RoundBar(logger))
                callbacks.append(Recorder(logger, folder.metrics))
            stop_time = self.started + options.stop_seconds
            saver = Saver(folder, StopSignals(), facts, identity, options.stop_round, stop_time)
            saver.loses_no_round = any(isinstance(each, BudgetKeeper) for each in callbacks)
            try:
                status = self._fit(callbacks, saver, logger, is_resuming=done is not None)
            except UsageError:
                if is_first and not folder.checkpoint.exists():
                    folder.discard_start()  # so that the corrected command can use the same --out
                raise
            if is_first:
                self._publish(saver, logger, status)
        saved = done if saver.saved_round is None else saver.saved_round
        if is_first and status == 0:
            seconds = time.monotonic() - self.started
            self._say(*describe_results(folder, saved, options.rounds, seconds))
        self._say(f"Run folder: {folder.path}")
        if options.report and folder.report.exists():
            self._say(f"Report: {folder.report}")
        self._say(*self._what_next(saved, saver.stopped_by, status))
        # A launcher kills all ranks when one fails, so only the first, which ends last, may.
        return status if is_first else 0

    def _gather_callbacks(
        self, measures: Sequence[Callback] | None, others: Sequence[Callback]
    ) -> None:
        """Sets `callbacks`, in the order in which they must run, and `classifiers`."""
        if measures is None:
            measures = make_measures(self.config)
            if self.options.report:
                measures.append(ReportSamples(self.folder.report_data))
        first = [FiniteWeights(), PooledRounds()] if self.pooled else [FiniteWeights()]
        self.callbacks = [*first, *measures, *others, KnownMonitors(), MeasureOnEarlyStop()]
        self.classifiers = [
            each
            for each in self.callbacks
            if isinstance(each, FederatedClassifier) and each.applies_to(self.experiment)
        ]
        self.callbacks += self._file_writers()
        for callback in self.callbacks:
            if isinstance(callback, Measure):
                callback.every = callback.every or self.options.eval_every

    def _file_writers(self) -> Iterator[Callback]:
        """Yields the callbacks that write files after an evaluation."""
        classifier = self.classifiers[-1] if self.classifiers else None
        model, metric = self.model, self.options.keep_best
        if isinstance(model, Federated):
            # The choice of a round would tell of the validation images, outside the budget.
            is_private = model.privacy or any(each.is_private for each in self.classifiers)
            metric = None if is_private and metric == "auto" else metric
            if classifier and SiteTable.suits(model, classifier):
                yield SiteTable(model, classifier, self.folder)
        yield ModelFiles(self.folder, metric, classifier)

    def _connect_to_folder(self) -> None:
        """Tells the model and the classifiers where in the folder to keep their lasting state.

        That is each client's state, the sites' records of the labels that were in secure sums, and
        how much of the privacy budget is spent.
        """
        spent = Spent(self.folder.ledger)
        for classifier in self.classifiers:
            classifier.task_of(self.experiment)  # raises now if the task does not suit the data
            classifier.spent = spent
            classifier.ledgers = Ledgers(self.folder.site_ledgers, self.workspace.is_first)
        if isinstance(self.model, Federated):
            self.model.client_folder = self.folder.clients
            if account := self.model.account:
                account.check_budget(self.options.rounds)
                if account.privacy.seed is None:  # with a seed, a repeated round leaks nothing new
                    self.callbacks.append(BudgetKeeper(spent, account))

    def _find_start(self, identity: dict[str, Any]) -> tuple[int | None, str | None]:
        """Returns the round and the id of the W&B run to go on from; both None for a new run.

        It refuses to resume if the checkpoint does not match `identity`, which has the fingerprint
        of the data and the checksum of its assignment to clients.
        """
        checkpoint = self.folder.read_checkpoint() if self.options.resume else None
        if checkpoint is None:
            return None, None
        has_other_images = checkpoint["data_fingerprint"] != identity["data_fingerprint"]
        if has_other_images and isinstance(data := self.experiment.data, ImageData):
            check_script_split(self.folder.path, data.made_with["split"])
        algorithm = self.model.algorithm if isinstance(self.model, Federated) else None
        self._say(*check_resumable(checkpoint, identity, self.config, self.method, algorithm))
        return checkpoint["round"], checkpoint["wandb_id"]

    def _load_weights(self) -> None:
        """Loads the trained weights, since a script that is run again goes on to use its model."""
        if isinstance(self.model, Method):
            self.model.initialise(self.experiment.data.spec(), self.experiment.seed)
        checkpoint = self.folder.read_checkpoint()
        assert checkpoint is not None
        self.model.load_state_dict(checkpoint["state_dict"])

    def _begin_folder(self, done: int | None) -> dict[str, Any]:
        """Says what the run is, and writes its config, split and code before it trains.

        Args:
            done: The round that it goes on from, or None for a new run.

        Returns:
            Facts for its summary.
        """
        folder, workspace = self.folder, self.workspace
        folder.metrics.cut_back(-1 if done is None else done)
        if done is not None and not self.classifiers:
            self._say(*folder.set_classifier_aside(done))
        device_type = workspace.hardware.device_type
        self._say(
            *describe_start(self.model, self.experiment, self.config, device_type, self._remarks)
        )
        if self.model.global_step and not folder.checkpoint.exists():
            self._say(
                "Warning: this model was trained before, so round 0 is not its untrained state."
            )
        if done is not None:
            self._say(*describe_lost_rows(folder, done))
        if isinstance(data := self.experiment.data, ImageData):
            write_split(data.split_keys, folder.path)
        folder.write_config(self.config.nested())
        used_code = [*self.config.chosen_code(), *map(type, [self.model, *self.callbacks])]
        facts = {"wandb_mode": workspace.wandb_mode, **facts_for_comparing(self.config)}
        return facts | code.keep_code(folder, code.sources_of(used_code), done or 0)

    def _fit(
        self, callbacks: list[Callback], saver: Saver, logger: RoundLogger, is_resuming: bool
    ) -> int:
        """Runs the Trainer, and returns the exit status."""
        trainer = self.workspace.hardware.make_trainer(
            self.config["precision"] if self.pooled else "32-true",
            max_epochs=self.options.rounds,
            callbacks=[*callbacks, saver],
            logger=logger,
            log_every_n_steps=1,
            default_root_dir=self.folder.path,
            enable_model_summary=False,
            enable_progress_bar=_has_bar(callbacks),
        )
        checkpoint = self.folder.checkpoint if is_resuming else None
        try:
            with saver.signals.handled(), quick_products():
                trainer.fit(self.model, datamodule=self.pooled, ckpt_path=checkpoint)
        except Exception as error:
            if (line := error_in_one_line(error, trainer)) is None:
                raise
            # All ranks learn of a divergence, but only one knows that its memory or disk is full.
            if self.workspace.is_first or shortage(error):
                print(f"error: {line}", file=sys.stderr, flush=True)
            self.failure = error
            return 1
        return _SIGNALLED + saver.signals.number if saver.signals.number else 0

    def _publish(self, saver: Saver, logger: RoundLogger, status: int) -> None:
        """Writes the report, sends W&B what it is to get, and ends the W&B run."""
        tracking = self.workspace.tracking
        # After a signal there may be only seconds left, and a full memory or disk leaves no room.
        has_time_and_room = status <= 1 and not shortage(self.failure)
        if self.options.report and has_time_and_room and saver.saved_round is not None:
            publish_report(self.folder, logger, tracking.shows_images(self.config["data.source"]))
        is_done = not status and (saver.saved_round == self.options.rounds or saver.stopped_by)
        if is_done and tracking.artifact:
            name = f"encoder-{logger.experiment.id}"
            logger.experiment.log_artifact(self.folder.encoder, name, "model")
        logger.experiment.finish(exit_code=status)

    def _what_next(self, saved: int | None, stopped_by: str | None, status: int) -> list[str]:
        """Returns a line on where an unfinished run stands and how to go on; none if it finished.

        Args:
            saved: The last round that was saved, if any.
            stopped_by: The reason that a callback gave for stopping early, if one did.
            status: The exit status.
        """
        state = "No round was saved." if saved is None else f"Round {saved} is saved."
        if stopped_by and not status:
            return [f"Stopped early at round {saved}. {stopped_by}"]
        if isinstance(self.failure, Diverged):
            return [state]
        is_unfinished = status or saved != self.options.rounds
        return [f"{state} To go on: {self.resume_command}"] if is_unfinished else []

    def _say(self, *lines: str) -> None:
        if self.workspace.is_first and lines:
            print(*lines, sep="\n", flush=True)


def _has_bar(callbacks: list[Callback]) -> bool:
    return any(isinstance(callback, ProgressBar) for callback in callbacks)
