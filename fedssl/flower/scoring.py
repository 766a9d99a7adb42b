"""The server's half of the classifier and of `sites.csv`, when the features stay at the sites."""

from collections.abc import Iterator

from fedssl.callbacks.federated_classifier import FederatedClassifier
from fedssl.callbacks.site_table import SiteTable
from fedssl.callbacks.snapshot import Snapshot
from fedssl.errors import UsageError
from fedssl.evaluation.summed_head import Ask, Sums, added
from fedssl.flower.coordinator import Coordinator
from fedssl.flower.records import SUMS, WORTH
from fedssl.flower.site_scoring import FIRST_QUESTION, SUM_UNIT
from fedssl.runtime.schedules import Progress
from fedssl.site.weights import weights_of
from fedssl.storage.site_table import SiteRow


class _SiteLeft(Exception):
    """Sums over fewer sites than before would not fit together."""


class RemoteClassifier(FederatedClassifier):
    present: list[str]  # the sites of the last evaluation, which hold its features

    def measure(self, snapshot: Snapshot) -> dict[str, float]:
        run = snapshot.experiment
        assert isinstance(run, Coordinator)
        self.present = run.roster.names[: len(run.clients)]
        while self.present:
            try:
                return super().measure(snapshot)
            except _SiteLeft:
                snapshot.head = None
                if run.secure_threshold:  # the difference of two such sums would be one site's
                    break
        print(
            f"Warning: round {snapshot.round} could not be evaluated, so any classifier in the run "
            "folder is that of an earlier round.",
            flush=True,
        )
        return {}

    def sites(self, snapshot: Snapshot) -> Ask:
        run = snapshot.experiment
        assert isinstance(run, Coordinator)
        at = Progress(snapshot.round, run.trainer.max_epochs or 0)

        def ask(question: str, given: Sums) -> Sums:
            is_first, asked = question == FIRST_QUESTION, self.present
            encoder = weights_of(snapshot.method.encoder) if is_first else {}
            questions = run.questions(asked, question, at, encoder, given)
            # After the first answers, a sum that lacks any site must not even be opened.
            fewest = None if is_first else len(asked)
            replies = run.gather(SUMS, questions, f"The evaluation of round {at.done}", fewest)
            self.present = [name for name in asked if name in replies]
            if not replies or (self.present != asked and not is_first):
                raise _SiteLeft
            total = added(replies[name].extras for name in self.present)
            return (
                {n: t.double() * SUM_UNIT for n, t in total.items()}
                if run.secure_threshold
                else total
            )

        return ask


class RemoteSiteTable(SiteTable):
    """A site that declines, or does not reply, has no row."""

    def rows(self, snapshot: Snapshot, at: Progress) -> Iterator[SiteRow]:
        run = self.federation
        assert isinstance(run, Coordinator)
        assert snapshot.head is not None
        start = {name: t for name, t in self.start.items() if name not in run.method.per_image}
        task, names = "alone" if self.trains_alone else "untouched", run.roster.names
        assert isinstance(self.classifier, RemoteClassifier)
        asked = run.questions(self.classifier.present, task, at, start, snapshot.head._asdict())
        try:
            replies = run.ask(WORTH, asked)
        except UsageError as error:  # which must not cost the last round
            remedy = "Training alone must fit in timeout, and --classifier.alone false skips it"
            print(f"Warning: sites.csv has no rows, as {error}. {remedy}.", flush=True)
            return
        for name, client in zip(names, run.clients, strict=False):
            if name in replies and (facts := replies[name].facts):
                yield SiteRow(name, len(client.rows), facts["labels"], facts["scores"])
