"""A real site's part in fitting a head, which is the model on the encoder's features.

The site answers with sums over its features. Either its gate decides which images may be in those,
or with `--classifier.epsilon` it adds its share of the noise.
"""

from dataclasses import replace
from pathlib import Path

from fedssl.callbacks import FederatedClassifier
from fedssl.callbacks.head_fitter import query_for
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
    """Makes a site's answers for one run's head.

    It goes only by the terms that the site has accepted and by what secure aggregation guarantees,
    and never by the server's word in a query.
    """

    def __init__(self, policy: Policy, classifier: FederatedClassifier, run: Federation) -> None:
        self.policy, self.has_limit = policy, bool(classifier.labels)
        self.task = classifier.task_of(run, is_at_site=True)
        catalogue = classifier.catalogue(run.data, run.assignment, run.visible_labels)
        self.catalogue = replace(catalogue, limit=None, is_allowed=policy.labels)

    def query(self, name: str, features: Features, min_sites: int, folder: SiteFolder) -> Query:
        """Returns the query of this name, for a sum that is over `min_sites` sites at least."""
        site = self._site(features, min_sites)
        if not self.task.settings.epsilon:
            return query_for(self.task, name, site.answer)
        # The noise of repeated answers could be averaged away.
        if name not in REPEATS or folder.count_query(name) > REPEATS[name]:
            raise Refusal(f"the private classifier's budget has nothing left for {name!a}")
        return query_for(self.task, name, PrivateSite(site, min_sites).answer)

    def report_for(self, member: int, features: Features, terms: Sums) -> SiteReport:
        """Returns the report from which the site's row of `sites.csv` is made.

        `member` is the client's number in the site's catalogue of images, and `terms` are the
        tensors that tell which of those images the run's head was fitted on.
        """
        return report_class(self.task)(self._site(features, 1), self.catalogue, member, terms)

    def _site(self, features: Features, min_sites: int) -> HeadSite:
        """Returns the object that computes the sums.

        The gate's ledgers are read anew each time, as another process may have answered last.
        """
        images, gate = self.catalogue.site_images(features, [0]), None
        if self.task.settings.is_gated:
            root = Path(self.policy.root).expanduser()
            ledgers, secret = Ledgers(root / "ledgers"), load_or_create_secret(root)
            gate = Gate(images, self.task.outputs, ledgers, self.policy.site, secret, min_sites)
        return HeadSite(self.task, images, gate, self.has_limit)
