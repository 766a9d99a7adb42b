"""The classifier that a run ships."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.classifier.census import FEWEST_IMAGES, Census, WouldIsolate
from fedssl.classifier.fitting import fit_head
from fedssl.classifier.head import STEPS, score_head
from fedssl.classifier.site_half import LabelUse, SiteHalf
from fedssl.classifier.sums import Ask, Sums
from fedssl.exchange.series import Series, SiteLeft
from fedssl.federation import Client, Federated, Message, Pooled
from fedssl.options.declaring import Changeable
from fedssl.options.limits import Range
from fedssl.runtime.schedules import Progress
from fedssl.runtime.text import listed
from fedssl.site.weights import weights_of


class FederatedClassifier(Measure):
    """Fits a head from sums over the labelled features, and logs `classifier/accuracy`.

    Args:
        enabled: Whether to fit it. Under --privacy it never is, as the budget does not cover it.
        steps: With many labels, the exchanges that a logistic head gets to beat the ridge head.
        alone: Whether each site also trains alone at the end, for sites.csv, which doubles the
            time. By default it does where real sites start from a trained encoder.
        self_training: With few labels, how often the head learns from its own guesses at the
            unlabelled images. 5 is enough.
        labels: How many labelled training images fit it; by default all.
        hidden_labels: Whether it also gets the labels that --data.label_fraction hides.
    """

    flag_prefix = "classifier."

    def __init__(
        self,
        enabled: Changeable[bool] = True,
        steps: Changeable[Annotated[int, Range(at_least=0, at_most=10_000)]] = STEPS,
        alone: Changeable[bool | None] = None,
        self_training: Changeable[Annotated[int, Range(at_least=0, at_most=100)]] = 0,
        labels: Annotated[int | None, Range(at_least=2)] = None,
        hidden_labels: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.enabled, self.steps, self.alone = enabled, steps, alone
        self.use = LabelUse(labels, hidden_labels, self_training)
        self.census = Census()
        # Those that took part in the last evaluation, and so hold its features.
        self.present: Sequence[Client] = ()

    def applies_to(self, run: Federated | Pooled) -> bool:
        is_private = isinstance(run, Federated) and run.privacy
        return self.enabled and not is_private and len(run.data.classes) > 1

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        run = snapshot.experiment
        if not self.applies_to(run):
            return {}
        half = SiteHalf(run, snapshot.cache, self.use)
        if isinstance(run, Pooled):
            return self._fit(snapshot, half.answerer(range(len(run.assignment.members))).answer)
        self.present, cause = list(run.clients), "too few sites evaluated"
        while self.present:
            at = Progress(snapshot.round, run.trainer.max_epochs or 0)
            series = Series(run.sites_between_rounds(at), self.present)
            try:
                return self._fit(snapshot, self._counted(snapshot, run, series, half))
            except SiteLeft:
                if run.secure_threshold:
                    break
            except WouldIsolate:
                cause = "a sum without the absent sites would give away single images in"
                break
            finally:
                self.present = series.present
        self._say(
            snapshot,
            f"Warning: {cause} round {snapshot.round}, so any classifier in the run folder is that "
            "of an earlier round.",
        )
        return {}

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.census)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.census = Census(**state_dict)

    def _counted(self, snapshot: Snapshot, run: Federated, series: Series, half: SiteHalf) -> Ask:
        def ask(name: str, given: Sums) -> Sums:
            weights = {} if series.has_begun else weights_of(snapshot.method.encoder)
            return series.sum(half.sums(name), Message(weights, given))

        def present() -> list[int]:
            return [client.id for client in series.present]

        census, is_first = self.census, not self.census.counts
        apart = run.is_deployed and not run.secure_threshold
        guarded = census.guarded(ask, len(run.clients), present, apart, self.use.limit)
        names = [name for name, few in zip(run.data.classes, census.withheld, strict=False) if few]
        if is_first and names:
            self._say(
                snapshot,
                f"The classifier leaves out {census.withheld[:-1].sum():.0f} labels of "
                f"{listed(names, 10)}, as a class needs {FEWEST_IMAGES} labels"
                f"{' at a site that does not mask' * apart} for its sum to hide each.",
            )
        return guarded

    def _fit(self, snapshot: Snapshot, ask: Ask) -> dict[str, float]:
        snapshot.head = head = fit_head(ask, self.steps, self.use.self_training)
        scores = score_head(head, ask) if head else {}
        return {f"classifier/{name}": value for name, value in scores.items()}

    def _say(self, snapshot: Snapshot, line: str) -> None:
        if snapshot.is_first_rank:
            print(line, flush=True)
