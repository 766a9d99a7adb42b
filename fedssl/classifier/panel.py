"""The server's way to a head: it calls the sites together, counts, and fits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from fedssl.classifier.census import Census
from fedssl.classifier.fitted import Choices, Fitted
from fedssl.classifier.head import fit_head
from fedssl.classifier.private import fit_privately
from fedssl.classifier.ridge import Ask, Sums, with_terms
from fedssl.classifier.site_half import SiteHalf
from fedssl.classifier.targets import fit_targets
from fedssl.data.facts import DataFacts
from fedssl.exchange.series import Series, SiteLeft
from fedssl.federation import Client, Federated, Message
from fedssl.runtime.schedules import Progress
from fedssl.site.weights import weights_of


def fit_for(
    data: DataFacts, ask: Ask, choices: Choices, is_whole: bool = True, hides: bool = True
) -> Fitted | None:
    if data.targets:
        return fit_targets(ask, data.targets, choices, is_whole, hides)
    if hides and ask("counts", {})["counts"][:-1].count_nonzero() < 2:
        return None  # it would be always right about its one class
    return fit_head(ask, choices, is_whole)


@dataclass
class Panel:
    """It lasts for a run.

    Attributes:
        present: The sites that took part in the last fit, and so hold its features.
    """

    census: Census = field(default_factory=Census)
    present: Sequence[Client] = ()

    def fit(self, half: SiteHalf, at: Progress, is_whole: bool = True) -> Fitted | None:
        """Raises `SiteLeft` if too few take part, and `WouldIsolate` if those may not be asked."""
        run: object = half.run
        if not isinstance(run, Federated):
            ids = range(len(half.run.assignment.members))
            ask = self._counted(half, lambda name, given: half.answer(name, ids, given), len(ids))
            return fit_for(half.run.data, ask, half.choices, is_whole)
        self.present = list(run.clients)
        while True:
            series = Series(run.sites_between_rounds(at), self.present)
            try:
                return self._fit(half, run, series, is_whole)
            except SiteLeft:
                if run.secure_threshold or half.choices.epsilon or not series.present:
                    raise
            finally:
                self.present = series.present

    def _fit(self, half: SiteHalf, run: Federated, series: Series, is_whole: bool) -> Fitted | None:
        def ask(name: str, given: Sums) -> Sums:
            weights = {} if series.has_begun else weights_of(half.features.encoder)
            return series.sum(half.sums(name), Message(weights, given))

        apart = run.is_deployed and not run.secure_threshold
        if not half.choices.epsilon:
            guarded = self._counted(half, ask, len(run.clients), series, apart)
            return fit_for(run.data, guarded, half.choices, is_whole)

        def noised(name: str, given: Sums) -> Sums:
            """The noise must suffice for the fewest sites whose sum the server may see."""
            secure, asked = run.protection.secure_sum, len(series.present)
            sharers = secure.fewest(asked) if secure else 1 if apart else asked
            return with_terms(ask, sharers=torch.tensor(float(sharers)))(name, given)

        return fit_privately(noised, half.choices, bool(run.data.targets))

    def _counted(
        self,
        half: SiteHalf,
        ask: Ask,
        sites: int,
        series: Series | None = None,
        apart: bool = False,
    ) -> Ask:
        def present() -> Sequence[int]:
            return [client.id for client in series.present] if series else range(sites)

        choices, data = half.choices, half.run.data
        self.census.may_take_val = not (choices.limit or data.label_fraction)
        self.census.is_strict = bool(data.targets)
        # A simulation has taken its share of the labels already.
        is_deployed = isinstance(half.run, Federated) and half.run.is_deployed
        most = choices.limit if is_deployed or (choices.limit or 0) > 1 else None
        return self.census.guarded(ask, sites, present, apart, most)
