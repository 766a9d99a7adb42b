"""The classifier that a run ships."""

from dataclasses import asdict, replace
from typing import Annotated, Any

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.classifier.census import FEWEST_IMAGES, Census, WouldIsolate
from fedssl.classifier.fitted import STEPS, Choices, Fitted
from fedssl.classifier.panel import Panel
from fedssl.classifier.ridge import Head
from fedssl.classifier.scoring import metrics_of
from fedssl.classifier.site_half import SiteHalf, Use
from fedssl.data.sources.listing import class_key
from fedssl.errors import UsageError
from fedssl.exchange.series import SiteLeft
from fedssl.federation import Federated, Pooled
from fedssl.options.declaring import Changeable
from fedssl.options.limits import Amount, Range
from fedssl.runtime.schedules import Progress
from fedssl.runtime.text import listed
from fedssl.storage.ledger import Spent

WHOLE = {f"{kind}_fraction": "0" for kind in ("test", "val", "label", "public")} | {"limit": "null"}
Strictly = Annotated[float | None, Range(above=0, below=1)]


class FederatedClassifier(Measure):
    """Fits a head from sums over the labelled features, and logs `classifier/accuracy`.

    Args:
        enabled: Whether to fit it. Under --privacy it is only with an epsilon of its own.
        steps: With many labels, the exchanges that a logistic head gets to beat the ridge head.
        alone: Whether each site also trains alone at the end, for sites.csv, which doubles the
            time.
        self_training: With few labels, how often the head learns from its own guesses at the
            unlabelled images. 5 is enough.
        balanced: Whether every class weighs the same, however few labels it has.
        sensitivity: The share of the positive class, or of each finding, that must be found.
        positive: Which of two classes that is; by default the one with fewer labels.
        epsilon: A budget that makes it private for each image, or each group of them.
        delta: The delta of that guarantee.
        labels: How many labelled training images fit it; by default all.
        hidden_labels: Whether it also gets the labels that --data.label_fraction hides.
    """

    flag_prefix = "classifier."

    def __init__(
        self,
        enabled: Changeable[bool] = True,
        steps: Changeable[Annotated[int, Range(at_least=0, at_most=10_000)]] = STEPS,
        alone: Changeable[bool | None] = False,
        self_training: Changeable[Annotated[int, Range(at_least=0, at_most=100)]] = 0,
        labels: Amount = None,
        hidden_labels: bool = False,
        balanced: Changeable[bool] = True,
        sensitivity: Changeable[Strictly] = None,
        positive: Changeable[str | None] = None,
        epsilon: Annotated[float | None, Range(at_least=0.01, at_most=1000)] = None,
        delta: Annotated[float, Range(at_least=1e-30, below=1)] = 1e-5,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.enabled, self.alone, self.positive = enabled, alone, positive
        private = epsilon, delta, labels, hidden_labels
        self._choices = Choices(steps, self_training, balanced, sensitivity, None, *private)
        self.panel, self.spent = Panel(), Spent(None)
        # That of a trained encoder before it adapts.
        self.frozen: Fitted | None = None

    @property
    def is_private(self) -> bool:
        return bool(self.enabled and self._choices.epsilon)

    def applies_to(self, run: Federated | Pooled) -> bool:
        is_barred = isinstance(run, Federated) and run.privacy and not self.is_private
        return self.enabled and not is_barred and bool(run.data.targets or run.data.classes[1:])

    def choices(self, run: Federated | Pooled) -> Choices:
        """Or a refusal of those that do not suit the run."""
        data, choices, names = run.data, self._choices, list(map(class_key, run.data.classes))
        if choices.sensitivity and len(names) > 2:
            raise UsageError("--classifier.sensitivity is for two classes, or findings: drop it")
        if self.positive and (not choices.sensitivity or class_key(self.positive) not in names):
            raise UsageError(
                f"--classifier.positive needs --classifier.sensitivity and one of the classes "
                f"{listed(data.classes)}: change it"
            )
        if choices.epsilon and (reason := _beyond_privacy(run)):
            raise UsageError(f"--classifier.epsilon cannot cover {reason}")
        positive = names.index(class_key(self.positive)) if self.positive else None
        return replace(choices, positive=positive)

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        run = snapshot.experiment
        self.minds_the_last = self.is_private and not snapshot.is_last
        if not self.applies_to(run):
            return {}
        # A round's second sums would give away the part of a site that left after the first.
        if not (fitted := snapshot.fits.get(self) or self._fit(snapshot)):
            return {}
        metrics = metrics_of(fitted, run.data)
        snapshot.fitted = snapshot.shipped = snapshot.fits[self] = fitted
        if isinstance(run, Federated) and run.method.origin.is_trained and not self.is_private:
            self.frozen = self.frozen if snapshot.round and run.method.adapter.trains else fitted
            if self.frozen and self.frozen is not fitted:
                metrics["is_adapted"] = is_better = fitted.loss < self.frozen.loss
                snapshot.shipped = fitted if is_better else self.frozen
        self.minds_the_last = snapshot.shipped is not fitted and not snapshot.is_last
        # The run's last word is on the classifier that it ships.
        if snapshot.shipped is not fitted and snapshot.is_last:
            metrics |= {f"adapted_{k}": metrics[k] for k in ("accuracy", "auroc") if k in metrics}
            shipped = metrics_of(snapshot.shipped, run.data)
            metrics |= {k: v for k, v in shipped.items() if not k.startswith(("val", "cv_"))}
        return {f"classifier/{name}": value for name, value in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        frozen = self.frozen and vars(self.frozen) | {"head": list(self.frozen.head)}
        return {"census": asdict(self.panel.census), "frozen": frozen}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.panel.census, frozen = Census(**state_dict["census"]), state_dict["frozen"]
        self.frozen = frozen and Fitted(**frozen | {"head": Head(*frozen["head"])})

    def _fit(self, snapshot: Snapshot) -> Fitted | None:
        run, census = snapshot.experiment, self.panel.census
        half, is_first = SiteHalf(run, snapshot.cache, self.choices(run)), not snapshot.round
        if self.is_private and not (snapshot.is_last and self._spend(snapshot)):
            return None
        is_deployed = isinstance(run, Federated) and run.is_deployed
        if self.frozen and not (snapshot.method.adapter.trains or is_deployed):
            return self.frozen
        try:
            fitted = self.panel.fit(half, Progress(snapshot.round, snapshot.rounds))
        except (SiteLeft, WouldIsolate) as error:
            cause = "too few sites evaluated"
            if isinstance(error, WouldIsolate):
                cause = "a sum without the absent sites would give away single images in"
            snapshot.say(
                f"Warning: {cause} round {snapshot.round}, so any classifier in the run folder is "
                "that of an earlier round."
            )
            return None
        if fitted and self.is_private:
            if not is_deployed:  # it has the held-out images anyway, and the file gets no scores
                everyone = half.answerer(range(len(run.assignment.members)), Use())
                fitted.tallies = everyone.scores(fitted.deciding)
        elif is_first and (few := census.withheld[:-1]).any():
            names = [name for name, count in zip(run.data.classes, few, strict=False) if count]
            whose = listed(names, 10) or "a site"
            snapshot.say(
                f"The classifier leaves out {few.sum():.0f} labels of {whose}, as a sum needs "
                f"{FEWEST_IMAGES} images to hide each.{' So there is none.' * (not fitted)}"
            )
        return fitted

    def _spend(self, snapshot: Snapshot) -> bool:
        if self.spent.has_classifier:
            snapshot.say("The private classifier's budget is spent, so it is not fitted again.")
            return False
        self.spent.has_classifier = True
        if snapshot.is_first_rank:
            self.spent.write()
        return True


def _beyond_privacy(run: Federated | Pooled) -> str | None:
    """What of the run would void a private classifier's guarantee."""
    is_noised = isinstance(run, Federated) and run.privacy and run.privacy.noise_multiplier != 0
    if not isinstance(run, Federated) or (run.method.adapter.trains and not is_noised):
        return "an encoder that learns from the images: add --adapter Frozen, or --privacy"
    if run.method.origin.is_ours:
        return "a run's encoder, which may have learned from them: start from a published one"
    given = getattr(run.data, "made_with", {})
    if shares := " ".join(f"--data.{k} {v}" for k, v in WHOLE.items() if given.get(k)):
        return f"a random share of the images, which one more would reshuffle: give {shares}"
    if any(target.is_number for target in run.data.targets):
        return "numbers, which have no bound: leave them out of --data.targets"
    if run.data.has_own_range:
        return "a range that is found from the images: give --data.range"
    return None
