"""Writes `sites.csv`, which shows whether each site gained by joining the federation.

After the last round, each site scores the federation's classifier and its own alternatives on its
own held-out images. `site_rows.py` is the site's side of that query.
"""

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
from fedssl.federation import Federated, Federation, Message, Site, Update
from fedssl.heads.simulation import MAX_SITE_ROWS
from fedssl.heads.site_report import SiteRowResult
from fedssl.runtime.metrics import publish
from fedssl.runtime.progress import progress_bar
from fedssl.runtime.schedules import Progress
from fedssl.storage import RunFolder
from fedssl.storage.site_table import SiteRow, means_of, summed, write_sites


class SiteTable(Writer):
    """Writes `sites.csv` after the last round, and logs the means over sites as `sites/*`.

    In a simulation it also writes each site's personalised head into the run folder.
    """

    def __init__(self, run: Federated, classifier: FederatedClassifier, folder: RunFolder) -> None:
        self.run, self.classifier, self.folder = run, classifier, folder
        self._untouched: Features | None = None

    @staticmethod
    def suits(run: Federated, classifier: FederatedClassifier) -> bool:
        """Returns whether the run gets a `sites.csv`.

        It must have a single model, and either real sites or `--classifier.alone`.
        """
        return bool(run.has_real_sites or classifier.alone) and not run.other_methods

    def write(self, trainer: Trainer, round: int) -> None:
        if not (snapshot := snapshot_at(trainer, round)):
            return
        trains = self.run.method.adapter.trains
        if round == 0 and trains:
            self._untouched = snapshot.cache
        evaluation = self.classifier.evaluation_of(snapshot)
        if not (snapshot.is_last and evaluation):
            return
        if self.classifier.alone and trains:
            snapshot.say("Each site now trains alone, for sites.csv.")
        at = Progress(round, snapshot.rounds)
        try:
            rows = self._ask_for_rows(snapshot, evaluation, at)
            means = means_of(self._totals(rows, at))
        except UsageError as error:  # which must not cost the last round
            remedy = "A site's work must fit in timeout, which --classifier.alone makes much longer"
            snapshot.say(f"Warning: sites.csv has no rows, as {error}. {remedy}.")
            rows, means = [], {}
        publish(trainer, round, {f"sites/{name}": value for name, value in means.items()})
        if trainer.is_global_zero:
            write_sites(rows, evaluation.task.outputs.names, self.folder.site_table)

    def _ask_for_rows(
        self, snapshot: Snapshot, evaluation: Evaluation, at: Progress
    ) -> list[SiteRow]:
        """Returns the sites' rows. A site that declines, or does not reply, has none."""
        run, classifier = self.run, self.classifier
        asked = classifier.fitter.present[: None if run.is_deployed else MAX_SITE_ROWS]
        bar = progress_bar("Scoring the sites", len(asked), "sites")

        def keep(result: SiteRowResult) -> None:
            bar.update()
            if snapshot.is_first_rank:
                result.save(self.folder.path, self._name(result.report.client_index))

        name = ALONE if classifier.alone else UNTOUCHED
        query = SiteRowQuery(name, _at_real_sites)
        if evaluation.sites:
            assert isinstance(run, Federation)
            if self._untouched:  # its encoder has trained since, and it may lack some features
                self._untouched.use(first_encoder(run))
            report_for = evaluation.sites.report_for
            query = SiteRows(run, snapshot.cache, report_for, keep, self._untouched).query(name, at)
        args = row_message(evaluation.shipped, classifier.frozen, classifier.fitter.census.terms)
        message = Message(run.start, args)
        with bar:
            answers = list(run.sites_between_rounds(at).each(query, lambda _: message, asked))

        rows = []
        for answer in answers:
            if figures := {name: values.tolist() for name, values in answer.extras.items()}:
                images = len(run.clients[answer.client].rows)
                rows.append(SiteRow(self._name(answer.client), images, figures))
        return rows

    def _totals(self, rows: list[SiteRow], at: Progress) -> np.ndarray:
        """Returns the totals over the sites from which `means_of` computes the `sites/*` metrics.

        Real sites may withhold their rows. If enough of them did for secure aggregation to hide
        each one, all sites are asked for a secure sum. Otherwise the given rows are added up.
        """
        run, present = self.run, self.classifier.fitter.present
        is_hidden = run.is_deployed and run.secure_threshold and not self.classifier.is_private
        if is_hidden and len(present) - len(rows) >= FEWEST_CLIENTS:
            query = HeadQuery(TOTALS, _at_real_sites)
            sites = run.sites_between_rounds(at)
            answers = sites.ask(query, lambda _: Message(), present, needs_all=True)
            if answers.replying:
                return answers.sum().delta["totals"].numpy()
        return summed(rows)

    def _name(self, client: int) -> str:
        return self.run.data.site_names[client] if self.run.has_real_sites else str(client)


def _at_real_sites(site: Site) -> Update:
    """Raises an error. It is the placeholder for an answer that real sites compute themselves."""
    raise NotImplementedError("only a real site can answer this")
