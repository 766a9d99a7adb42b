"""Was it worth it? Each site's accuracy with and without the others, after the last round."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.snapshot import Snapshot, Split
from fedssl.data import UNLABELLED
from fedssl.evaluation import embed
from fedssl.evaluation.risk import Labelled
from fedssl.evaluation.site_scores import Score, own_head, score_on, site_scores
from fedssl.federation import Client, Federation
from fedssl.federation.solo import train_alone
from fedssl.methods import Method
from fedssl.runtime.metrics import publish
from fedssl.runtime.schedules import Progress
from fedssl.site.weights import weights_of
from fedssl.storage import RunFolder
from fedssl.storage.site_table import SiteRow, mean_accuracies, write_sites

MOST_SITES = 50


class SiteTable(Checkpoint):
    """Writes `sites.csv`, for the first sites. A `Checkpoint`, so that it runs after all measures.

    Make it before any training or checkpoint changes the weights.
    """

    def __init__(
        self, federation: Federation, classifier: FederatedClassifier, folder: RunFolder
    ) -> None:
        self.federation, self.classifier, self.folder = federation, classifier, folder
        self.start = {name: t.clone() for name, t in weights_of(federation.method).items()}
        self._first: Snapshot | None = None
        is_usual = federation.assignment.is_natural and federation.method.origin.is_trained
        self.trains_alone = is_usual if classifier.alone is None else classifier.alone

    @staticmethod
    def suits(federation: Federation, classifier: FederatedClassifier) -> bool:
        is_wanted = federation.assignment.is_natural or classifier.alone
        return (
            bool(is_wanted) and classifier.applies_to(federation) and not federation.other_methods
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._first = snapshot_at(trainer, 0)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        at = Progress(trainer.current_epoch + 1, trainer.max_epochs or 0)
        if not (trainer.should_stop or at.done == at.total):
            return
        snapshot = snapshot_at(trainer, at.done)
        if snapshot is None or snapshot.head is None:
            return
        if self.trains_alone and self.federation.method.adapter.trains and trainer.is_global_zero:
            print("Each site now trains alone, for sites.csv; --classifier.alone false skips that.")
        rows = list(self.rows(snapshot, at))
        publish(trainer, at.done, {f"sites/{k}": v for k, v in mean_accuracies(rows).items()})
        if trainer.is_global_zero:
            write_sites(rows, self.folder.site_table)

    def rows(self, snapshot: Snapshot, at: Progress) -> Iterator[SiteRow]:
        run, data = self.federation, snapshot.data
        trains, classes = run.method.adapter.trains, len(data.classes)
        untouched = snapshot
        if trains:  # round 0's snapshot has the features already, unless the run was resumed
            untouched = copy.copy(self._first or snapshot.of(run.method))
            untouched.method = run.model_with(self.start)
        usable = snapshot.labelled_rows(
            "train", self.classifier.labels, self.classifier.hidden_labels
        )
        unlabelled = self.classifier.unlabelled_rows(snapshot)

        def row_of(client: Client) -> SiteRow:
            own = usable[torch.isin(usable, torch.from_numpy(client.rows))]
            tested, mix = self._test_of(snapshot, client.id)

            def on_its_own(features: Callable[[Split, Tensor], Labelled]) -> Score | None:
                splits = {
                    "train": features("train", own),
                    "unlabelled": features("train", unlabelled[client.id]),
                }
                head = own_head(splits, classes, self.classifier.self_training)
                return score_on(features("test", tested), head, mix)

            def alone() -> Score | None:
                model = train_alone(run, client, self.start, at)
                return on_its_own(partial(_embedded, model, snapshot))

            scores = site_scores(
                on_its_own(untouched.labelled_at),
                score_on(snapshot.labelled_at("test", tested), snapshot.head, mix),
                trains,
                alone if self.trains_alone else None,
            )
            name = data.site_names[client.id] if run.assignment.is_natural else str(client.id)
            return SiteRow(name, len(client.rows), len(own), scores)

        return map(row_of, run.clients[:MOST_SITES])

    def _test_of(self, snapshot: Snapshot, client: int) -> tuple[Tensor, np.ndarray | None]:
        """Its own test images; or else all, and the labels in whose proportions they count."""
        run, test = self.federation, snapshot.data.test
        is_scored = test.labels != UNLABELLED
        if run.assignment.is_natural and test.sites is not None:
            own = (is_scored & torch.from_numpy(test.sites == client)).nonzero()[:, 0]
            if len(own):
                return own, None
        return is_scored.nonzero()[:, 0], run.data.train.labels.numpy()[run.clients[client].rows]


def _embedded(model: Method, snapshot: Snapshot, split: Split, rows: Tensor) -> Labelled:
    """Every rank has its own such model, so they do not share out the work."""
    images = getattr(snapshot.data, split)
    return embed(model.encoder, images.pixels, rows), images.labels[rows]
