"""The classifier that a run ships. This is where training meets the heads."""

from dataclasses import replace
from typing import Annotated, Any, NamedTuple

from torch import Tensor, nn

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.panel import Panel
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
from fedssl.heads.sums import Sums
from fedssl.heads.task import Task
from fedssl.heads.tasks import Auto, Classes, Findings
from fedssl.models import Encoder
from fedssl.models.origin import Origin
from fedssl.options.limits import Amount, Range
from fedssl.options.marks import CHANGEABLE, FOR_SITES, INCIDENTAL, NEEDS_CLIENTS, PER_RUN, Needs
from fedssl.runtime.schedules import Progress
from fedssl.runtime.text import listed
from fedssl.storage.ledger import Spent

WHOLE = {f"{kind}_fraction": "0" for kind in ("test", "val", "label", "public")} | {"limit": "null"}
_NEEDS_ENABLED = Needs("classifier.enabled")
_NEEDS_NO_EPSILON = Needs("classifier.epsilon", None)  # a private head is fitted in its own way
Strictly = Annotated[float | None, Range(above=0, below=1)]
NEEDS_A_GROUP = (
    "groups that are found from the images, which one more could change: give --data.group the "
    "column of patients, or folder, or none"
)


class Evaluation(NamedTuple):
    """What a `FederatedClassifier` keeps of a snapshot.

    Attributes:
        fitted: The head on the snapshot's encoder.
        shipped: The same, or that on the frozen encoder if the labels prefer it.
        sites: Those that answered, unless they are on other machines.
    """

    task: Task
    fitted: Fitted
    shipped: Fitted
    sites: SimulatedSites | None

    @property
    def is_own(self) -> bool:
        return self.shipped is self.fitted


class FederatedClassifier(Measure):
    """Fits a head from sums over the labelled features, and logs `classifier/accuracy`.

    Args:
        enabled: Whether to fit it. Under --privacy it is only with an epsilon of its own.
        steps: With many labels, the exchanges that a logistic head gets to beat the ridge head.
        alone: Whether each site also trains alone at the end, for sites.csv, which doubles the
            time.
        self_training: With few labels, how often the head learns from its own guesses at the
            unlabelled images. 5 gets most of the gain.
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
        sensitivity: Annotated[Strictly, CHANGEABLE, _NEEDS_ENABLED] = None,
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
        self._settings = Settings(steps, self_training, balanced, sensitivity, None, epsilon, delta)
        self._settings = replace(self._settings, spectral=spectral)
        # A run puts in those that it keeps in its folder.
        self.spent, self.ledgers = Spent(None), Ledgers()
        self.panel = Panel()
        # That of a trained encoder before it adapts.
        self.frozen: Fitted | None = None
        self._lacks_frozen = False
        self._catalogue: Catalogue | None = None
        self._said: list[str] = []
        self._evaluations: dict[Snapshot, Evaluation | None] = {}

    @property
    def is_private(self) -> bool:
        return bool(self.enabled and self._settings.epsilon)

    def applies_to(self, run: Federated | Pooled) -> bool:
        is_barred = isinstance(run, Federated) and run.privacy and not self.is_private
        return not is_barred and self.can_fit(run.data)

    def can_fit(self, data: DataFacts) -> bool:
        return self.enabled and bool(data.targets or data.classes[1:])

    def task_of(self, run: Federated | Pooled, is_at_site: bool = False) -> Task:
        """Returns the task for this run, or refuses the options that do not suit it."""
        encoder = getattr(getattr(run, "method", None), "encoder", None)
        is_watched = isinstance(run, Federated) and (run.is_deployed or run.secure_threshold)
        if self.is_private and (reason := _beyond_privacy(run)):
            raise UsageError(f"--classifier.epsilon cannot cover {reason}")
        if is_at_site and type(self.task) is Auto and (run.data.has_masks or run.data.is_in_parts):
            raise BadQuery("its data needs a task that the server cannot guess: state --task")
        return self.task_for(run.data, bool(is_watched or is_at_site), encoder)

    def task_for(self, data: DataFacts, is_gated: bool, encoder: nn.Module | None = None) -> Task:
        """Returns the task for this data. A private head has its noise in place of a gate."""
        settings, names = self._settings, list(map(class_key, data.classes))
        if settings.spectral and not data.has_pictures:
            raise UsageError("--classifier.spectral crops and turns pictures, not arrays: drop it")
        if settings.sensitivity and len(names) > 2:
            raise UsageError("--classifier.sensitivity is for two classes, or findings: drop it")
        if self.positive and (not settings.sensitivity or class_key(self.positive) not in names):
            raise UsageError(
                f"--classifier.positive needs --classifier.sensitivity and one of the classes "
                f"{listed(data.classes)}: change it"
            )
        positive = names.index(class_key(self.positive)) if self.positive else None
        settings = replace(settings, positive=positive, is_gated=is_gated and not self.is_private)
        blocks, has_sites = getattr(encoder, "joined_blocks", ()), len(data.site_names) > 1
        settings = replace(settings, blocks=blocks, has_sites=has_sites)
        task = self.task.bind(Outputs.of(data), settings)
        if self.is_private and type(task) not in (Classes, Findings):
            raise UsageError("--classifier.epsilon is for classes and findings: drop it, or --task")
        return task

    def catalogue(self, data: ImageData, assignment: Assignment, visible: Tensor) -> Catalogue:
        """Returns the labels that its options let a simulation use."""
        # One label more would push another out, and so change a private sum by twice as much.
        limit = None if self.is_private else self.labels
        return Catalogue(data, assignment, None if self.hidden_labels else visible, limit)

    def census_for(self, data: DataFacts, is_deployed: bool) -> Census:
        """A simulation's catalogue has kept to the limit on the labels already."""
        may_fit_val = not (self.labels or data.label_fraction)
        return Census(self.labels if is_deployed else None, may_fit_val)

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        """Fits a head on the snapshot's encoder, unless it has already, and returns its scores."""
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
        settled = self.panel.census.settled
        return {"settled": settled, "frozen": frozen, "lacks_frozen": self._lacks_frozen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.panel.census.settled, frozen = state_dict["settled"], state_dict["frozen"]
        self.frozen = frozen and Fitted.from_state_dict(frozen)
        self._lacks_frozen = state_dict["lacks_frozen"]

    def _metrics(self, evaluation: Evaluation, is_last: bool) -> dict[str, float]:
        """Returns the scores of the round's head, but at the end the test scores of the shipped
        one.

        Where those two differ, the round's own test scores become `adapted_accuracy` and
        `adapted_auroc`.
        """
        task, fitted, shipped, _ = evaluation
        metrics = metrics_of(fitted, task) | self.panel.census.metrics()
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
        run, method = snapshot.experiment, snapshot.method
        task = self.task_of(run)
        if self.is_private and not self._spend(snapshot):
            return None
        sites = self._simulated(run, task, snapshot.cache)
        try:
            if self._lacks_frozen and method.adapter.trains:
                first = Features(first_encoder(run), run.data, snapshot.cache.ranks, is_kept=True)
                self.frozen = self._fit(snapshot, task, first, self._simulated(run, task, first))
            self._lacks_frozen = False
            # Nothing can have changed, but a resumed run has yet to count the labels.
            if self.frozen and sites and not method.adapter.trains and self.panel.census.terms:
                return Evaluation(task, self.frozen, self.frozen, sites)
            fitted = self._fit(snapshot, task, snapshot.cache, sites)
        except SiteLeft:
            self._warn_of_old_classifier(snapshot, "too few sites evaluated it: bring them back")
            return None
        self._say_what_is_kept_back(snapshot, has_head=bool(fitted), is_simulated=bool(sites))
        if not fitted:
            return None
        if self.is_private and sites:  # it has the held-out images, and the file gets no scores
            fitted.tallies = sites.ungated().answer("held_out_tallies", fitted.decision_tensors)
        if isinstance(run, Federated) and method.origin.is_trained and not self.is_private:
            self.frozen = self.frozen if snapshot.round and method.adapter.trains else fitted
        is_better = not self.frozen or fitted.loss < self.frozen.loss
        return Evaluation(task, fitted, fitted if is_better else self.frozen or fitted, sites)

    def _fit(
        self, snapshot: Snapshot, task: Task, features: Features, sites: SimulatedSites | None
    ) -> Fitted | None:
        run, census = snapshot.experiment, self.panel.census
        self.panel.census = replace(
            self.census_for(run.data, is_deployed=not sites), settled=census.settled
        )
        answer = sites.answer if sites else at_real_sites
        if not isinstance(run, Federated):
            return fit(task, answer, self.panel.census)
        at = Progress(snapshot.round, snapshot.rounds)
        return self.panel.fit(run, task, features.encoder, answer, at)

    def _simulated(
        self, run: Federated | Pooled, task: Task, features: Features
    ) -> SimulatedSites | None:
        if not isinstance(run, Federation | Pooled):
            return None
        if not self._catalogue or self._catalogue.assignment is not run.assignment:
            self._catalogue = self.catalogue(run.data, run.assignment, run.visible_labels)
        company = None
        if isinstance(run, Federation) and run.secure_threshold:
            company = fewest_in_sum(len(run.clients), run.secure_threshold)
        return SimulatedSites(task, self._catalogue, features, company, self.ledgers)

    def _say_what_is_kept_back(
        self, snapshot: Snapshot, has_head: bool, is_simulated: bool
    ) -> None:
        census, ledgers = self.panel.census, self.ledgers.folder if is_simulated else None
        remarks = list(census.remarks(ledgers))
        if census.has_kept_back and not has_head:
            if remarks != self._said or snapshot.is_last:
                self._warn_of_old_classifier(snapshot, census.why_no_head(ledgers))
        elif remarks != self._said:
            snapshot.say("\n".join(remarks) or "All labels are in the classifier's sums again.")
        self._said = remarks

    def _warn_of_old_classifier(self, snapshot: Snapshot, cause: str) -> None:
        afterwards = " Then fit one in a run with --adapter Frozen and this run as its --encoder."
        snapshot.say(
            f"Warning: round {snapshot.round} has no classifier, because {cause}. Any in the run "
            f"folder is that of an earlier round.{afterwards if snapshot.is_last else ''}"
        )

    def _spend(self, snapshot: Snapshot) -> bool:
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


def at_real_sites(name: str, given: Sums) -> Sums:
    """Stands for the answers that sites on other machines find in their own code."""
    raise NotImplementedError(f"only a real site can answer {name}")


def _beyond_privacy(run: Federated | Pooled) -> str | None:
    """Returns what of the run would void a private classifier's guarantee."""
    is_noised = isinstance(run, Federated) and run.privacy and run.privacy.noise_multiplier != 0
    if not isinstance(run, Federated) or (run.method.adapter.trains and not is_noised):
        return "an encoder that learns from the images: add --adapter Frozen, or --privacy"
    if Origin(run.method.architecture).is_ours:  # which may be a teacher
        return "a run's encoder, which may have learned from them: start from a published one"
    given = getattr(run.data, "made_with", {})
    if shares := " ".join(f"--data.{k} {v}" for k, v in WHOLE.items() if given.get(k)):
        return f"a random share of the images, which one more would reshuffle: give {shares}"
    if any(target.is_number for target in run.data.targets):
        return "numbers, which have no bound: leave them out of --data.targets"
    if run.data.has_own_range:
        return "a range that is found from the images: give --data.range"
    return _against_groups(run.data) if isinstance(run.data, ImageData) else None


def _against_groups(data: ImageData) -> str | None:
    """Who is one patient must be stated, and must not depend on who else is there."""
    if not (column := data.made_with["group"]):
        return NEEDS_A_GROUP
    # Under reading rules that are not strict, a missing column passes with a warning.
    if any(f"--data.group {column.strip()} is no column" in note for note in data.notes):
        return (
            f"patients by --data.group {column}, which is no column with values: give the column "
            "of patients, or folder, or none"
        )
    return None
