"""The classifier that a run ships."""

from typing import Annotated, Any

import torch
from torch import Tensor

from fedssl.callbacks.measure import Measure
from fedssl.callbacks.snapshot import Snapshot
from fedssl.evaluation.self_training import GuessingHolding, rows_to_guess, self_trained
from fedssl.evaluation.summed_head import STEPS, Ask, asking, fit_head, score_head
from fedssl.federation import Federation, Pooled
from fedssl.options.declaring import Changeable
from fedssl.options.limits import Range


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
        self.self_training, self.labels, self.hidden_labels = self_training, labels, hidden_labels

    def applies_to(self, run: Federation | Pooled) -> bool:
        is_private = isinstance(run, Federation) and run.privacy
        return self.enabled and not is_private and len(run.data.classes) > 1

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        if not self.applies_to(snapshot.experiment):
            return {}
        ask = self.sites(snapshot)
        snapshot.head = self_trained(fit_head(ask, self.steps), ask, self.self_training)
        scores = score_head(snapshot.head, ask) if snapshot.head else {}
        return {f"classifier/{name}": value for name, value in scores.items()}

    def sites(self, snapshot: Snapshot) -> Ask:
        """A simulation adds up all sites' rows at once, which gives the same sums."""
        unlabelled = torch.cat(self.unlabelled_rows(snapshot))
        splits = {
            "train": snapshot.labelled("train", self.labels, self.hidden_labels),
            "unlabelled": snapshot.labelled_at("train", unlabelled),
            "val": snapshot.labelled("val"),
            "test": snapshot.labelled("test"),
        }
        return asking([GuessingHolding(splits, len(snapshot.data.classes))])

    def unlabelled_rows(self, snapshot: Snapshot) -> list[Tensor]:
        """Those of each client that self-training guesses at."""
        is_guessed = torch.full([len(snapshot.data.train)], bool(self.self_training))
        is_guessed[snapshot.labelled_rows("train", self.labels, self.hidden_labels)] = False
        held = map(torch.from_numpy, snapshot.experiment.assignment.members)
        return [rows_to_guess(rows[is_guessed[rows]]) for rows in held]
