"""Answers a head's queries for all clients of a simulation, within this process.

A *gate* decides which of a site's images may be in a sum, and records them in a *ledger* (see
`fedssl.heads.gate`).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedssl.evaluation.features import Features
from fedssl.heads.gate.gate import Gate
from fedssl.heads.gate.ledger import Ledgers, load_or_create_secret
from fedssl.heads.private import PrivateSite
from fedssl.heads.site import HeadSite
from fedssl.heads.site_images import NO_SITE, Catalogue
from fedssl.heads.site_report import SiteReport
from fedssl.heads.sums import Sums, add_up
from fedssl.heads.tallied_report import report_class
from fedssl.heads.task import Task

# A simulation writes at most this many clients' rows to sites.csv.
MAX_SITE_ROWS = 50


@dataclass
class SimulatedSites:
    """Stands in for all sites of a federation.

    Sums add up, so a single `HeadSite` with everyone's images gives the same answers faster. Only
    the data's natural sites are kept apart, and only behind gates, since each has its own ledger.

    Attributes:
        task: What is fitted.
        catalogue: The images and labels, and which client holds each.
        features: The encoder's features of those images.
        min_sites: Under secure aggregation, the smallest number of sites whose sum the server could
            see. Otherwise it is None.
        ledgers: Where the gates record what they have admitted. A gated task needs them.
    """

    task: Task
    catalogue: Catalogue
    features: Features
    min_sites: int | None = None
    ledgers: Ledgers | None = None

    def answer(self, name: str, args: Sums) -> Sums:
        """Returns the sum of all sites' answers to a query. It serves as the `ask` of `fit`."""
        if not self.task.settings.epsilon:
            return add_up(site.answer(name, args) for site in self.sites)
        (site,) = self.sites
        # Under secure aggregation, every client would add a share of the noise.
        clients = len(self.catalogue.assignment.members) if self.min_sites else 1
        return PrivateSite(site, self.min_sites or 1, clients).answer(name, args)

    @cached_property
    def sites(self) -> list[HeadSite]:
        """One site for each client if each has a gate of its own, and otherwise one for all."""
        client_indices = range(len(self.catalogue.assignment.members))
        if self._are_apart:  # the first also answers for any test images that belong to no site
            names = self.catalogue.data.site_names
            sites = [self._site([k, NO_SITE] if k == 0 else [k], names[k]) for k in client_indices]
        else:
            sites = [self._site([*client_indices, NO_SITE], "all")]
        self.features.ranks.gather(None)  # no rank writes a ledger before all have read it
        return sites

    def report_for(self, client_index: int, features: Features, terms: Sums) -> SiteReport:
        """Returns the `SiteReport` that computes one client's row of `sites.csv`.

        Args:
            client_index: The client's number in the catalogue.
            features: The features that the run's head was fitted on.
            terms: The tensors that chose the images of that fit: `Census.terms`, without `terms/`
                in their keys.
        """
        site = self.sites[client_index if self._are_apart else 0]
        images = replace(site.images, features=self.catalogue.feature_reader(features))
        report = report_class(site.task)
        return report(HeadSite(site.task, images, site.gate), self.catalogue, client_index, terms)

    def ungated(self) -> HeadSite:
        """Returns one site with all clients' images, and with neither a gate nor privacy noise."""
        settings = replace(self.task.settings, epsilon=None, is_gated=False)
        return replace(self, task=self.task.bind(self.task.outputs, settings)).sites[0]

    @property
    def _are_apart(self) -> bool:
        """Whether each client has a gate of its own.

        The clients of an artificial partition never do. They can share a patient, whose images must
        be left out together.
        """
        return self.task.settings.is_gated and self.catalogue.assignment.is_natural

    def _site(self, client_indices: Sequence[int], name: str) -> HeadSite:
        """Returns the site with these clients' images, whose ledgers go by this name."""
        images = self.catalogue.site_images(self.features, client_indices)
        if not self.task.settings.is_gated:
            return HeadSite(self.task, images)
        assert self.ledgers is not None
        secret = load_or_create_secret(Path(self.catalogue.data.made_with["root"]))
        gate = Gate(images, self.task.outputs, self.ledgers, name, secret, self.min_sites or 1)
        return HeadSite(self.task, images, gate)
