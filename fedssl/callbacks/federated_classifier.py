"""The classifier that a run ships."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from torch import nn

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.classifier.head import STEPS, fit_head, score_head
from fedssl.classifier.self_training import self_trained
from fedssl.classifier.site_half import LabelUse, SiteHalf
from fedssl.classifier.sums import Ask, Sums
from fedssl.exchange.series import Series, SiteLeft
from fedssl.federation import Client, Federated, Message, Pooled
from fedssl.options.declaring import Changeable
from fedssl.options.limits import Range
from fedssl.runtime.schedules import Progress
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
        self.present = list(run.clients)
        while self.present:
            at = Progress(snapshot.round, run.trainer.max_epochs or 0)
            series = Series(run.sites_between_rounds(at), self.present)
            try:
                return self._fit(snapshot, partial(_ask, series, half, snapshot.method.encoder))
            except SiteLeft:
                if run.secure_threshold:
                    break
            finally:
                self.present = series.present
        if snapshot.is_first_rank:
            print(
                f"Warning: too few sites evaluated round {snapshot.round}, so any classifier in "
                "the run folder is that of an earlier round.",
                flush=True,
            )
        return {}

    def _fit(self, snapshot: Snapshot, ask: Ask) -> dict[str, float]:
        head = self_trained(fit_head(ask, self.steps), ask, self.use.self_training)
        scores = score_head(head, ask) if head else {}
        snapshot.head = head
        return {f"classifier/{name}": value for name, value in scores.items()}


def _ask(series: Series, half: SiteHalf, encoder: nn.Module, name: str, given: Sums) -> Sums:
    weights = {} if series.has_begun else weights_of(encoder)
    return series.sum(half.sums(name), Message(weights, given))
