"""Fits a head in a federation, by sending the task's queries to the sites.

`fedssl.heads` fits a head through a function `ask`, which returns the sum of all sites' answers to
a query. This module builds that function on `fedssl.exchange`, so that the answers travel as the
clients' weight updates do, secure aggregation included.
"""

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

# The prefixes, in a message, of a query's arguments and of the high parts of an answer.
_ARGS, _HIGH = "given", "high"
# Secure aggregation carries sums up to about a billion, which the squares of numbers such as prices
# exceed. Such a sum travels in two parts: a high one that counts this unit, and the remainder.
_HIGH_UNIT = 2.0**22


@dataclass
class HeadFitter:
    """Fits heads with a federation's sites, and remembers between fits what must stay the same.

    Attributes:
        census: The run's count of the labels, which settles which of them every fit uses.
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
        """Returns the task's head on this encoder, or None if too few labels can be used.

        If a site leaves midway, the fit starts again without it.

        Args:
            run: The federation whose sites are asked.
            task: What to fit.
            encoder: The encoder, whose weights go to the sites with the first query.
            answer: The function that answers for simulated sites, or else `at_real_sites`.
            at: How far the run has come.
            is_whole: Whether to also score the head on the held-out images, and to fit the test for
                unfamiliar images.

        Raises:
            SiteLeft: If no site is left, or if one left and the fit cannot start again. That would
                expose its part of a masked sum, or spend a privacy budget twice.
        """
        self.present = list(run.clients)
        while True:
            series = Series(run.sites_between_rounds(at), self.present)
            try:
                return fit(task, _make_ask(series, task, encoder, answer), self.census, is_whole)
            except SiteLeft:
                if run.secure_threshold or task.settings.epsilon or not series.present:
                    raise
            finally:
                self.present = series.present


def query_for(task: Task, name: str, answer: Ask) -> Query:
    """Wraps the task's query of this name as a `Query` that the federation can send to sites.

    `answer` computes the reply from the query's name and arguments. In a simulation, one call of it
    answers for all sites.
    """

    def at_site(site: Site) -> Update:
        sums = answer(name, unnest(_ARGS, site.received.extras))
        if any(task.outputs.numbers):
            sums = _split_large_sums(sums)
        return Update(site.client, extras=sums)

    return HeadQuery(name, at_site, at_once=True, is_noised=bool(task.settings.epsilon))


def at_real_sites(name: str, args: Sums) -> Sums:
    """Raises an error. It is the placeholder for `answer` where real sites compute the replies."""
    raise NotImplementedError(f"only a real site can answer {name}")


def _make_ask(series: Series, task: Task, encoder: nn.Module, answer: Ask) -> Ask:
    """Returns an `ask` that sends each query to the sites of `series` and sums their answers.

    The first query also carries the encoder's weights.
    """

    def ask(name: str, args: Sums) -> Sums:
        weights = {} if series.has_begun else weights_of(encoder)
        sums = series.sum(query_for(task, name, answer), Message(weights, nest(_ARGS, args)))
        return _join_large_sums(sums)

    return ask


def _split_large_sums(sums: Sums) -> Sums:
    """Splits each sum into a count of `_HIGH_UNIT` (`high/KEY`) and a remainder (`KEY`).

    The Gram matrix involves no targets, so it is small enough to stay whole.
    """
    high = {key: (total / _HIGH_UNIT).round() for key, total in sums.items() if key != "gram"}
    remainders = {key: sums[key] - units * _HIGH_UNIT for key, units in high.items()}
    return sums | remainders | nest(_HIGH, high)


def _join_large_sums(sums: Sums) -> Sums:
    """Undoes `_split_large_sums`, in place."""
    for key in unnest(_HIGH, sums):
        sums[key] = sums[key] + sums.pop(f"{_HIGH}/{key}") * _HIGH_UNIT
    return sums
