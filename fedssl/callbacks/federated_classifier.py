"""Fits the classifier that a run ships. This is where training meets `fedssl.heads`.

At each evaluation, a *head* (a small model on the encoder's features) is fitted from sums over the
sites. A run that adapts a pretrained encoder also keeps the head on that encoder as it was at the
start, the *frozen head*. The run *ships*, or writes as its classifier, whichever of the two has the
lower cross-validated loss on the labels.

A *gate* is a site's filter that keeps labels out of the sums until enough have come together, and
its *ledger* records those that it has admitted (see `fedssl.heads.gate`).
"""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from torch import Tensor, nn

from fedssl.callbacks.head_fitter import HeadFitter, at_real_sites
from fedssl.callbacks.measure import Measure
from fedssl.callbacks.privacy_limits import beyond_privacy
from fedssl.callbacks.snapshot import Snapshot
from fedssl.data import Assignment, ImageData
from fedssl.data.facts import DataFacts
from fedssl.data.sources.listing import class_key
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.series import SiteLeft
from fedssl.exchange.steps.secure_sum import fewest_in_sum
from fedssl.federation import Federated, Federation, Pooled
from fedssl.heads.census import Census
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.gate.ledger import Ledgers
from fedssl.heads.queries import BadQuery
from fedssl.heads.scoring import metrics_of
from fedssl.heads.settings import STEPS, Outputs, Settings
from fedssl.heads.simulation import SimulatedSites
from fedssl.heads.site_images import Catalogue
from fedssl.heads.task import Task
from fedssl.heads.tasks import Auto, Classes, Findings
from fedssl.models import Encoder
from fedssl.options.limits import Amount, Range
from fedssl.options.marks import CHANGEABLE, FOR_SITES, INCIDENTAL, NEEDS_CLIENTS, PER_RUN, Needs
from fedssl.runtime.schedules import Progress
from fedssl.runtime.text import listed
from fedssl.storage.ledger import Spent

_NEEDS_ENABLED = Needs("classifier.enabled")
_NEEDS_NO_EPSILON = Needs("classifier.epsilon", None)  # a private head is fitted in its own way
_OpenShare = Annotated[float | None, Range(above=0, below=1)]


class Evaluation(NamedTuple):
    """The heads of one evaluation.

    Attributes:
        task: The task that fitted them.
        fitted: The head on the round's encoder.
        shipped: The head that the run ships. It is `fitted`, or the frozen head if that does at
            least as well on the labels.
        sites: The simulated sites that answered, or None if they are on other machines.
    """

    task: Task
    fitted: Fitted
    shipped: Fitted
    sites: SimulatedSites | None

    @property
    def is_own(self) -> bool:
        """Whether the run ships this round's head and encoder, rather than the frozen ones."""
        return self.shipped is self.fitted


class FederatedClassifier(Measure):
    """Fits a head from sums over the labelled features, and logs `classifier/accuracy`.

    The server needs only sums over the sites. The encoder with its head is the classifier that
    `fedssl.Run` writes, and that `fedssl.load_classifier` reads. Other tasks than classes log their
    own scores, such as `classifier/auroc` or `classifier/iou`.

    Args:
        enabled: Whether to fit it. Under --privacy it is only with an epsilon of its own.
        steps: With many labels, the gradient steps that a logistic head gets to beat the ridge one.
        alone: Whether each site also trains alone at the end, for sites.csv, which doubles the
            time.
        self_training: With few labels, how many times the head is refitted on its pseudo-labels for
            the unlabelled images. 5 gets most of the gain.
        spectral: With few labels, whether the head may take a linear map of the features that is
            learned from two views of each unlabelled image.
        balanced: Whether every class weighs the same, however few labels it has.
        sensitivity: The share of the positive class, or of each finding, that must be found.
        positive: Which of two classes that is; by default the one with fewer labels.
        epsilon: A budget that makes it private for each image, or each group of them.
        delta: The delta of that guarantee.
        labels: How many labelled training images fit it; by default all.
        hidden_labels: Whether it also gets the labels that --data.label_fraction hides.
        task: What the head is, and how it is fitted; by default as the labels call for.

    Attributes:
        frozen: The head on the pretrained encoder that the run began with, if it began with one.
        fitter: The `HeadFitter` that sends the queries of each fit to the sites.
        spent: The record of whether the private head's budget is spent.
        ledgers: The simulated gates' records of which labels have joined the sums.

    Example:
        ```python
        import fedssl

        method = fedssl.SimCLR(encoder="tiny_cnn", adapter=fedssl.Frozen())
        data = fedssl.ImageData("demo")
        federation = fedssl.Federation(method, data, partition=fedssl.IID(clients=4))
        classifier = fedssl.callbacks.FederatedClassifier(labels=100)
        print(fedssl.Run(federation, rounds=1, measures=[classifier]).fit()["classifier/accuracy"])
        ```
    """

    flag_prefix = "classifier."

    def __init__(
        self,
        enabled: Annotated[bool, CHANGEABLE, INCIDENTAL] = True,
        steps: Annotated[
            int, Range(at_least=0, at_most=10_000), CHANGEABLE, _NEEDS_ENABLED, _NEEDS_NO_EPSILON
        ] = STEPS,
        alone: Annotated[
            bool | None, CHANGEABLE, _NEEDS_ENABLED, NEEDS_CLIENTS, INCIDENTAL, PER_RUN
        ] = False,
        self_training: Annotated[
            int, Range(at_least=0, at_most=100), CHANGEABLE, _NEEDS_ENABLED, _NEEDS_NO_EPSILON
        ] = 0,
        labels: Amount = None,
        hidden_labels: bool = False,
        balanced: Annotated[bool, CHANGEABLE, _NEEDS_ENABLED] = True,
        sensitivity: Annotated[_OpenShare, CHANGEABLE, _NEEDS_ENABLED] = None,
        positive: Annotated[
            str | None, CHANGEABLE, Needs("classifier.sensitivity"), FOR_SITES
        ] = None,
        epsilon: Annotated[float | None, Range(at_least=0.01, at_most=1000), _NEEDS_ENABLED] = None,
        delta: Annotated[float, Range(at_least=1e-30, below=1), Needs("classifier.epsilon")] = 1e-5,
        task: Task | None = None,
        spectral: Annotated[bool, CHANGEABLE, _NEEDS_ENABLED, _NEEDS_NO_EPSILON] = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.enabled, self.alone, self.positive = enabled, alone, positive
        self.task, self.labels, self.hidden_labels = task or Auto(), labels, hidden_labels
        self._settings = Settings(
            steps=steps,
            self_training=self_training,
            balanced=balanced,
            sensitivity=sensitivity,
            epsilon=epsilon,
            delta=delta,
            spectral=spectral,
        )
        # `Run` replaces both by those that it keeps in its folder.
        self.spent, self.ledgers = Spent(None), Ledgers()
        self.fitter = HeadFitter()
        self.frozen: Fitted | None = None
        # Whether a checkpoint has left the frozen head to be fitted again.
        self._lacks_frozen = False
        self._catalogue: Catalogue | None = None
        self._last_remarks: list[str] = []
        self._evaluations: dict[Snapshot, Evaluation | None] = {}

    @property
    def is_private(self) -> bool:
        """Whether the head is fitted with differential privacy."""
        return bool(self.enabled and self._settings.epsilon)

    def applies_to(self, run: Federated | Pooled) -> bool:
        """Returns whether a head is fitted in this run.

        Under `--privacy`, that needs `--classifier.epsilon` too, as exact sums would leak.
        """
        would_leak = isinstance(run, Federated) and run.privacy and not self.is_private
        return not would_leak and self.can_fit(run.data)

    def can_fit(self, data: DataFacts) -> bool:
        """Returns whether it is enabled, and the data has targets or at least two classes."""
        return self.enabled and bool(data.targets or data.classes[1:])

    def task_of(self, run: Federated | Pooled, is_at_site: bool = False) -> Task:
        """Returns the task for this run, or refuses the options that do not suit it.

        Args:
            run: The run. Its sums pass a gate if it is deployed or has secure aggregation.
            is_at_site: Whether this is a real site's copy of the run, which always has a gate.
        """
        if self.is_private and (reason := beyond_privacy(run)):
            raise UsageError(f"--classifier.epsilon cannot cover {reason}")
        if is_at_site and type(self.task) is Auto and (run.data.has_masks or run.data.is_in_parts):
            raise BadQuery("its data needs a task that the server cannot guess: state --task")
        encoder = getattr(getattr(run, "method", None), "encoder", None)
        is_gated = isinstance(run, Federated) and (run.is_deployed or run.secure_threshold)
        return self.task_for(run.data, bool(is_gated or is_at_site), encoder)

    def task_for(self, data: DataFacts, is_gated: bool, encoder: nn.Module | None = None) -> Task:
        """Returns the task bound to this data, or refuses the options that do not suit it.

        Args:
            data: What is known of the data, such as its classes.
            is_gated: Whether the sites keep back labels that a sum would expose. A private head has
                its noise in place of a gate.
            encoder: The encoder. If its features concatenate several transformer blocks, the head
                may choose among those.
        """
        if self._settings.spectral and not data.has_pictures:
            raise UsageError("--classifier.spectral crops and turns pictures, not arrays: drop it")
        if self._settings.sensitivity and len(data.classes) > 2:
            raise UsageError("--classifier.sensitivity is for two classes, or findings: drop it")
        settings = replace(
            self._settings,
            positive=self._positive_class(data),
            is_gated=is_gated and not self.is_private,
            blocks=getattr(encoder, "joined_blocks", ()),
            has_sites=len(data.site_names) > 1,
        )
        task = self.task.bind(Outputs.of(data), settings)
        if self.is_private and type(task) not in (Classes, Findings):
            raise UsageError("--classifier.epsilon is for classes and findings: drop it, or --task")
        return task

    def catalogue(self, data: ImageData, assignment: Assignment, visible: Tensor) -> Catalogue:
        """Returns the images and labels that each client may use under these options.

        `visible` holds the training labels that `--data.label_fraction` does not hide.
        """
        # One label more would push another out, and so change a private sum by twice as much.
        limit = None if self.is_private else self.labels
        return Catalogue(data, assignment, None if self.hidden_labels else visible, limit)

    def census_for(self, data: DataFacts, is_deployed: bool) -> Census:
        """Returns a new `Census`, which will count the labels and settle which ones a run uses."""
        # A simulation's catalogue has kept to the limit on the labels already.
        limit = self.labels if is_deployed else None
        return Census(limit, may_fit_val=not (self.labels or data.label_fraction))

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        """Fits a head on the snapshot's encoder, once per snapshot, and returns its scores."""
        # A private head has one budget, which is spent on the last round.
        if not self.applies_to(snapshot.experiment) or (self.is_private and not snapshot.is_last):
            return {}
        # A round's second sums would give away the part of a site that left after the first.
        if snapshot not in self._evaluations:
            self._evaluations[snapshot] = self._evaluate(snapshot)
        if not (evaluation := self._evaluations[snapshot]):
            return {}
        if evaluation.is_own:
            snapshot.classifier = evaluation.task.module(snapshot.method.encoder, evaluation.fitted)
        metrics = self._metrics(evaluation, snapshot.is_last)
        return {f"classifier/{name}": value for name, value in metrics.items()}

    def evaluation_of(self, snapshot: Snapshot) -> Evaluation | None:
        """Returns the heads of a snapshot of this round, or None if none was fitted on it."""
        return self._evaluations.get(snapshot)

    def drop_snapshots(self) -> None:
        super().drop_snapshots()
        self._evaluations.clear()

    def state_dict(self) -> dict[str, Any]:
        frozen = self.frozen and self.frozen.state_dict()
        settled = self.fitter.census.settled
        return {"settled": settled, "frozen": frozen, "lacks_frozen": self._lacks_frozen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.fitter.census.settled, frozen = state_dict["settled"], state_dict["frozen"]
        self.frozen = frozen and Fitted.from_state_dict(frozen)
        self._lacks_frozen = state_dict["lacks_frozen"]

    def _positive_class(self, data: DataFacts) -> int | None:
        """Returns the index of the class that `positive` names, if it names one."""
        if not self.positive:
            return None
        keys = [class_key(name) for name in data.classes]
        if not self._settings.sensitivity or class_key(self.positive) not in keys:
            raise UsageError(
                f"--classifier.positive needs --classifier.sensitivity and one of the classes "
                f"{listed(data.classes)}: change it"
            )
        return keys.index(class_key(self.positive))

    def _metrics(self, evaluation: Evaluation, is_last: bool) -> dict[str, float]:
        """Returns the round's scores, without the prefix `classifier/`.

        If the last round ships the frozen head, the test scores are that head's. Those of the
        adapted encoder are then kept as `adapted_accuracy` and `adapted_auroc`.
        """
        task, fitted, shipped, _ = evaluation
        metrics = metrics_of(fitted, task) | self.fitter.census.metrics()
        if self.frozen and self.frozen is not fitted:
            metrics["is_adapted"] = evaluation.is_own
        if is_last and not evaluation.is_own:
            for name in ("accuracy", "auroc"):
                if name in metrics:
                    metrics[f"adapted_{name}"] = metrics[name]
            for name, value in metrics_of(shipped, task).items():
                if not name.startswith(("val", "cv_")):
                    metrics[name] = value
        return metrics

    def _evaluate(self, snapshot: Snapshot) -> Evaluation | None:
        """Fits the round's head and chooses which to ship. Returns None if there is no new head."""
        run, trains = snapshot.experiment, snapshot.method.adapter.trains
        task = self.task_of(run)
        if self.is_private and not self._spend_budget(snapshot):
            return None
        sites = self._simulate_sites(run, task, snapshot.cache)
        try:
            if self._lacks_frozen and trains:
                self.frozen = self._fit_on_first_encoder(snapshot, task)
            self._lacks_frozen = False
            # Nothing can have changed, but a resumed run has yet to count the labels.
            if self.frozen and sites and not trains and self.fitter.census.terms:
                return Evaluation(task, self.frozen, self.frozen, sites)
            fitted = self._fit(snapshot, task, snapshot.cache, sites)
        except SiteLeft:
            self._warn_of_old_classifier(snapshot, "too few sites evaluated it: bring them back")
            return None
        self._say_what_is_kept_back(snapshot, has_head=bool(fitted), is_simulated=bool(sites))
        if not fitted:
            return None
        # A simulation can score a private head on the held-out images. Its file gets no scores.
        if self.is_private and sites:
            fitted.tallies = sites.ungated().answer("held_out_tallies", fitted.decision_tensors)
        return Evaluation(task, fitted, self._choose_head(snapshot, fitted), sites)

    def _choose_head(self, snapshot: Snapshot, fitted: Fitted) -> Fitted:
        """Returns the better of `fitted` and the frozen head.

        While a pretrained encoder is still as it began, `fitted` becomes the frozen head.
        """
        method = snapshot.method
        is_pretrained = isinstance(snapshot.experiment, Federated) and method.origin.is_trained
        has_adapted = snapshot.round > 0 and method.adapter.trains
        if is_pretrained and not has_adapted and not self.is_private:
            self.frozen = fitted
        if not self.frozen or fitted.loss < self.frozen.loss:
            return fitted
        return self.frozen

    def _fit_on_first_encoder(self, snapshot: Snapshot, task: Task) -> Fitted | None:
        """Fits the frozen head again, for a resumed run whose checkpoint lacks it."""
        run = snapshot.experiment
        features = Features(first_encoder(run), run.data, snapshot.cache.ranks, is_kept=True)
        return self._fit(snapshot, task, features, self._simulate_sites(run, task, features))

    def _fit(
        self, snapshot: Snapshot, task: Task, features: Features, sites: SimulatedSites | None
    ) -> Fitted | None:
        """Returns a head on these features. Without `sites`, real sites are asked."""
        run = snapshot.experiment
        census = self.census_for(run.data, is_deployed=not sites)
        self.fitter.census = replace(census, settled=self.fitter.census.settled)
        answer = sites.answer if sites else at_real_sites
        if not isinstance(run, Federated):
            return fit(task, answer, self.fitter.census)
        at = Progress(snapshot.round, snapshot.rounds)
        return self.fitter.fit(run, task, features.encoder, answer, at)

    def _simulate_sites(
        self, run: Federated | Pooled, task: Task, features: Features
    ) -> SimulatedSites | None:
        """Returns sites that answer from these features, or None if the run has real sites."""
        if not isinstance(run, Federation | Pooled):
            return None
        if not self._catalogue or self._catalogue.assignment is not run.assignment:
            self._catalogue = self.catalogue(run.data, run.assignment, run.visible_labels)
        min_sites = None
        if isinstance(run, Federation) and run.secure_threshold:
            min_sites = fewest_in_sum(len(run.clients), run.secure_threshold)
        return SimulatedSites(task, self._catalogue, features, min_sites, self.ledgers)

    def _say_what_is_kept_back(
        self, snapshot: Snapshot, has_head: bool, is_simulated: bool
    ) -> None:
        """Tells the user which labels the gates kept out of the fit, whenever that changes."""
        census, ledgers = self.fitter.census, self.ledgers.folder if is_simulated else None
        remarks = list(census.remarks(ledgers))
        if census.has_kept_back and not has_head:
            if remarks != self._last_remarks or snapshot.is_last:
                self._warn_of_old_classifier(snapshot, census.why_no_head(ledgers))
        elif remarks != self._last_remarks:
            snapshot.say("\n".join(remarks) or "All labels are in the classifier's sums again.")
        self._last_remarks = remarks

    def _warn_of_old_classifier(self, snapshot: Snapshot, cause: str) -> None:
        afterwards = " Then fit one in a run with --adapter Frozen and this run as its --encoder."
        snapshot.say(
            f"Warning: round {snapshot.round} has no classifier, because {cause}. Any in the run "
            f"folder is that of an earlier round.{afterwards if snapshot.is_last else ''}"
        )

    def _spend_budget(self, snapshot: Snapshot) -> bool:
        """Records that the private head's budget is spent. Returns False if it was already."""
        if self.spent.has_classifier:
            snapshot.say("The private classifier's budget is spent, so it is not fitted again.")
            return False
        self.spent.has_classifier = True
        if snapshot.is_first_rank:
            self.spent.write()
        return True


def first_encoder(run: Federated | Pooled) -> Encoder:
    """Returns a copy of the encoder that a federation began with."""
    assert isinstance(run, Federated)
    return run.model_with(run.start).encoder
