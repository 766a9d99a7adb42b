"""Was it worth it? Each site's accuracy with and without the others, after the last round."""

import numpy as np
from lightning.pytorch import Trainer

from fedssl.callbacks.federated_classifier import Evaluation, FederatedClassifier, first_encoder
from fedssl.callbacks.measure import snapshot_at
from fedssl.callbacks.recorder import Writer
from fedssl.callbacks.site_rows import ALONE, TOTALS, UNTOUCHED, SiteRows, row_message
from fedssl.callbacks.snapshot import Snapshot
from fedssl.errors import UsageError
from fedssl.evaluation.features import Features
from fedssl.exchange.query import HeadQuery, SiteRowQuery
from fedssl.exchange.steps.secure_sum import FEWEST_CLIENTS
from fedssl.federation import Federated, Message, Site, Update
from fedssl.heads.simulation import MAX_SITE_ROWS
from fedssl.heads.site_report import SiteRowResult
from fedssl.runtime.metrics import publish
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.schedules import Progress
from fedssl.storage import RunFolder
from fedssl.storage.site_table import SiteRow, means_of, summed, write_sites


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
        if not (
            snapshot and snapshot.is_last and (found := self.classifier.evaluation_of(snapshot))
        ):
            return
        if self.classifier.alone and self.run.method.adapter.trains:
            snapshot.say("Each site now trains alone, for sites.csv.")
        try:
            rows = self._rows(snapshot, found, at)
            means = means_of(self._totals(rows, at))
        except UsageError as error:  # which must not cost the last round
            remedy = "A site's work must fit in timeout, which --classifier.alone makes much longer"
            snapshot.say(f"Warning: sites.csv has no rows, as {error}. {remedy}.")
            rows, means = [], {}
        publish(trainer, round, {f"sites/{name}": value for name, value in means.items()})
        if trainer.is_global_zero:
            write_sites(rows, found.task.outputs.names, self.folder.site_table)

    def _rows(self, snapshot: Snapshot, found: Evaluation, at: Progress) -> list[SiteRow]:
        """A site that declines, or does not reply, has none."""
        run, classifier, rows = self.run, self.classifier, []

        asked = classifier.panel.present[: None if run.is_deployed else MAX_SITE_ROWS]
        bar = progress_bar("Scoring the sites", len(asked), "sites")

        def keep(result: SiteRowResult) -> None:
            bar.update()
            if snapshot.is_first_rank:
                result.save(self.folder.path, self._name(result.report.client_index))

        name = ALONE if classifier.alone else UNTOUCHED
        question = SiteRowQuery(name, _at_real_sites)
        if found.sites:
            if self._untouched:  # its encoder has trained since, and it may lack some features
                self._untouched.use(first_encoder(run))
            simulated = run, snapshot.cache, found.sites.report_for, keep, self._untouched
            question = SiteRows(*simulated).query(name, at)  # type: ignore[arg-type]
        given = row_message(found.shipped, classifier.frozen, classifier.panel.census.terms)
        message = Message(run.start, given)
        with bar:
            answers = list(run.sites_between_rounds(at).each(question, lambda _: message, asked))
        for answer in answers:
            if figures := {name: values.tolist() for name, values in answer.extras.items()}:
                images = len(run.clients[answer.client].rows)
                rows.append(SiteRow(self._name(answer.client), images, figures))
        return rows

    def _totals(self, rows: list[SiteRow], at: Progress) -> np.ndarray:
        """From a masked sum, if enough sites kept their rows for that sum to hide each."""
        run, present = self.run, self.classifier.panel.present
        is_hidden = run.is_deployed and run.secure_threshold and not self.classifier.is_private
        if is_hidden and len(present) - len(rows) >= FEWEST_CLIENTS:
            question = HeadQuery(TOTALS, _at_real_sites)
            sites = run.sites_between_rounds(at)
            answers = sites.ask(question, lambda _: Message(), present, needs_all=True)
            if answers.replying:
                return answers.sum().delta["totals"].numpy()
        return summed(rows)

    def _name(self, client: int) -> str:
        return self.run.data.site_names[client] if self.run.has_real_sites else str(client)


def _at_real_sites(site: Site) -> Update:
    """Stands for an answer that a site on another machine finds in its own code."""
    raise NotImplementedError("only a real site can answer this")
