"""Carries a head's questions over a federation's road to its sites."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import nn

from fedssl.exchange.query import HeadQuery, Query
from fedssl.exchange.series import Series, SiteLeft
from fedssl.federation import Client, Federated, Message, Site, Update, nest, unnest
from fedssl.heads.census import Census
from fedssl.heads.fitted import Fitted
from fedssl.heads.fitting import fit
from fedssl.heads.sums import Ask, Sums
from fedssl.heads.task import Task
from fedssl.runtime.schedules import Progress
from fedssl.site.weights import weights_of

_GIVEN, _HIGH = "given", "high"
# Masks carry sums up to about a billion, which the squares of numbers such as prices exceed. Those
# travel as a multiple of this, and a remainder.
_HIGH_UNIT = 2.0**22


def query_for(task: Task, name: str, answer: Ask) -> Query:
    """Returns the query for one of a head's questions. A simulation answers for all at once."""

    def at_site(site: Site) -> Update:
        sums = answer(name, unnest(_GIVEN, site.received.extras))
        if any(task.outputs.numbers):
            high = {key: (t / _HIGH_UNIT).round() for key, t in sums.items() if key != "gram"}
            sums |= {key: sums[key] - t * _HIGH_UNIT for key, t in high.items()} | nest(_HIGH, high)
        return Update(site.client, extras=sums)

    return HeadQuery(name, at_site, at_once=True, is_noised=bool(task.settings.epsilon))


@dataclass
class Panel:
    """Calls the sites together for each fit. It lasts for a run.

    Attributes:
        present: The sites that took part in the last fit, and so hold its features.
    """

    census: Census = field(default_factory=Census)
    present: Sequence[Client] = ()

    def fit(
        self,
        run: Federated,
        task: Task,
        encoder: nn.Module,
        answer: Ask,
        at: Progress,
        is_whole: bool = True,
    ) -> Fitted | None:
        """Raises `SiteLeft` if too few take part.

        Args:
            answer: Answers for the sites, if they are simulated.
        """
        self.present = list(run.clients)
        while True:
            series = Series(run.sites_between_rounds(at), self.present)
            try:
                return fit(task, _asking(series, task, encoder, answer), self.census, is_whole)
            except SiteLeft:
                if run.secure_threshold or task.settings.epsilon or not series.present:
                    raise
            finally:
                self.present = series.present


def _asking(series: Series, task: Task, encoder: nn.Module, answer: Ask) -> Ask:
    def ask(name: str, given: Sums) -> Sums:
        weights = {} if series.has_begun else weights_of(encoder)
        sums = series.sum(query_for(task, name, answer), Message(weights, nest(_GIVEN, given)))
        for key in unnest(_HIGH, sums):
            sums[key] = sums[key] + sums.pop(f"{_HIGH}/{key}") * _HIGH_UNIT
        return sums

    return ask
