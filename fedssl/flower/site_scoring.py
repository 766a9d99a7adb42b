"""A site's half of the classifier and of `sites.csv`. Its features never leave it."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedssl.data import UNLABELLED
from fedssl.evaluation import embed
from fedssl.evaluation.risk import Labelled
from fedssl.evaluation.self_training import GuessingHolding, rows_to_guess
from fedssl.evaluation.site_scores import Score, own_head, score_on, site_scores
from fedssl.evaluation.summed_head import Head, Sums
from fedssl.federation import Client, Federation, Weights
from fedssl.federation.solo import train_alone
from fedssl.methods import Method
from fedssl.models.sealed import load_sealed, save_sealed
from fedssl.runtime.schedules import Progress
from fedssl.site.weights import copy_into, weights_of

# It brings the encoder, whose features are kept for the questions that follow.
FIRST_QUESTION = "moments"
# Under secure aggregation, a sum travels as so many of these.
SUM_UNIT = 2.0**-32

_SPLITS = ("train", "unlabelled", "val", "test")
_LARGEST_SUM = 2**24  # so that those of 128 sites fit in 64 bits


class SiteScoring:
    """With `uses_labels` false, every sum is over no image."""

    def __init__(
        self, federation: Federation, folder: Path, uses_labels: bool, self_training: int
    ) -> None:
        self.federation, self.uses_labels = federation, uses_labels
        self.self_training, self.classes = self_training, len(federation.data.classes)
        # A frozen encoder's features are kept, and a resumed run may turn self-training on.
        self.path = folder / f"{'all' if self_training else 'labelled'}_features.safetensors"

    def sums(self, question: str, encoder: Weights, given: Sums) -> Sums:
        method = self.federation.method
        if question == FIRST_QUESTION and (method.adapter.trains or not self.path.exists()):
            copy_into(weights_of(method.encoder), encoder)
            found = {split: self._features(method, split) for split in _SPLITS}
            self.path.parent.mkdir(parents=True, exist_ok=True)
            save_sealed({f"{s}/{k}": t for s in found for k, t in enumerate(found[s])}, self.path)
        sums = GuessingHolding(self._latest(), self.classes).answer(question, given)
        if self.federation.secure_threshold:
            return {name: _as_integers(total) for name, total in sums.items()}
        return sums

    def row(
        self, client: Client, start: Weights, head: Head, alone: Progress | None
    ) -> dict[str, Any]:
        """From the run's first weights, its last head, and how long to train alone if at all."""
        method, latest = self.federation.method, self._latest()

        def on_its_own(model: Method) -> Score | None:
            found = {
                split: self._features(model, split) if method.adapter.trains else latest[split]
                for split in ("train", "unlabelled", "test")
            }
            return score_on(found["test"], own_head(found, self.classes, self.self_training))

        def after_training(at: Progress) -> Score | None:
            return on_its_own(train_alone(self.federation, client, start, at))

        copy_into(weights_of(method), start)
        scores = site_scores(
            on_its_own(method),
            score_on(latest["test"], head),
            method.adapter.trains,
            partial(after_training, alone) if alone else None,
        )
        return {"labels": len(latest["train"][1]), "scores": scores}

    def _features(self, model: Method, split: str) -> Labelled:
        data = self.federation.data
        is_held_out = split in ("val", "test")
        images = getattr(data, split) if is_held_out else data.train
        is_limited = data.label_fraction and not is_held_out
        labels = self.federation.visible_labels if is_limited else images.labels
        if split == "unlabelled":
            held = torch.from_numpy(np.concatenate(self.federation.assignment.members))
            rows = rows_to_guess(held[labels[held] == UNLABELLED])
            rows = rows if self.uses_labels and self.self_training else rows[:0]
        else:
            rows = ((labels != UNLABELLED) & self.uses_labels).nonzero()[:, 0]
        return embed(model.encoder, images.pixels, rows).cpu(), labels[rows]

    def _latest(self) -> dict[str, Labelled]:
        stored = load_sealed(self.path)
        return {split: (stored[f"{split}/0"], stored[f"{split}/1"]) for split in _SPLITS}


def _as_integers(total: torch.Tensor) -> torch.Tensor:
    """Only the loss of a hopeless head can reach the limit."""
    within = total.double().nan_to_num(_LARGEST_SUM).clamp(-_LARGEST_SUM, _LARGEST_SUM)
    return (within / SUM_UNIT).round().long()
