"""Was it worth it? Each site's accuracy with and without the others, after the last round."""

import numpy as np
from lightning.pytorch import Trainer

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.recorder import Writer
from fedssl.callbacks.snapshot import Snapshot
from fedssl.classifier.census import FEWEST_IMAGES
from fedssl.classifier.site_half import SiteHalf
from fedssl.classifier.site_report import (
    ALONE,
    TOTALS,
    UNTOUCHED,
    SiteReport,
    SiteResult,
    row_message,
)
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.query import Query
from fedssl.federation import Federated, Message, Update
from fedssl.models.classifier import save_own_head
from fedssl.runtime.metrics import publish
from fedssl.runtime.schedules import Progress
from fedssl.storage import RunFolder
from fedssl.storage.site_table import SiteRow, means_of, totals_of, write_sites

_MOST_SIMULATED = 50


class SiteTable(Writer):
    """Writes `sites.csv` and the sites' own heads."""

    def __init__(self, run: Federated, classifier: FederatedClassifier, folder: RunFolder) -> None:
        self.run, self.classifier, self.folder = run, classifier, folder
        self._untouched: Features | None = None

    @staticmethod
    def suits(run: Federated, classifier: FederatedClassifier) -> bool:
        return bool(run.has_real_sites or classifier.alone) and not run.other_methods

    def write(self, trainer: Trainer, round: int) -> None:
        snapshot, at = snapshot_at(trainer, round), Progress(round, trainer.max_epochs or 0)
        if snapshot and not round and self.run.method.adapter.trains:
            self._untouched = snapshot.cache
        if not (snapshot and snapshot.is_last and snapshot.shipped):
            return
        if self.classifier.alone and self.run.method.adapter.trains:
            snapshot.say("Each site now trains alone, for sites.csv.")
        try:
            rows = self._rows(snapshot, at)
            means = means_of(self._totals(rows, at))
        except UsageError as error:  # which must not cost the last round
            remedy = "A site's work must fit in timeout, which --classifier.alone makes much longer"
            snapshot.say(f"Warning: sites.csv has no rows, as {error}. {remedy}.")
            rows, means = [], {}
        publish(trainer, round, {f"sites/{name}": value for name, value in means.items()})
        if trainer.is_global_zero:
            write_sites(rows, [t.name for t in self.run.data.targets], self.folder.site_table)

    def _rows(self, snapshot: Snapshot, at: Progress) -> list[SiteRow]:
        """A site that declines, or does not reply, has none."""
        run, classifier, rows = self.run, self.classifier, []
        assert snapshot.shipped is not None

        def keep(result: SiteResult) -> None:
            if snapshot.is_first_rank:
                shared = result.given["shipped/bias"]
                save_own_head(*result.own, shared, self.folder.path, self._name(result.client.id))

        if self._untouched:  # its encoder has trained since, and it may lack some features
            self._untouched.use(run.model_with(run.start).encoder)
        half = SiteHalf(snapshot.experiment, snapshot.cache, classifier.choices(run))
        report = SiteReport(half, keep, self._untouched)
        question = report.row(ALONE if classifier.alone else UNTOUCHED, at)
        given = row_message(snapshot.shipped, classifier.frozen, classifier.panel.census.terms)
        asked = classifier.panel.present[: None if run.is_deployed else _MOST_SIMULATED]
        message = Message(run.start, given)
        for answer in run.sites_between_rounds(at).each(question, lambda _: message, asked):
            if figures := {name: values.tolist() for name, values in answer.extras.items()}:
                images = len(run.clients[answer.client].rows)
                rows.append(SiteRow(self._name(answer.client), images, figures))
        return rows

    def _totals(self, rows: list[SiteRow], at: Progress) -> np.ndarray:
        """From a masked sum, if enough sites kept their rows for that sum to hide each."""
        run, present = self.run, self.classifier.panel.present
        is_hidden = run.is_deployed and run.secure_threshold and not self.classifier.is_private
        if is_hidden and len(present) - len(rows) >= FEWEST_IMAGES:
            question = Query(TOTALS, "classifier", lambda site: Update(site.client.id))
            sites = run.sites_between_rounds(at)
            answers = sites.ask(question, lambda _: Message(), present, needs_all=True)
            if answers.replying:
                return answers.sum().delta["totals"].numpy()
        return sum((totals_of(row.figures) for row in rows), totals_of({}))

    def _name(self, client: int) -> str:
        return self.run.data.site_names[client] if self.run.has_real_sites else str(client)
