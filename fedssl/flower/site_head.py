"""A real site's half of the classifier, with its gate or its share of the noise."""

from dataclasses import replace
from pathlib import Path

from fedssl.callbacks import FederatedClassifier
from fedssl.callbacks.panel import query_for
from fedssl.evaluation.features import Features
from fedssl.exchange.query import Query
from fedssl.federation import Federation
from fedssl.flower.policy import Policy, Refusal
from fedssl.flower.site_folder import SiteFolder
from fedssl.heads.gate.gate import Gate
from fedssl.heads.gate.ledger import Ledgers, load_or_create_secret
from fedssl.heads.private import REPEATS, PrivateSite
from fedssl.heads.site import HeadSite
from fedssl.heads.site_report import SiteReport
from fedssl.heads.sums import Sums
from fedssl.heads.tallied_report import report_class


class SiteHead:
    """All that it goes by comes from the terms that the site has accepted, and from its masks."""

    def __init__(self, policy: Policy, classifier: FederatedClassifier, run: Federation) -> None:
        self.policy, self.has_limit = policy, bool(classifier.labels)
        self.task = classifier.task_of(run, is_at_site=True)
        catalogue = classifier.catalogue(run.data, run.assignment, run.visible_labels)
        self.catalogue = replace(catalogue, limit=None, is_allowed=policy.labels)

    def query(self, name: str, features: Features, company: int, folder: SiteFolder) -> Query:
        site = self._site(features, company)
        if not self.task.settings.epsilon:
            return query_for(self.task, name, site.answer)
        # The noise of repeated answers could be averaged away.
        if name not in REPEATS or folder.times_asked(name) > REPEATS[name]:
            raise Refusal(f"the private classifier's budget has nothing left for {name!a}")
        return query_for(self.task, name, PrivateSite(site, company).answer)

    def report_for(self, member: int, features: Features, terms: Sums) -> SiteReport:
        return report_class(self.task)(self._site(features, 1), self.catalogue, member, terms)

    def _site(self, features: Features, company: int) -> HeadSite:
        """The ledgers are read anew each time, as another process may have answered last."""
        holding, gate = self.catalogue.site_images(features, [0]), None
        if self.task.settings.is_gated:
            root = Path(self.policy.root).expanduser()
            own = Ledgers(root / "ledgers"), self.policy.site, load_or_create_secret(root)
            gate = Gate(holding, self.task.outputs, *own, company)
        return HeadSite(self.task, holding, gate, self.has_limit)
