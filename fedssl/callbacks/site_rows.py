"""The question for a site's row of `sites.csv`, which may need the site to train alone."""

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

# The two questions for a site's row, with training alone and without, and that for their sum.
ALONE, UNTOUCHED, TOTALS = "alone", "untouched", "totals"


def row_message(shipped: Fitted, frozen: Fitted | None, terms: Sums) -> Sums:
    """`frozen` is the head of the encoder that the run began with, if that was trained."""
    given = nest("shipped", shipped.extras | shipped.decision_tensors) | nest(
        "held_out", shipped.left_out_args
    )
    given |= nest("frozen", frozen.decision_tensors) if frozen else {}
    return terms | given | {"is_frozen": torch.tensor(shipped is frozen)}


@dataclass
class SiteRows:
    """Its question is given the run's first weights, and a `row_message`.

    Attributes:
        features: Those of the encoder as it is now.
        report_for: Returns the report of a client, with these features, on these terms.
        keep: Stores what stays at the site.
        untouched: The features of the encoder that the run began with, if some are known.
    """

    run: Federation
    features: Features
    report_for: Callable[[int, Features, Sums], SiteReport]
    keep: Callable[[SiteRowResult], object]
    untouched: Features | None = None

    def query(self, name: str, at: Progress) -> SiteRowQuery:
        answer = partial(self._row, at if name == ALONE else None)
        return SiteRowQuery(name, answer)

    def _row(self, alone: Progress | None, asked: Site) -> Update:
        run, client, message = self.run, asked.client, asked.received
        given, first = message.extras, self._first(message)
        features = first if given["is_frozen"] else self.features
        shipped = Fitted.from_tensors(unnest("shipped", given))
        shipped.left_out_args, frozen = unnest("held_out", given), unnest("frozen", given)

        def trained_alone() -> Features | None:
            if not run.method.adapter.trains:
                return first
            if not alone:
                return None
            return Features(train_alone(run, client, message.weights, alone).encoder, run.data)

        report = self.report_for(client.id - run.assignment.first, features, unnest(TERMS, given))
        frozen_head = Fitted.from_tensors(frozen) if frozen else None
        result = report.row(HeadWithFeatures(features, shipped), first, frozen_head, trained_alone)
        self.keep(result)
        return Update(client, extras=result.figures)

    def _first(self, message: Message) -> Features:
        """A student began from nothing, so a site's own labels are judged on it as it is now."""
        if not (self.run.method.adapter.trains and self.run.method.trains_named_encoder):
            return self.features
        if not self.untouched:
            encoder = self.run.model_with(message.weights).encoder
            self.untouched = Features(encoder, self.run.data, is_kept=True)
        return self.untouched
