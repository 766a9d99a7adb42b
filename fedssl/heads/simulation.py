"""The sites of a simulation, which are all in this process."""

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

MAX_SITE_ROWS = 50  # of sites.csv


@dataclass
class SimulatedSites:
    """They answer as one, unless each has a gate as it would in a deployment.

    Attributes:
        company: With masks, the fewest sites whose sum the server could see.
        ledgers: Those of the gates.
    """

    task: Task
    catalogue: Catalogue
    features: Features
    company: int | None = None
    ledgers: Ledgers | None = None

    def answer(self, name: str, given: Sums) -> Sums:
        """Returns the sum of all sites' answers."""
        if not self.task.settings.epsilon:
            return add_up(site.answer(name, given) for site in self.sites)
        (site,) = self.sites
        members = len(self.catalogue.assignment.members) if self.company else 1
        return PrivateSite(site, self.company or 1, members).answer(name, given)

    @cached_property
    def sites(self) -> list[HeadSite]:
        members = range(len(self.catalogue.assignment.members))
        if not self._are_apart:
            sites = [self._site([*members, NO_SITE], "all")]
        else:  # the first answers for any test images that belong to no site
            names = self.catalogue.data.site_names
            sites = [self._site([m] if m else [m, NO_SITE], names[m]) for m in members]
        self.features.ranks.gather(None)  # no rank writes a ledger before all have read it
        return sites

    def report_for(self, member: int, features: Features, terms: Sums) -> SiteReport:
        """Returns a client's report on a head that was fitted on these features."""
        site = self.sites[member if self._are_apart else 0]
        holding = replace(site.images, features=self.catalogue.feature_reader(features))
        kind = report_class(site.task)
        return kind(HeadSite(site.task, holding, site.gate), self.catalogue, member, terms)

    def ungated(self) -> HeadSite:
        """Returns all clients as one site, for what only a simulation can measure."""
        settings = replace(self.task.settings, epsilon=None, is_gated=False)
        return replace(self, task=self.task.bind(self.task.outputs, settings)).sites[0]

    @property
    def _are_apart(self) -> bool:
        """Clients that are no real sites share patients, and so must leave them out together."""
        return self.task.settings.is_gated and self.catalogue.assignment.is_natural

    def _site(self, members: Sequence[int], name: str) -> HeadSite:
        holding, gate = self.catalogue.site_images(self.features, members), None
        if self.task.settings.is_gated:
            assert self.ledgers is not None
            secret = load_or_create_secret(Path(self.catalogue.data.made_with["root"]))
            gate = Gate(holding, self.task.outputs, self.ledgers, name, secret, self.company or 1)
        return HeadSite(self.task, holding, gate)
