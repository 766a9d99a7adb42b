"""Answers, at a site, the query for its row of `sites.csv`.

The row compares the federation's classifier with what the site could have had without the others: a
head of its own on the encoder that the run began with, or on one that it trains alone. A simulation
and a real site both answer through `SiteRows`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from fedssl.evaluation.features import Features
from fedssl.exchange.query import SiteRowQuery
from fedssl.federation import Federation, Message, Site, Update, nest, unnest
from fedssl.federation.solo import train_alone
from fedssl.heads.fitted import Fitted
from fedssl.heads.site import TERMS
from fedssl.heads.site_report import HeadWithFeatures, SiteReport, SiteRowResult
from fedssl.heads.sums import Sums
from fedssl.runtime.schedules import Progress

# The names of three queries. `ALONE` asks for a site's row after it has also trained by itself, and
# `UNTOUCHED` for the row without that training. `TOTALS` asks for the sum of all sites' rows.
ALONE, UNTOUCHED, TOTALS = "alone", "untouched", "totals"


def row_message(shipped: Fitted, frozen: Fitted | None, terms: Sums) -> Sums:
    """Returns the arguments of the query for a site's row.

    Args:
        shipped: The head that the run ships.
        frozen: The head on the encoder that the run began with, if that was pretrained.
        terms: The `Census.terms` of the last fit, which tell a site which of its labels to use.
    """
    args = nest("shipped", shipped.extras | shipped.decision_tensors)
    args |= nest("held_out", shipped.left_out_args)
    if frozen:
        args |= nest("frozen", frozen.decision_tensors)
    return terms | args | {"is_frozen": torch.tensor(shipped is frozen)}


@dataclass
class SiteRows:
    """Computes each site's row of `sites.csv`, in answer to a query.

    The query's message holds the weights that the run began with, and a `row_message`.

    Attributes:
        run: The federation, or a real site's own copy of it.
        features: The features of the encoder as it is now.
        report_for: A function from a client's index, the features and the terms to its report.
        keep: A function that stores what stays at the site, such as its personalised head.
        untouched: The features of the encoder that the run began with, if some are known already.
    """

    run: Federation
    features: Features
    report_for: Callable[[int, Features, Sums], SiteReport]
    keep: Callable[[SiteRowResult], object]
    untouched: Features | None = None

    def query(self, name: str, at: Progress) -> SiteRowQuery:
        """Returns the query `ALONE` or `UNTOUCHED`, for a run that has come as far as `at`."""
        return SiteRowQuery(name, partial(self._answer, at if name == ALONE else None))

    def _answer(self, alone_until: Progress | None, site: Site) -> Update:
        """Returns the site's row. With `alone_until`, it first trains alone up to that round."""
        run, client, message = self.run, site.client, site.received
        args, initial = message.extras, self._initial_features(message)
        features = initial if args["is_frozen"] else self.features
        shipped = Fitted.from_tensors(unnest("shipped", args))
        shipped.left_out_args = unnest("held_out", args)
        frozen_tensors = unnest("frozen", args)

        def trained_alone() -> Features | None:
            if not run.method.adapter.trains:
                return initial
            if not alone_until:
                return None
            method = train_alone(run, client, message.weights, alone_until)
            return Features(method.encoder, run.data)

        report = self.report_for(client.id - run.assignment.first, features, unnest(TERMS, args))
        frozen = Fitted.from_tensors(frozen_tensors) if frozen_tensors else None
        result = report.row(HeadWithFeatures(features, shipped), initial, frozen, trained_alone)
        self.keep(result)
        return Update(client, extras=result.figures)

    def _initial_features(self, message: Message) -> Features:
        """Returns the features of the encoder that the run began with.

        The current features stand in if the encoder is frozen, and so has not changed. They also do
        for a distilled student, whose first weights were random.
        """
        if not (self.run.method.adapter.trains and self.run.method.trains_named_encoder):
            return self.features
        if not self.untouched:
            encoder = self.run.model_with(message.weights).encoder
            self.untouched = Features(encoder, self.run.data, is_kept=True)
        return self.untouched
